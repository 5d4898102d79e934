"""Usage that belongs to no request: an engine's idle time, and its work for requests that nobody
tracks. The number of facts that were lost goes the same way, so that a bill can say it is short."""

from collections.abc import Callable, Iterator

from inferpulse.companion.analysis.steps.attribution import Attribution
from inferpulse.companion.events.bus import Bus
from inferpulse.companion.events.identity import NodeIdentity
from inferpulse.companion.store.database import to_micro
from inferpulse.companion.store.rows import (
    IDLE,
    LOST_FACTS,
    QUARTER_HOUR,
    UNTRACKED,
    Total,
    run_label,
)

_MINUTE = 60 * 10**6


class UnownedUsage:
    """Turns counters that rise into totals for each minute."""

    def __init__(
        self, bus: Bus, node: NodeIdentity, attribution: Attribution, lost_facts: Callable[[], int]
    ) -> None:
        self._bus = bus
        self._node = node
        self._attribution = attribution
        self._lost_facts = lost_facts
        self._taken_at = self._idle_since = 0.0
        self._taken: dict[str, int] = {}

    def start(self) -> None:
        """What a companion before this one has counted is not counted again."""
        self._taken_at = self._idle_since = self._bus.clock.monotonic()
        self._rises()

    def take(self, *, is_urgent: bool) -> list[Total]:
        """What has been added since it last returned any, which is once a minute."""
        now = self._bus.clock.monotonic()
        since, end = self._microseconds(self._taken_at), self._microseconds(now)
        has_lost = self._lost_facts() > self._taken["lost"]
        if not (is_urgent or has_lost or since // _MINUTE < end // _MINUTE):
            return []
        rises, self._taken_at = self._rises(), now
        totals: list[Total] = []
        if lost := rises["lost"]:
            totals += self._spread(LOST_FACTS, end, end, lost, None, None)
        if rises["untracked"] or rises["untracked_energy"]:
            amounts = rises["untracked"], rises["untracked_energy"]
            totals += self._spread(UNTRACKED, since, end, 0, *amounts)
        # How many engines there are is known only from their first steps.
        if engines := len(self._attribution.ranks.all()):
            since, self._idle_since = self._microseconds(self._idle_since), now
            idle = engines * (end - since) - (rises["busy"] or 0)
            totals += self._spread(IDLE, since, end, 0, idle, rises["idle_energy"])
        return totals

    def _microseconds(self, at: float) -> int:
        return round((at + self._bus.unix_offset) * 1e6)

    def _rises(self) -> dict[str, int | None]:
        attribution = self._attribution
        untracked, untracked_energy = attribution.used_untracked()
        counters = {
            "busy": to_micro(attribution.ranks.busy_s),
            "idle_energy": to_micro(attribution.idle_joules),
            "untracked": to_micro(untracked),
            "untracked_energy": to_micro(untracked_energy),
            "lost": self._lost_facts(),
        }
        before = self._taken
        self._taken = before | {name: n for name, n in counters.items() if n is not None}
        return {
            name: None if n is None else n - before.get(name, 0) for name, n in counters.items()
        }

    def _spread(
        self, outcome: str, since: int, end: int, count: int, time: int | None, energy: int | None
    ) -> Iterator[Total]:
        """Evenly over that time."""
        step, length = _MINUTE if end - since < QUARTER_HOUR else QUARTER_HOUR, max(end - since, 1)
        label = run_label(self._node.name, self._node.id, outcome)
        for start in range(since - since % step, since + length, step):
            first, last = max(start - since, 0), min(start + step - since, length)
            shares = (n and n * last // length - n * first // length for n in (time, energy))
            yield Total(label, start, start, (count, None, None, None, *shares, 0))
