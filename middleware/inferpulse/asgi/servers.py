"""The servers whose signals we can take over safely, and how each is told to stop."""

import asyncio
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, Protocol


class Server(Protocol):
    @property
    def exiting(self) -> bool:
        """It has begun to shut down, for whatever reason."""

    def take_sigterm(self, handler: Callable[[], None]) -> None:
        """`handler` may run inside a signal handler."""

    def stop(self) -> None: ...

    def drop_closing_connections(self) -> None:
        """An idle TLS client does not answer the goodbye, and the server waits 30 s for it."""


class Uvicorn:
    """Also gunicorn's uvicorn worker. Uvicorn puts the earlier handler back when it ends."""

    def __init__(self, handle_exit: Any) -> None:
        self._handle_exit = handle_exit

    @property
    def exiting(self) -> bool:
        server = self._handle_exit.__self__
        # Reaching its limit of requests sets no flag, and only closes the listeners.
        listeners = getattr(server, "servers", None) if server.started else None
        return bool(server.should_exit or (listeners and not listeners[0].is_serving()))

    def take_sigterm(self, handler: Callable[[], None]) -> None:
        def on_signal(number: int, frame: FrameType | None) -> None:
            handler()

        signal.signal(signal.SIGTERM, on_signal)

    def stop(self) -> None:
        self._handle_exit(signal.SIGTERM, None)

    def drop_closing_connections(self) -> None:
        _abort_closing(self._handle_exit.__self__)


class Vllm:
    """vLLM binds both signals to one function on the loop, so SIGINT still reaches it."""

    # The drain is over by then, and a hung engine must not be given as long again.
    ENGINE_EXIT_S = 1

    def __init__(self, state: Any) -> None:
        self._server = state.server
        self._engine = state.engine_client

    @property
    def exiting(self) -> bool:
        return bool(self._server.should_exit)

    def take_sigterm(self, handler: Callable[[], None]) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, handler)

    def stop(self) -> None:
        config = getattr(self._engine, "vllm_config", None)
        if getattr(config, "shutdown_timeout", 0) > self.ENGINE_EXIT_S and config is not None:
            config.shutdown_timeout = self.ENGINE_EXIT_S
        signal.raise_signal(signal.SIGINT)

    def drop_closing_connections(self) -> None:
        _abort_closing(self._server)


def _abort_closing(uvicorn_server: Any) -> None:
    for connection in list(uvicorn_server.server_state.connections):
        if connection.transport.is_closing():
            connection.transport.abort()


def find_server(app_state: Any) -> Server | None:
    if threading.current_thread() is not threading.main_thread():
        return None
    server = getattr(app_state, "server", None)
    if type(server).__module__.startswith("vllm.") and hasattr(app_state, "engine_client"):
        return Vllm(app_state)
    # If the app has replaced uvicorn's handler, SIGTERM is the app's business.
    handler = signal.getsignal(signal.SIGTERM)
    owner = getattr(handler, "__self__", None)
    if any(base.__module__ == "uvicorn.server" for base in type(owner).__mro__):
        return Uvicorn(handler)
    return None
