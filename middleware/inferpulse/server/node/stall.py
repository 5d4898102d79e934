"""How long work has waited with no progress."""


class StallTimer:
    """Counts only time with work, so that idleness is no stall, and keeps the count across
    requests, so that clients who give up early cannot hide one."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._waited = 0.0
        self._seen_work_at: float | None = None

    def reset(self) -> None:
        self._waited, self._seen_work_at = 0.0, None

    def stalled(self, now: float, *, has_work: bool, advanced: bool) -> bool:
        if advanced:
            self._waited = 0.0
        elif has_work and self._seen_work_at is not None:
            self._waited += now - self._seen_work_at
        self._seen_work_at = now if has_work else None
        return self._waited >= self._timeout
