"""What uvicorn can tell us of itself, alone or under gunicorn, and how it is told to stop."""

import multiprocessing
import os
import signal
import socket
import threading
from collections.abc import Callable
from typing import Any

from starlette.types import Receive, Send

from inferpulse.engines import Server

_EXIT_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def listen(host: str, port: int) -> socket.socket:
    """Raises `OSError` with a sentence that names the cause."""
    host = host.strip("[]")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        both = host == "::" and socket.has_dualstack_ipv6()
        listener = socket.create_server((host, port), family=family, dualstack_ipv6=both)
    except (OSError, TypeError) as error:
        why = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise OSError(f"Cannot listen on {host} port {port}: {why}.") from None
    # Connections inherit this. asyncio would not set it here, and tokens would wait for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def run_empty_lifespan(receive: Receive, send: Send) -> None:
    """For an app of ours that has nothing to start or to stop."""
    for stage in ("startup", "shutdown"):
        await receive()
        await send({"type": f"lifespan.{stage}.complete"})


def find_uvicorn() -> Server | None:
    """`None` also if the app has replaced uvicorn's handler: SIGTERM is then the app's business."""
    if (uvicorn := _handler_owner(signal.SIGTERM)) is None:
        return None

    def take_sigterm(handler: Callable[[], None]) -> None:
        # Uvicorn puts the earlier handler back when it ends.
        signal.signal(signal.SIGTERM, lambda number, frame: handler())

    return Server(uvicorn, take_sigterm, lambda: uvicorn.handle_exit(signal.SIGTERM, None))


def find_supervisor(lifespan_receive: Receive | None) -> int | None:
    """The pid of the process that runs this one as one of several workers.

    ASGI does not expose that, so it is read from uvicorn's configuration. Both a lifespan's
    `receive` and the signal handlers lead to it.
    """
    owners = getattr(lifespan_receive, "__self__", None), *map(_handler_owner, _EXIT_SIGNALS)
    if (owner := next(filter(_is_uvicorn_object, owners), None)) is None:
        return None
    config = owner.config
    gunicorn_worker = getattr(config.callback_notify, "__self__", None)
    if getattr(gunicorn_worker, "pid", None) == os.getpid():
        return os.getppid()
    # The reloader ignores `workers`, and so does a server that the app runs by itself.
    supervised = multiprocessing.parent_process() is not None and not config.should_reload
    return os.getppid() if config.workers > 1 and supervised else None


def is_exiting(server: Server) -> bool:
    """It has begun to shut down, for whatever reason."""
    if (uvicorn := server.uvicorn) is None:
        return False
    # Reaching its limit of requests sets no flag, and only closes the listeners.
    listeners = getattr(uvicorn, "servers", None) if uvicorn.started else None
    return bool(uvicorn.should_exit or (listeners and not listeners[0].is_serving()))


def limit_wait_for_requests(server: Server) -> None:
    """They have had the drain's time. Cancelling them leaves the app time for its own shutdown."""
    if server.uvicorn is not None:
        server.uvicorn.config.timeout_graceful_shutdown = 1


def drop_closing_connections(server: Server) -> None:
    """An idle TLS client does not answer the close, and the server would wait 30 s for it."""
    for connection in list(server.uvicorn.server_state.connections if server.uvicorn else ()):
        if connection.transport.is_closing():
            connection.transport.abort()


def _handler_owner(number: signal.Signals) -> Any:
    """The uvicorn server that handles the signal, if it is the one that runs us."""
    owner = getattr(signal.getsignal(number), "__self__", None)
    on_main_thread = threading.current_thread() is threading.main_thread()
    return owner if on_main_thread and _is_uvicorn_object(owner) else None


def _is_uvicorn_object(owner: Any) -> bool:
    return any(base.__module__.startswith("uvicorn.") for base in type(owner).__mro__)
