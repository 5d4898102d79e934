"""Runs SGLang's server in this process, with our middleware, hooks and defaults."""

import os
from contextlib import suppress
from typing import Any

import click
import wrapt

from inferpulse.common.internal_errors import InternalErrors
from inferpulse.engines.patching import Patcher
from inferpulse.engines.plugins import has_admin_port
from inferpulse.engines.sglang.alone import uses_rust_server
from inferpulse.engines.sglang.middleware import MIDDLEWARE_VARIABLE
from inferpulse_app.engines.failed_start import record_failure
from inferpulse_app.engines.launching import KEEP_ALIVE_S, listen, prepare, refuse_bypass, say
from inferpulse_app.engines.sglang import cpu
from inferpulse_app.engines.sglang.middleware import ServedMiddleware

_PLAIN_COMMAND = "use plain `sglang serve`"
_RUST_SERVER = (
    "inferpulse cannot stand before SGLang's Rust server, which on several routes passes nothing "
    "to its scheduler that would tell whose request it is. Unset SGLANG_RUST_SERVER, or set "
    "INFERPULSE_ADMIN_PORT to watch the engine alone."
)


def launch(arguments: list[str]) -> None:
    if uses_rust_server() and not has_admin_port():
        raise click.ClickException(_RUST_SERVER)
    config = prepare("SGLang", "sglang")
    # Whatever SGLang's default becomes.
    os.environ["SGLANG_RUST_SERVER"] = "1" if uses_rust_server() else "0"
    os.environ[MIDDLEWARE_VARIABLE] = f"{ServedMiddleware.__module__}:{ServedMiddleware.__name__}"
    os.environ.setdefault("SGLANG_TIMEOUT_KEEP_ALIVE", str(KEEP_ALIVE_S))
    if allowed := os.environ.get("SGLANG_PLUGINS"):
        os.environ["SGLANG_PLUGINS"] = f"{allowed},inferpulse"
    if not arguments[0].startswith("-"):
        arguments = ["--model-path", *arguments]
    if cpu.is_needed():
        if not config.cpu_fallback:
            message = "SGLang found no accelerator, and INFERPULSE_CPU_FALLBACK is off."
            raise click.ClickException(message)
        say("no GPU found: using the CPU, which is slow and only for trying things")
        cpu.enable()
        arguments = [*cpu.FLAGS, *arguments]
    _run(arguments)


def _run(arguments: list[str]) -> None:
    """As `python -m sglang.launch_server` does."""
    from sglang.launch_server import run_server
    from sglang.srt import utils
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    load_plugins()
    server_args = prepare_server_args(arguments)
    _refuse_unsupported(server_args)
    # SGLang binds only once the model has loaded, and then warms up whoever has the port.
    listen(server_args.host or "0.0.0.0", server_args.port).close()
    # When one of its processes fails to start, SGLang kills this one too.
    wrapt.register_post_import_hook(_hook_kill, "sglang.srt.entrypoints.engine")
    try:
        with suppress(KeyboardInterrupt):
            run_server(server_args)
    finally:
        utils.kill_process_tree(os.getpid(), include_parent=False)


def _hook_kill(module: Any) -> None:
    def before_kill(pid: int, include_parent: bool = True, *_: Any, **__: Any) -> None:
        if include_parent:
            record_failure(None)

    Patcher(InternalErrors().note).wrap(module, "kill_process_tree", before=before_kill)


def _refuse_unsupported(server_args: Any) -> None:
    if getattr(server_args, "encoder_only", False):
        raise refuse_bypass("--encoder-only starts another server", _PLAIN_COMMAND)
