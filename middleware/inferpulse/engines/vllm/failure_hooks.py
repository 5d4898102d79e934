"""Hooks in the engine core that find the cause of a death or a fault. vLLM passes none on."""

import sys
from collections.abc import Callable
from typing import Any

import msgspec

from inferpulse.engines import Diagnosis, diagnose
from inferpulse.engines.patching import Patcher
from inferpulse.engines.vllm.memory_errors import MemoryErrorInbox, mark_reported

# All that the engine core sees of a worker that has failed, died, or left its peers waiting.
_WORKER_SYMPTOMS = (RuntimeError, TimeoutError)


class FailureHooks:
    def __init__(
        self,
        core: Any,
        patcher: Patcher,
        inbox: MemoryErrorInbox,
        send_to_all: Callable[..., None],
        send_to_one: Callable[..., None],
    ) -> None:
        """`send_to_one` is called on another thread than the engine's."""
        self._inbox = inbox
        self._send_to_all = send_to_all
        self._send_to_one = send_to_one
        # Reported already, and the engine has not worked since.
        self._last_memory_error: Diagnosis | None = None
        if hasattr(core, "output_queue"):  # else its errors are raised to its caller
            patcher.wrap(core, "_send_engine_dead", before=self._on_death)
        if (sentinel := getattr(core, "ft_sentinel", None)) is not None:
            patcher.wrap(sentinel, "on_fault", ["exc"], before=self._on_fault)
        inbox.listen(self._on_memory_error)

    def note_working(self) -> None:
        self._last_memory_error = None

    def _on_memory_error(self, found: Diagnosis) -> None:
        self._last_memory_error = found
        self._send_to_one("out_of_memory", msgspec.to_builtins(found))

    def _on_death(self, *_: Any, **__: Any) -> None:
        """vLLM calls this from the `except` that caught the cause."""
        error = sys.exception()
        self._send_to_all("dead", self._cause_of(error), _raised_in_step(error))

    def _on_fault(self, exc: Exception, *_: Any, **__: Any) -> None:
        mark_reported(exc)
        self._send_to_all("fault", self._cause_of(exc))

    def _cause_of(self, error: BaseException | None) -> object:
        found = self._inbox.take() or diagnose(error)
        if found.cause == "exception" and isinstance(error, _WORKER_SYMPTOMS):
            found = self._last_memory_error or found
        return msgspec.to_builtins(found)


def _raised_in_step(error: BaseException | None) -> bool:
    frame = error.__traceback__ if error else None
    while frame is not None and not frame.tb_frame.f_code.co_name.startswith("step"):
        frame = frame.tb_next
    return frame is not None
