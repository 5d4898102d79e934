"""What a node's logic needs to know of its other worker processes, and to tell them."""

from typing import NamedTuple

import msgspec

from inferpulse.events.state import RequestTotals
from inferpulse.node.engine import Load


class Demand(NamedTuple):
    active: int = 0
    queued: int = 0
    # Workers whose first waiting request came earlier than the one asked about.
    earlier: int = 0


class PeerEngine(NamedTuple):
    load: Load
    batch_slots: int | None
    kv_capacity_tokens: int | None


class Worker(msgspec.Struct):
    instance: str
    pid: int
    in_flight: int
    hung: bool = False


_NO_DEMAND = Demand()


class Peers:
    """As it stands, a process that is alone. Called under the bus's lock, so nothing may block."""

    def demand(self, waiting_since: float | None = None) -> Demand:
        return _NO_DEMAND

    def busy(self) -> bool:
        """Whether any has a request open."""
        return False

    def engines(self) -> list[PeerEngine]:
        """Those that the others have to themselves."""
        return []

    def books(self) -> RequestTotals | None:
        """Of the whole node, this worker and dead ones included."""
        return None

    def workers(self) -> list[Worker]:
        """The others that are alive."""
        return []

    def requests_changed(self) -> None:
        """One of this worker's was opened, queued, admitted or closed."""
