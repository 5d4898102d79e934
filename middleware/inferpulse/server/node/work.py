"""What a drain waits for.

Work is whatever the app or the engine is doing, tracked or not. Probes and our own routes are not.
"""

from collections import Counter
from collections.abc import Callable

from inferpulse.server.node.traffic import OpenRequest

MAX_NAMED = 20
ENGINE = "work in the engine"


class UntrackedRequest:
    """An HTTP request or a WebSocket that passes through to the app."""

    __slots__ = ("name", "received_at")

    def __init__(self, name: str, received_at: float) -> None:
        self.name = name
        self.received_at = received_at


class Work:
    """The caller holds the lock."""

    def __init__(self, engine_is_busy: Callable[[], bool]) -> None:
        self.tracked: set[OpenRequest] = set()
        self.untracked: set[UntrackedRequest] = set()
        self._engine_is_busy = engine_is_busy

    def remains(self, before: float) -> bool:
        """Untracked requests are never refused, so only those from `before` that time count."""
        return (
            bool(self.tracked)
            or any(request.received_at < before for request in self.untracked)
            or self._engine_is_busy()
        )

    def names(self, before: float) -> list[str]:
        """Of all but the tracked requests, which have ids and timelines."""
        names = [request.name for request in self.untracked if request.received_at < before]
        return [*names, ENGINE] if not self.tracked and self._engine_is_busy() else names


def summarize(names: list[str]) -> list[str]:
    """The commonest first, each once, with its count if it is more than one."""
    counts = Counter(sorted(names)).most_common()
    named = [
        name if n == 1 or name == ENGINE else f"{name} ({n})" for name, n in counts[:MAX_NAMED]
    ]
    others = sum(n for _, n in counts[MAX_NAMED:])
    return [*named, f"{others} more"] if others else named
