"""The interface through which an adapter reports an engine's steps. Reports are only queued."""

from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from inferpulse.requests.handle import Request
from inferpulse.steps.history import Blocked
from inferpulse.steps.rank import Change

# The analysis takes them four times a second. Past this, they are lost.
MAX_WAITING_REPORTS = 100_000

StepReport = tuple[Any, ...]


class PeerRequest(NamedTuple):
    """A request that another worker sent to the same engine. Its fields may be unknown."""

    id: str | None = None
    tenant: str | None = None


class StepLog:
    """One engine's, from `Engine.step_log`. Report from one thread, in the order that things
    happened. Times are `time.monotonic()`, and a `key` is the engine's own name for a sequence."""

    def __init__(self) -> None:
        self._reports: deque[StepReport] = deque()
        self._is_lost = False

    @property
    def is_lost(self) -> bool:
        """Reports are ignored until `restart`."""
        return self._is_lost

    def queued(
        self, key: Hashable, request: Request | PeerRequest, at: float, prompt_tokens: int | None
    ) -> None:
        """A sequence was sent to the engine."""
        self._add(("queued", key, request, at, prompt_tokens))

    def began(
        self,
        at: float,
        changes: Sequence[Change],
        blocked: Blocked | None = None,
        *,
        prefill_only: bool = False,
    ) -> None:
        """A step began that differs from the last, or did not follow it at once. Each change is
        (key, new tokens, tokens already cached, `decode`, `prefill` or `media`), and 0 new tokens
        takes a sequence out of the batch. Any other goes on, with a decoding one's context a token
        longer. `blocked` is why sequences were left waiting, if any were: `batch_full`, `kv_full`,
        `token_budget` or `other`. With `prefill_only`, the decoding sequences stay in the batch but
        are not computed, until a step begins without it."""
        self._add(("began", at, changes, blocked, prefill_only))

    def ended(self, at: float) -> None:
        """A step ended."""
        self._add(("ended", at))

    def removed(self, key: Hashable, at: float) -> None:
        """The engine has dropped a sequence. Report it between steps."""
        self._add(("removed", key, at))

    def lose(self) -> None:
        """Reports are missing, so the time from the last one is `unexplained`."""
        if not self._is_lost:
            self._is_lost = True
            self._reports.append(("lost",))

    def restart(self, keys: Sequence[Hashable]) -> None:
        """After a loss, with the sequences that the engine has now. Report each as `queued`, and
        then a step that `began` with all of its batch."""
        self._is_lost = False
        self._add(("restart", frozenset(keys)))

    def _add(self, report: StepReport) -> None:
        if len(self._reports) >= MAX_WAITING_REPORTS:
            self.lose()
        if not self._is_lost:
            self._reports.append(report)

    def _take(self) -> list[StepReport]:
        return [self._reports.popleft() for _ in range(len(self._reports))]
