"""Stands before vLLM's Rust front end.

`vllm serve` binds the public socket, starts the engine cores, hands the socket to `vllm-rs` and
waits. Here `vllm-rs` gets a private socket in its place, and the wait is our proxy's serving.
"""

import asyncio
import ctypes
import os
import secrets
import signal
import socket
import ssl
import subprocess
import threading
import time
from argparse import Namespace
from contextlib import suppress
from functools import partial
from typing import Any
from unittest import mock

import click
import msgspec
import uvicorn
from yarl import URL

from inferpulse import Config
from inferpulse.common.clock import call_on
from inferpulse.common.node_folder import NodeFolder
from inferpulse.engines.detached.events import start_run
from inferpulse.engines.vllm.server import ENGINE_EXIT_S
from inferpulse_app.engines.fronting import FrontEnd, FrontingProxy
from inferpulse_app.engines.vllm.middleware import served_from
from inferpulse_app.proxy.address import Address
from inferpulse_app.proxy.headers import Headers
from inferpulse_app.proxy.upload import Edit

_NO_TLS = {
    **dict.fromkeys(("ssl_keyfile", "ssl_certfile", "ssl_ca_certs", "ssl_ciphers")),
    "ssl_cert_reqs": int(ssl.CERT_NONE),
    "enable_ssl_refresh": False,
}
_SESSION = b"x-session-id"
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_PR_SET_PDEATHSIG = 1


def is_chosen() -> bool:
    """Once vLLM has checked its arguments, and so has resolved `auto`."""
    from vllm import envs

    return bool(getattr(envs, "VLLM_USE_RUST_FRONTEND", False))


def add_tag(tag: str, headers: Headers) -> tuple[Headers, Edit]:
    """The session is the one value that reaches the scheduler on every route, and that no client
    is shown. The scheduler's hook takes the tag off before vLLM looks at it."""
    own = next((value for name, value in headers if name == _SESSION), b"")
    others = [header for header in headers if header[0] != _SESSION]
    return [*others, (_SESSION, tag.encode() + own)], partial(_tag_body, tag)


def _tag_body(tag: str, body: bytes) -> bytes:
    """A body's own `session_id` would replace the header. A name may be written with escapes."""
    if b"session_id" not in body and b"\\u00" not in body:
        return body
    try:
        fields = _decode_fields(body)
        own = msgspec.json.decode(fields["session_id"], type=str)
    except (ValueError, KeyError, RecursionError):  # the front end judges it
        return body
    return msgspec.json.encode({**fields, "session_id": tag + own}) if own else body


class RustFrontEnd:
    def __init__(self, args: Namespace) -> None:
        """Takes its place in `vllm serve`, which has not yet started anything."""
        from vllm.entrypoints.cli import serve

        self.engine_died = False
        self._args = args
        self._tls = _tls_options(args)
        self._run = start_run(alone=False)
        try:
            self._folder = NodeFolder(os.getpid(), secrets.token_hex(4))
        except OSError as error:
            message = f"There is no private folder for the Rust front end's socket: {error}."
            raise click.ClickException(message) from None
        self._path = str(self._folder.path / "front.sock")
        self._start_front_end = serve.RustFrontendProcessManager
        serve.RustFrontendProcessManager = self._start
        serve.wait_for_completion_or_failure = self._serve

    @property
    def _keeps_tls(self) -> bool:
        """Its gRPC port has the same TLS flags as its HTTP socket."""
        return bool(self._tls) and getattr(self._args, "grpc_port", None) is not None

    def _start(self, *, sock: socket.socket, args: Namespace, **others: Any) -> Any:
        self._public, self._schedulers = sock, others["engine_count"]
        private = socket.socket(socket.AF_UNIX)
        private.bind(self._path)
        if not self._keeps_tls:
            args = Namespace(**{**vars(args), **_NO_TLS})
        # vLLM would leave it running, if this process were killed.
        follow_parent = partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(signal.SIGKILL))
        start = partial(subprocess.Popen, preexec_fn=follow_parent)
        with private, mock.patch.object(subprocess, "Popen", start):
            return self._start_front_end(sock=private, args=args, **others)

    def _serve(self, api_server_manager: Any, engine_manager: Any, coordinator: Any) -> None:
        from vllm import envs

        (process,) = api_server_manager.processes
        self._wait_until_listening(process)
        origin = URL(f"{'https' if self._keeps_tls else 'http'}://vllm")
        address = Address(origin, None, self._path, envs.VLLM_HTTP_TIMEOUT_KEEP_ALIVE)
        kill = partial(_kill, process)
        root_path = self._args.root_path or ""
        front_end = FrontEnd(address, self._run, self._schedulers, add_tag, kill, root_path)
        proxy = FrontingProxy(front_end, Config(), served_from(self._args), **self._tls)
        proxy.on_started.append(partial(_watch, proxy, process, engine_manager, coordinator))
        if self._tls and self._args.enable_ssl_refresh:
            proxy.on_started.append(partial(self._refresh_certificates, proxy.server.config))
        try:
            proxy.run(self._public)
        finally:
            self.engine_died = proxy.engine_died
            # They have had the drain's time, and vLLM would give a hung one as much again.
            process.terminate()
            process.join(ENGINE_EXIT_S)
            kill()
            if engine_manager is not None:
                engine_manager.shutdown(timeout=ENGINE_EXIT_S)

    def _wait_until_listening(self, process: Any) -> None:
        while process.is_alive():
            with socket.socket(socket.AF_UNIX) as probe:
                if probe.connect_ex(self._path) == 0:
                    return
            time.sleep(0.02)
        raise click.ClickException(f"The Rust front end exited with {process.exitcode}.")

    def _refresh_certificates(self, config: uvicorn.Config) -> None:
        from vllm.entrypoints.launchers.launcher import SSLCertRefresher

        key = config.ssl_keyfile or config.ssl_certfile
        self._refresher = SSLCertRefresher(
            config.ssl, key, config.ssl_certfile, config.ssl_ca_certs
        )


def _tls_options(args: Namespace) -> dict[str, Any]:
    """For uvicorn, whose flags these are. They are tried now, before the model is loaded."""
    given = {name: value for name, off in _NO_TLS.items() if (value := getattr(args, name)) != off}
    if not given:
        return {}
    given.pop("enable_ssl_refresh", None)
    if "ssl_certfile" not in given:
        raise click.ClickException("The other TLS flags need --ssl-certfile.")
    if args.ssl_cert_reqs == ssl.CERT_REQUIRED and getattr(args, "grpc_port", None) is not None:
        raise click.ClickException(
            "With --grpc-port and --ssl-cert-reqs 2, the Rust front end would ask inferpulse for "
            "a client's certificate. Run plain `vllm serve` with INFERPULSE_ADMIN_PORT."
        )
    try:
        files = args.ssl_certfile, args.ssl_keyfile, None
        checks = args.ssl_cert_reqs, args.ssl_ca_certs, args.ssl_ciphers
        uvicorn.config.create_ssl_context(*files, ssl.PROTOCOL_TLS_SERVER, *checks)
    except OSError as error:
        raise click.ClickException(f"The TLS files cannot be used: {error}.") from None
    return given


def _watch(proxy: FrontingProxy, process: Any, engine_manager: Any, coordinator: Any) -> None:
    """A hooked engine core also says when it dies, and why."""
    loop = asyncio.get_running_loop()

    def watch(wait: Any, tell: Any) -> None:
        def run() -> None:
            wait()
            call_on(loop, tell)

        threading.Thread(target=run, name="inferpulse-watch", daemon=True).start()

    watch(process.join, proxy.on_front_end_gone)
    if engine_manager is not None:
        watch(engine_manager.monitor_engine_liveness, proxy.on_engine_gone)
    if coordinator is not None:
        watch(coordinator.proc.join, proxy.on_engine_gone)


def _kill(process: Any) -> None:
    with suppress(ProcessLookupError):
        if process.is_alive():
            os.kill(process.pid, signal.SIGKILL)
