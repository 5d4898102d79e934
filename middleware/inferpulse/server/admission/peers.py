"""What the gate needs of the node's other workers, and tells them."""

from collections.abc import Sequence
from typing import NamedTuple

from inferpulse.server.admission.adaptive.load_snapshot import Band
from inferpulse.server.admission.policy import Demand
from inferpulse.server.admission.shares import Counters, EvictionCandidate, LocalCounters, QueueKey

_NO_DEMAND = Demand()


class QueueEnds(NamedTuple):
    """Of one worker's queue: the request that may start next, and the least deserving."""

    first: QueueKey | None = None
    last: EvictionCandidate | None = None


class GatePeers:
    """The default, for a single worker. Called under the lock, so nothing may block."""

    # Whether there can be any. Without them, what is published need not be worked out.
    exist = False

    def counters(self) -> Counters:
        return LocalCounters()

    def demand(self) -> Demand:
        return _NO_DEMAND

    def queue_ends(self) -> list[QueueEnds]:
        """Of each that has a queue."""
        return []

    def taken_by_tenant(self, share: int, since: float) -> int:
        """The slots that a tenant holds there, and one for each worker in which it has waited
        since before that time."""
        return 0

    def bands(self) -> list[Sequence[Band]]:
        """The load of each that feeds the same engine."""
        return []

    def publish_demand(self, active: int, queued: int, ends: QueueEnds, *, is_over: bool) -> None:
        """This worker's slots and queue. `is_over` says that the node's queue is too long."""

    def publish_tenant(self, share: int, active: int, waiting_since: float | None) -> None:
        """Its slots here, and if it has a limit, since when it has waited."""

    def publish_bands(self, bands: Sequence[Band]) -> None:
        """This worker's load on the engine."""
