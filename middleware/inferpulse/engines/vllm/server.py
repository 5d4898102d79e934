"""vLLM's HTTP server: a uvicorn whose signals vLLM handles itself."""

import asyncio
import os
import signal
import threading
from collections.abc import Callable
from typing import Any

from inferpulse.engines import Server

# The drain is over by then, and a hung engine must not be given as long again.
ENGINE_EXIT_S = 1


def is_shared(llm: Any) -> bool:
    """Whether this is one of several API servers."""
    return bool(getattr(getattr(llm, "engine_core", None), "client_count", 1) > 1)


def find_server(app_state: Any) -> Server | None:
    """`None` if the app embeds vLLM's engine under a server of its own."""
    uvicorn, llm = getattr(app_state, "server", None), app_state.engine_client
    on_main_thread = threading.current_thread() is threading.main_thread()
    if not (on_main_thread and type(uvicorn).__module__.startswith("vllm.")):
        return None

    def take_sigterm(handler: Callable[[], None]) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, handler)

    def stop() -> None:
        config: Any = getattr(llm, "vllm_config", None)
        if getattr(config, "shutdown_timeout", 0) > ENGINE_EXIT_S:
            config.shutdown_timeout = ENGINE_EXIT_S
        # vLLM binds both signals to one function on the loop, so SIGINT still reaches it.
        signal.raise_signal(signal.SIGINT)

    return Server(uvicorn, take_sigterm, stop, os.getppid() if is_shared(llm) else None)
