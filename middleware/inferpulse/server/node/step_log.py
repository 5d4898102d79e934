"""The interface through which an adapter reports an engine's steps."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from inferpulse.common.clock import Clock
from inferpulse.schema.engine import Blocked, Change
from inferpulse.schema.facts import Bound, Key, Steps
from inferpulse.schema.messages import StepsLost
from inferpulse.server.link.link import Link
from inferpulse.server.requests.handle import Request


class PeerRequest(NamedTuple):
    """A request that another worker sent to the same engine. That worker's own log names it, so
    the fields may be left out."""

    id: str | None = None
    tenant: str | None = None


class StepLog:
    """One engine's, from `Engine.step_log`. Report from one thread, in the order that things
    happened. Times are `time.monotonic()`, and a `key` is the engine's own name for a sequence."""

    def __init__(self, rank: int, link: Link, clock: Clock) -> None:
        self._rank = rank
        self._link = link
        self._now = clock.monotonic
        self._is_lost = False

    @property
    def is_lost(self) -> bool:
        """Reports are ignored until `restart`."""
        return self._is_lost

    def queued(
        self, key: Hashable, request: Request | PeerRequest, at: float, prompt_tokens: int | None
    ) -> None:
        """A sequence was sent to the engine."""
        if isinstance(request, Request) and request.id is not None and not self._is_lost:
            self._link.record(Bound(float(at), request.id, _plain(key)))
        self._add(("queued", _plain(key), at, prompt_tokens, True))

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
        plain = [(_plain(key), *rest) for key, *rest in changes]
        self._add(("began", at, plain, blocked, prefill_only))

    def ended(self, at: float) -> None:
        """A step ended."""
        self._add(float(at))

    def removed(self, key: Hashable, at: float) -> None:
        """The engine has dropped a sequence. Report it between steps."""
        self._add(("removed", _plain(key), at))

    def lose(self) -> None:
        """Reports are missing, so the time from the last one is `unexplained`."""
        if not self._is_lost:
            self._add(("lost",))
            self._is_lost = True

    def restart(self, keys: Sequence[Hashable]) -> None:
        """After a loss, with the sequences that the engine has now. Report each as `queued`, and
        then a step that `began` with all of its batch."""
        self._is_lost = False
        self._add(("restart", list(map(_plain, keys))))

    def _add(self, report: object) -> None:
        if not self._is_lost:
            self._link.record(Steps(self._now(), self._rank, [report]))


class StepLogs:
    def __init__(self, link: Link, clock: Clock) -> None:
        self._link = link
        self._clock = clock
        self._by_rank: dict[int, StepLog] = {}
        link.handle(StepsLost, self._on_lost)

    def of_rank(self, rank: int) -> StepLog:
        if (log := self._by_rank.get(rank)) is None:
            log = self._by_rank.setdefault(rank, StepLog(rank, self._link, self._clock))
            # So that a request is not taken to wait for the only rank that has run.
            self._link.record(Steps(self._clock.monotonic(), rank, []))
        return log

    def _on_lost(self, lost: StepsLost) -> None:
        if (log := self._by_rank.get(lost.rank)) is not None:
            log.lose()


def _plain(key: Hashable) -> Key:
    """One that can be sent to another process."""
    if type(key) is str or (type(key) is int and abs(key) < 2**63):
        return key
    return key.hex() if isinstance(key, bytes) else hash(key)
