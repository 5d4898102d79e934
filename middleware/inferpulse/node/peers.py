"""What a worker process needs to know of the node's other workers, and to tell them."""

from typing import NamedTuple

import msgspec

from inferpulse.admission.peers import GatePeers
from inferpulse.events.state import RequestTotals
from inferpulse.node.engine import Load


class PeerEngine(NamedTuple):
    load: Load
    batch_slots: int | None
    kv_capacity_tokens: int | None


class Worker(msgspec.Struct):
    instance: str
    pid: int
    in_flight: int
    hung: bool = False


class Peers(GatePeers):
    """The default, for a single worker: no peers. Called under the lock, so nothing may block."""

    def busy(self) -> bool:
        """Whether any has work that a drain must wait for."""
        return False

    def engines(self) -> list[PeerEngine]:
        """The other workers' engines, unless all workers share one."""
        return []

    def totals(self) -> RequestTotals | None:
        """Of the whole node, this worker and dead ones included."""
        return None

    def workers(self) -> list[Worker]:
        """The others that are alive."""
        return []

    def publish_busy(self, busy: bool, *, draining: bool) -> None:
        """Whether this worker has work that a drain must wait for."""

    def count_probe(self) -> None:
        """This worker was asked for the node's health."""

    def probes(self) -> int:
        """How often the others have been asked."""
        return 0
