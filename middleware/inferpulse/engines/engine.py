"""The interface through which an engine reports on itself."""

import operator
from collections.abc import Callable
from typing import Any

from inferpulse.devices.diagnosis import diagnose
from inferpulse.events.text import clean_text
from inferpulse.node.engine import Load
from inferpulse.runtime import Runtime


class Engine:
    """`pulse.engine`. Its methods are thread-safe and do not block."""

    def __init__(self, runtime: Callable[[], Runtime]) -> None:
        self._runtime = runtime
        self._facts: dict[str, Any] = {}

    def describe(
        self,
        name: str | None = None,
        *,
        context_tokens: int | None = None,
        block_size: int | None = None,
        kv_capacity_tokens: int | None = None,
        batch_slots: int | None = None,
    ) -> None:
        """Give the engine's sizes, from which context limits and capacity are worked out."""
        sizes = {
            "context_tokens": context_tokens,
            "block_size": block_size,
            "kv_capacity_tokens": kv_capacity_tokens,
            "batch_slots": batch_slots,
        }
        for field, size in sizes.items():
            if size is not None and not _count(size):
                raise ValueError(f"{field} must be a whole number above zero, not {size!r}.")
        given = {"name": clean_text(name), **{field: _count(size) for field, size in sizes.items()}}
        self._facts.update((field, value) for field, value in given.items() if value is not None)
        self._runtime().describe_engine(**self._facts)

    def step(
        self,
        *,
        running: int | None = None,
        waiting: int | None = None,
        kv_usage: float | None = None,
    ) -> None:
        """Call after every step. From the first call on, work with no step is a stall.
        A value that is not a count, or not from 0 to 1, is taken as unknown."""
        runtime = self._runtime()
        with runtime.errors.guard("engine_hook"):
            runtime.node.engine.reports_steps = True
            runtime.node.engine.step(Load(_count(running), _count(waiting), _share(kv_usage)))

    def asleep(self) -> None:
        """The engine is paused on purpose: the node is unready, but not stalled."""
        self._runtime().node.engine.set_asleep(True)

    def awake(self) -> None:
        self._runtime().node.engine.set_asleep(False)

    def died(self, error: BaseException | None = None) -> None:
        """The engine is gone for good: liveness fails and requests are refused."""
        runtime = self._runtime()
        with runtime.errors.guard("engine_hook"):
            runtime.failures.engine_died(diagnose(error))


def _count(value: Any) -> int | None:
    try:
        return int(value) if operator.index(value) >= 0 else None
    except TypeError:
        return None


def _share(value: Any) -> float | None:
    try:
        return float(value) if 0 <= value <= 1 else None
    except (TypeError, ValueError):
        return None
