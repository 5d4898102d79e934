"""What the companion knows of each worker that feeds it."""

import math
from collections import Counter
from dataclasses import dataclass, field

from inferpulse.companion.analysis.requests.record import Context
from inferpulse.companion.analysis.steps.ranks import SHARED
from inferpulse.companion.restorable import Restorable
from inferpulse.schema.codes import Condition
from inferpulse.schema.event import Filter
from inferpulse.schema.status import NodeStatus

# A worker records its status each second.
_FRESH_S = 3.0


@dataclass(eq=False)
class Worker:
    instance: str
    pid: int
    context: Context
    # The number of its facts that have been applied, or lost, and the time of the last.
    applied: int = 0
    heard_at: float = -math.inf
    conditions: list[Condition] = field(default_factory=lambda: ["starting"])
    status: NodeStatus | None = None
    status_at: float = -math.inf
    subscribers: dict[str, Filter] = field(default_factory=dict)
    # Its engine's GPUs on all hosts.
    total_devices: int | None = None
    is_retiring: bool = False
    # It has asked for its last flush, so its end is no accident.
    has_finished: bool = False


class Workers(Restorable):
    """It is changed under the companion's lock."""

    SAVED = ("by_instance", "last_status", "lost_facts", "_earlier_errors")

    def __init__(self) -> None:
        # The one that came first is first.
        self.by_instance: dict[str, Worker] = {}
        self.last_status: NodeStatus | None = None
        self.lost_facts = 0
        self._earlier_errors: Counter[str] = Counter()

    def all(self) -> list[Worker]:
        return list(self.by_instance.values())

    def working(self) -> list[Worker]:
        """Less those that are hung or on their way out, unless all are."""
        awake = self._not_hung()
        return [worker for worker in awake if not worker.is_retiring] or awake

    def speaks_for_engine(self, worker: Worker) -> bool:
        """Each worker of a shared engine reports the same of it, so only one is listened to."""
        if worker.context.engine_id != SHARED:
            return True
        since = worker.heard_at - _FRESH_S
        return next((one for one in self.all() if one.heard_at >= since), worker) is worker

    @property
    def has_one_engine(self) -> bool:
        return len({worker.context.engine_id for worker in self.all()}) <= 1

    @property
    def total_devices(self) -> int:
        return max((worker.total_devices or 0 for worker in self.all()), default=0)

    @property
    def engine_name(self) -> str | None:
        return None if self.last_status is None else self.last_status.engine.name

    def statuses(self) -> list[NodeStatus]:
        return [worker.status for worker in self._not_hung() if worker.status is not None]

    def errors(self) -> Counter[str]:
        """Of all workers so far."""
        statuses = (worker.status for worker in self.all())
        return sum((Counter(one.errors) for one in statuses if one), self._earlier_errors.copy())

    def remove(self, worker: Worker) -> None:
        if self.by_instance.pop(worker.instance, None) and worker.status is not None:
            self._earlier_errors.update(worker.status.errors)

    def _not_hung(self) -> list[Worker]:
        listed = () if self.last_status is None else self.last_status.workers
        hung = {one.instance for one in listed if one.hung}
        return [worker for worker in self.all() if worker.instance not in hung] or self.all()
