"""Runs `vllm serve` in this process, with our middleware or our proxy, our hooks and defaults."""

import os
import sys
from argparse import Namespace
from collections.abc import Callable

import click

from inferpulse import Config
from inferpulse.engines.plugins import has_admin_port
from inferpulse.engines.vllm.plugin import SERVE_VARIABLE
from inferpulse.engines.vllm.supervisor import REFUSAL
from inferpulse_app import cpu_worker
from inferpulse_app.engines.launching import KEEP_ALIVE_S, prepare, refuse_bypass, say
from inferpulse_app.engines.vllm import rust
from inferpulse_app.engines.vllm.middleware import ServedMiddleware
from inferpulse_app.engines.vllm.shutdown import reconcile_timeouts

# With these, no request passes through us, so the engine runs alone.
_WITHOUT_HTTP = {"grpc": "--grpc serves over gRPC", "headless": "--headless starts no API server"}


def launch(arguments: list[str]) -> None:
    _refuse_unsupported(lambda name: f"--{name.replace('_', '-')}" in arguments)
    config = prepare("vLLM", "vllm")
    os.environ[SERVE_VARIABLE] = "1"
    os.environ.setdefault("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", str(KEEP_ALIVE_S))
    if (allowed := os.environ.get("VLLM_PLUGINS")) is not None:
        os.environ["VLLM_PLUGINS"] = f"{allowed},inferpulse".lstrip(",")

    on_cpu = _choose_platform(config)
    from vllm.entrypoints.cli import main, serve

    run_server = serve.ServeSubcommand.cmd

    def run_adjusted(args: Namespace) -> None:
        # On the parsed arguments, so that a value from a --config file is seen and respected.
        front_end = _adjust(args, config, on_cpu=on_cpu)
        # The arguments are pickled for further API servers, and this function cannot be.
        vars(args).pop("dispatch_function", None)
        run_server(args)
        if (front_end or ServedMiddleware).engine_died:
            # Not through click, which takes the stderr of some versions for a binary stream.
            sys.exit("inferpulse: The engine died.")

    serve.ServeSubcommand.cmd = staticmethod(run_adjusted)
    sys.argv = ["vllm", "serve", *arguments]
    main.main()


def _refuse_unsupported(is_set: Callable[[str], bool]) -> None:
    if is_set("data_parallel_multi_port_external_lb"):
        raise click.ClickException(REFUSAL)
    if is_set("omni"):
        raise refuse_bypass("--omni hands over to another program", "use plain `vllm serve`")
    modes = [mode for name, mode in _WITHOUT_HTTP.items() if is_set(name)]
    if modes and not has_admin_port():
        instead = "set INFERPULSE_ADMIN_PORT to watch the engine alone"
        if is_set("headless"):  # its engine cores can also report to another host's API server
            instead += ", or use plain `INFERPULSE_ENGINE_HOOKS=1 vllm serve --headless`"
        raise refuse_bypass(modes[0], instead)


def _choose_platform(config: Config) -> bool:
    """Returns whether the CPU worker is used. vLLM's own detection decides."""
    from vllm import platforms

    if not platforms.resolve_current_platform_cls_qualname().endswith("UnspecifiedPlatform"):
        return cpu_worker.ENABLE_VARIABLE in os.environ
    if not config.cpu_fallback:
        raise click.ClickException("vLLM found no accelerator, and INFERPULSE_CPU_FALLBACK is off.")
    say("no GPU found: using the portable CPU worker, which is slow and only for trying things")
    cpu_worker.enable()
    if platforms._current_platform is not None:  # some versions choose it on being imported
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
    return True


def _adjust(args: Namespace, config: Config, *, on_cpu: bool) -> rust.RustFrontEnd | None:
    def is_set(name: str) -> bool:
        is_headless = name == "headless" and args.api_server_count == 0
        return is_headless or bool(getattr(args, name, False))

    _refuse_unsupported(is_set)
    if args.host is None:
        args.host = "127.0.0.1"
    if on_cpu:
        args.enforce_eager = True
        if args.dtype == "auto":
            args.dtype = "float32"  # most CPUs only emulate the 16-bit types
    if any(map(is_set, _WITHOUT_HTTP)):
        del os.environ[SERVE_VARIABLE]
        return None
    reconcile_timeouts(args, config)
    args.middleware = [name for name in args.middleware if name != "inferpulse.Middleware"]
    if rust.is_chosen():
        return rust.RustFrontEnd(args)
    # The last one is the outermost.
    args.middleware.append(f"{ServedMiddleware.__module__}.{ServedMiddleware.__name__}")
    return None
