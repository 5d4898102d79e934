"""The `sglang.srt.plugins` entry point. SGLang calls it in every process, if merely installed."""

import os
from typing import Any

import wrapt

from inferpulse.common.hash_key import share_hash_key
from inferpulse.common.internal_errors import InternalErrors
from inferpulse.engines.patching import Patcher
from inferpulse.engines.plugins import has_admin_port, hooks_are_enabled, show_warnings
from inferpulse.engines.sglang.alone import HTTP_SERVER, hook_owner, uses_rust_server
from inferpulse.engines.sglang.middleware import MIDDLEWARE_VARIABLE, add_middleware
from inferpulse.engines.sglang.server import let_workers_finish
from inferpulse.engines.sglang.startup_hooks import StartupHooks

# The app that `worker_app` wraps.
INNER_APP_VARIABLE = "_INFERPULSE_SGLANG_APP"
_APP_VARIABLE = "SGLANG_HTTP_SERVER_APP_PATH"


def register() -> None:
    """A process imports only some of SGLang's modules, so each is hooked when it is imported."""
    errors, hooks = InternalErrors(), hooks_are_enabled()

    def hook_scheduler(module: Any) -> None:
        with errors.guard("sglang_plugin"):
            StartupHooks(module.Scheduler, errors)

    def hook_server(module: Any) -> None:
        with errors.guard("sglang_plugin"):
            _hook_server(module, Patcher(errors.note))

    def hook_engine(module: Any) -> None:
        with errors.guard("sglang_plugin"):
            hook_owner(module, Patcher(errors.note))

    if hooks:
        share_hash_key()
        wrapt.register_post_import_hook(hook_scheduler, "sglang.srt.managers.scheduler")
    if hooks and has_admin_port():
        wrapt.register_post_import_hook(hook_engine, "sglang.srt.entrypoints.engine")
    if (hooks or MIDDLEWARE_VARIABLE in os.environ) and not uses_rust_server():
        # Otherwise each of our checks of its /health would generate a token.
        os.environ.setdefault("SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION", "false")
        wrapt.register_post_import_hook(hook_server, HTTP_SERVER)


def _hook_server(module: Any, patcher: Patcher) -> None:
    show_warnings()
    if module.app.middleware_stack is None:  # else this is a worker, and `worker_app` has done it
        add_middleware(module.app)
    if INNER_APP_VARIABLE not in os.environ:
        os.environ[INNER_APP_VARIABLE] = os.environ.get(_APP_VARIABLE, f"{HTTP_SERVER}:app")
        os.environ[_APP_VARIABLE] = f"{__package__}.worker_app:app"
    supervisor = getattr(module, "_SigquitForwardingMultiprocess", None)
    patcher.wrap(supervisor, "handle_quit", before=let_workers_finish)
