"""The `vllm.general_plugins` entry point. vLLM calls it in every process, if merely installed."""

import os
import sys
from typing import Any

from inferpulse.common.hash_key import share_hash_key
from inferpulse.common.internal_errors import InternalErrors
from inferpulse.engines.channel import Hello
from inferpulse.engines.detached.events import ALONE_VARIABLE, RUN_VARIABLE
from inferpulse.engines.patching import Patcher
from inferpulse.engines.plugins import has_admin_port, hooks_are_enabled, show_warnings
from inferpulse.engines.updates import Update
from inferpulse.engines.vllm import transport
from inferpulse.engines.vllm.alone import hook_owner
from inferpulse.engines.vllm.cache_hooks import reuse_unit
from inferpulse.engines.vllm.description import describe_core
from inferpulse.engines.vllm.memory_errors import MemoryErrorInbox, watch_log
from inferpulse.engines.vllm.orphans import exit_with_parent
from inferpulse.engines.vllm.scheduler_hooks import SchedulerHooks
from inferpulse.engines.vllm.startup_hooks import StartupHooks

# Set by `inferpulse serve`.
SERVE_VARIABLE = "_INFERPULSE_SERVE"
SELECTION_MODULE = "vllm.entrypoints.launchers.frontend_selection"
NEUTRAL_PLUGINS = "_FRONTEND_NEUTRAL_GENERAL_PLUGINS"
_COPIED_TO_RAY = "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY"
_HOOKS_VARIABLE = "INFERPULSE_ENGINE_HOOKS"


def register() -> None:
    show_warnings()
    errors, hooks = InternalErrors(), hooks_are_enabled()
    with errors.guard("vllm_plugin"):
        leave_front_end_open()
    if hooks or _has_middleware():
        with errors.guard("vllm_plugin"):
            patcher = Patcher(errors.note)
            # An engine core loads the plugins from inside its own constructor.
            executor_class = patcher.find("vllm.v1.executor.abstract", "Executor")
            patcher.wrap(executor_class, "__init__", before=exit_with_parent)
    if hooks:
        with errors.guard("vllm_plugin"):
            share_hash_key()
            _pass_on_to_ray()
            _install(errors)


def leave_front_end_open() -> None:
    """Under `auto`, vLLM takes Python for any third party's plugin that is not on its list of those
    which leave the front end alone. It loads the plugins first, so ours can join that list."""
    selection = sys.modules.get(SELECTION_MODULE)
    if (neutral := getattr(selection, NEUTRAL_PLUGINS, None)) is not None:
        setattr(selection, NEUTRAL_PLUGINS, neutral | {("inferpulse", "inferpulse")})


def _has_middleware() -> bool:
    """Or our proxy, which `inferpulse serve` puts before a Rust front end."""
    flagged = any(word.endswith("inferpulse.Middleware") for word in sys.argv)
    return flagged or SERVE_VARIABLE in os.environ


def _pass_on_to_ray() -> None:
    """An engine core that is a Ray actor gets only the variables that vLLM copies for it."""
    os.environ[_HOOKS_VARIABLE] = "1"
    if _HOOKS_VARIABLE not in (copied := os.environ.get(_COPIED_TO_RAY, "")):
        os.environ[_COPIED_TO_RAY] = f"{copied},{_HOOKS_VARIABLE}".lstrip(",")


def _install(errors: InternalErrors) -> None:
    patcher = Patcher(errors.note)
    client_class = patcher.find("vllm.v1.engine.core_client", "AsyncMPClient")
    core_class = patcher.find("vllm.v1.engine.core", "EngineCore")
    if core_class is None or hasattr(core_class, transport.ATTACH_METHOD):
        return
    if patcher.has(client_class, "get_output_async"):
        transport.install(client_class)
    startup = StartupHooks(patcher, core_class)
    inbox = MemoryErrorInbox()
    executor_class = patcher.find("vllm.v1.executor.abstract", "Executor")
    patcher.wrap(executor_class, "__init__", before=inbox.open)
    watch_log(errors.note)

    def hooks_of(core: Any) -> SchedulerHooks:
        if (hooks := getattr(core, "_inferpulse_hooks", None)) is None:
            hooks = core._inferpulse_hooks = SchedulerHooks(core, errors, inbox)
        return hooks

    def publish(core: Any, *_: Any, **__: Any) -> None:
        """Before the engine core takes its first request."""
        if run := os.environ.get(RUN_VARIABLE):
            hello = Hello(missing=patcher.missing.copy(), startup=startup.events.copy())
            describe_core(core, hello)
            publisher = core._inferpulse_publisher = hooks_of(core).publish(core, run, hello)
            if os.environ.get(ALONE_VARIABLE):
                publisher.wait_for_reader()

    def on_shutdown(core: Any, *_: Any, **__: Any) -> None:
        if (publisher := getattr(core, "_inferpulse_publisher", None)) is not None:
            publisher.send(Update([("stopping", None, 0.0)]))

    process_class = patcher.find("vllm.v1.engine.core", "EngineCoreProc")
    patcher.wrap(process_class, "process_input_sockets", before=publish)
    patcher.wrap(core_class, "shutdown", before=on_shutdown)
    if has_admin_port():
        hook_owner(patcher, publish, is_wanted=lambda: not _has_middleware())

    def attach(core: Any, client_index: int, protocol: int) -> dict[str, Any]:
        """Called by each API server. Until then the scheduler is untouched and nothing is sent."""
        reply: dict[str, Any] = {"protocol": transport.PROTOCOL}
        if protocol != transport.PROTOCOL:
            return reply
        hooks = hooks_of(core)
        hooks.add_client(client_index)
        return {
            **reply,
            "working": hooks.working,
            "logs_steps": hooks.steps is not None,
            "logs_cache": hooks.cache is not None,
            "rank": getattr(core, "engine_index", 0),
            "missing": patcher.missing + hooks.missing,
            "startup": startup.events,
            "block_size": reuse_unit(core.scheduler) if hooks.working else None,
        }

    setattr(core_class, transport.ATTACH_METHOD, attach)
