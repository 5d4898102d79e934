"""Runs `vllm serve` in this process, with our middleware, hooks and defaults."""

import importlib.util
import os
import sys
from argparse import Namespace
from collections.abc import Callable

import click

from inferpulse import Config, ConfigError
from inferpulse.config.base import read_environment
from inferpulse.engines.vllm.supervisor import REFUSAL
from inferpulse_app import cpu_worker
from inferpulse_app.engines.vllm.middleware import ServedMiddleware
from inferpulse_app.engines.vllm.shutdown import reconcile_timeouts

# Longer than a proxy keeps an idle connection, so that it never reuses one that we have closed.
KEEP_ALIVE_S = 120
_BYPASSING_FLAGS = {
    "grpc": "--grpc serves over gRPC",
    "headless": "--headless starts no API server",
    "omni": "--omni hands over to another program",
}


def launch(arguments: list[str]) -> None:
    _refuse_unsupported(lambda name: f"--{name.replace('_', '-')}" in arguments)
    os.environ["VLLM_USE_RUST_FRONTEND"] = "0"  # whatever vLLM's default becomes
    if "engine_hooks" not in read_environment():
        os.environ["INFERPULSE_ENGINE_HOOKS"] = "1"
    try:
        config = Config()
    except ConfigError as error:
        raise click.ClickException(str(error)) from None
    if importlib.util.find_spec("vllm") is None:
        raise click.ClickException("vLLM is not installed. Install inferpulse's `vllm` extra.")
    os.environ.setdefault("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", str(KEEP_ALIVE_S))
    if (allowed := os.environ.get("VLLM_PLUGINS")) is not None:
        os.environ["VLLM_PLUGINS"] = f"{allowed},inferpulse".lstrip(",")

    _say("starting vLLM; the first run also downloads the model")
    on_cpu = _choose_platform(config)
    from vllm.entrypoints.cli import main, serve

    run_server = serve.ServeSubcommand.cmd

    def run_adjusted(args: Namespace) -> None:
        # On the parsed arguments, so that a value from a --config file is seen and respected.
        _adjust(args, config, on_cpu=on_cpu)
        # The arguments are pickled for further API servers, and this function cannot be.
        vars(args).pop("dispatch_function", None)
        run_server(args)

    serve.ServeSubcommand.cmd = staticmethod(run_adjusted)
    sys.argv = ["vllm", "serve", *arguments]
    main.main()
    if ServedMiddleware.engine_died:
        raise click.ClickException("The engine died.")


def _refuse_unsupported(is_set: Callable[[str], bool]) -> None:
    if is_set("data_parallel_multi_port_external_lb"):
        raise click.ClickException(REFUSAL)
    modes = [mode for name, mode in _BYPASSING_FLAGS.items() if is_set(name)]
    if os.environ.get("VLLM_USE_RUST_FRONTEND", "").strip().lower() not in ("", "0", "false"):
        modes.append("VLLM_USE_RUST_FRONTEND serves HTTP outside Python")
    if modes:
        raise click.ClickException(
            f"{modes[0]}, so no request would pass through inferpulse's ASGI middleware. "
            "Leave it out, or use plain `vllm serve`."
        )


def _choose_platform(config: Config) -> bool:
    """Returns whether the CPU worker is used. vLLM's own detection decides."""
    from vllm.platforms import resolve_current_platform_cls_qualname

    if not resolve_current_platform_cls_qualname().endswith("UnspecifiedPlatform"):
        return cpu_worker.ENABLE_VARIABLE in os.environ
    if not config.cpu_fallback:
        raise click.ClickException("vLLM found no accelerator, and INFERPULSE_CPU_FALLBACK is off.")
    _say("no GPU found: using the portable CPU worker, which is slow and only for trying things")
    cpu_worker.enable()
    return True


def _adjust(args: Namespace, config: Config, *, on_cpu: bool) -> None:
    _refuse_unsupported(lambda name: bool(getattr(args, name, False)))
    if args.api_server_count == 0:
        _refuse_unsupported(lambda name: name == "headless")
    others = [name for name in args.middleware if name != "inferpulse.Middleware"]
    # The last one is the outermost.
    args.middleware = [*others, f"{ServedMiddleware.__module__}.{ServedMiddleware.__name__}"]
    if args.host is None:
        args.host = "127.0.0.1"
    reconcile_timeouts(args, config)
    if on_cpu:
        args.enforce_eager = True
        if args.dtype == "auto":
            args.dtype = "float32"  # most CPUs only emulate the 16-bit types


def _say(message: str) -> None:
    click.echo(f"inferpulse: {message}", err=True)
