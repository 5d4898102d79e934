"""What a worker process needs to know of the node's other workers, and to tell them."""

from typing import NamedTuple

from inferpulse.schema.engine import Load
from inferpulse.schema.status import RequestTotals, WorkerStatus
from inferpulse.server.admission.peers import GatePeers


class PeerEngine(NamedTuple):
    load: Load
    batch_slots: int | None
    kv_capacity_tokens: int | None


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

    def workers(self) -> list[WorkerStatus]:
        """The others that are alive."""
        return []

    def started_at(self) -> float | None:
        """When the node's first worker did."""
        return None

    def is_first(self) -> bool:
        """Whether this worker does what only one can, such as holding a port."""
        return True

    def publish_busy(self, busy: bool, *, draining: bool) -> None:
        """Whether this worker has work that a drain must wait for."""

    def count_probe(self) -> None:
        """This worker was asked for the node's health."""

    def probes(self) -> int:
        """How often the others have been asked."""
        return 0
