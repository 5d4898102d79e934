"""Runs the proxy in this process, under uvicorn."""

import asyncio
import ipaddress
import logging
import math
import resource
import signal
import socket
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import click
import uvicorn

from inferpulse import Config
from inferpulse.common.streams import write_or_drop
from inferpulse.parsing.values import MAX_DURATION_S
from inferpulse_app.engines.launching import KEEP_ALIVE_S, listen, read_config
from inferpulse_app.proxy.address import Address, parse_address
from inferpulse_app.proxy.app import Proxy
from inferpulse_app.proxy.protocol import ClientProtocol
from inferpulse_app.proxy.upstream import MAX_HEAD_BYTES

SERVER_OPTIONS: dict[str, Any] = {
    "http": ClientProtocol,
    "h11_max_incomplete_event_size": MAX_HEAD_BYTES,
    "ws": "none",
    "lifespan": "on",
    "timeout_keep_alive": KEEP_ALIVE_S,
    "proxy_headers": False,
    "server_header": False,
    "date_header": False,
    "access_log": False,  # a query may hold a key
}
# What uvicorn says when we break a connection or decline an upgrade, both on purpose.
_EXPECTED_LOG_MESSAGES = (
    "ASGI callable returned without completing",
    "Unsupported upgrade request",
    "No supported WebSocket library",
)
# Where the hard limit is "unlimited", the kernel still has one.
_OPEN_FILES_FALLBACK = 10240


def launch(upstream: str, host: str, port: int, allowed_hosts: list[str]) -> None:
    try:
        address = parse_address(upstream)
    except ValueError as error:
        raise click.ClickException(f"Bad value for --upstream: {error}.") from None
    config = read_config()
    open_files = _raise_open_file_limit()
    with listen(host, port) as listener:
        print_banner = partial(_print_banner, _url_of(listener), address, config, open_files)
        if not (allowed_hosts or ipaddress.ip_address(listener.getsockname()[0]).is_loopback):
            allowed_hosts = ["*"]  # it was opened to the network, where its names are not known
        proxy = Proxy(address, config, allowed_hosts=allowed_hosts, on_ready=print_banner)
        make_server(proxy, config).run([listener])


def make_server(proxy: Proxy, config: Config, **options: Any) -> uvicorn.Server:
    """`options` are uvicorn's."""
    logging.getLogger("uvicorn.error").addFilter(_is_unexpected)
    # For Ctrl-C, which does not drain.
    timeout = math.ceil(min(config.drain_timeout, MAX_DURATION_S))
    options = {**SERVER_OPTIONS, "log_level": "warning", **options}
    return _Server(uvicorn.Config(proxy, timeout_graceful_shutdown=timeout, **options))


class _Server(uvicorn.Server):
    def run(self, sockets: list[socket.socket] | None = None) -> None:
        # Uvicorn raises the signal again when it has stopped, and a finished drain is a success.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(self, "should_exit", True))
        super().run(sockets)


def _raise_open_file_limit() -> int:
    """A stream takes two descriptors, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(soft, _OPEN_FILES_FALLBACK) if hard == resource.RLIM_INFINITY else hard
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _print_banner(
    url: str, address: Address, config: Config, open_files: int, token_file: Path | None
) -> None:
    write_or_drop(
        sys.stderr,
        f"inferpulse is listening on {url}, in front of {address.origin}.\n"
        f"  Dashboard:    {url}{config.pulse_path}/\n"
        f"  Admin token:  {token_file or 'INFERPULSE_ADMIN_TOKEN'}\n"
        f"  Open files:   up to {open_files:,}; a request takes two\n",
    )


def _is_unexpected(record: logging.LogRecord) -> bool:
    if record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError):
        return False  # cut at shutdown, which uvicorn has already said in one line
    return not str(record.msg).startswith(_EXPECTED_LOG_MESSAGES)
