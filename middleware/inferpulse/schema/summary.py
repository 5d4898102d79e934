"""What some requests add up to. Summaries of any requests, from anywhere, merge into one."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, Generic, Self, TypeVar

from msgspec import UNSET, Struct, UnsetType

from inferpulse.schema.cache_summary import CacheSummary, describe_cache, merge_caches
from inferpulse.schema.timeline import Count, Number, SavedEvent, UnixTime

K = TypeVar("K")

PERCENTILES = (50, 90, 99)
MEASURES = ("duration_s", "ttft_s", "time_per_output_token_s", "input_tokens", "output_tokens")
MAX_CULPRITS = 100
MAX_EVENTS = 100
MAX_TENANTS = 10_000
# With no targets, a loss deserves advice from this share of the requests' time.
NOTABLE_SHARE = 0.05
# With them, from this share of misses.
_NOTABLE_MISSES = 0.01
# The causes of a miss or a loss that a replay models.
REPLAYED_CAUSES = (
    *("other_prefill", "batch_full", "kv_full", "preempted", "cache_evicted"),
    *("admission", "refused", "own_work"),
)
PROMPT_ADVICE = (
    "Keep the start of a conversation's prompt the same, and put what changes, such as the time, "
    "at its end."
)
# Each worker of an earlier release published the node's events.
_SAME_EVENT_S = 2.0


class Distribution(Struct):
    """Of completed requests. A value is rounded by at most 0.5%."""

    count: Count = 0
    max: Number | None = None
    # Each value, with the number of requests that had it.
    values: list[tuple[float, int]] = []
    p50: Number | None = None
    p90: Number | None = None
    p99: Number | None = None


class Loss(Struct, kw_only=True, gc=False):
    seconds: Number
    # Those that lost it.
    requests: Count


class CauseLoss(Loss):
    cause: str
    advice: str | None


class TenantLoss(Loss):
    tenant: str | None


class Culprit(TenantLoss):
    request_id: str
    input_tokens: Count | None = None


class Targets(Struct, gc=False):
    tenant: str | None
    met: Count
    missed: Count
    # By cause, the commonest first.
    misses: dict[str, Count]


class Summary(Struct, kw_only=True):
    """Each list has its largest first, and `events` its oldest."""

    # Of one run, and `None` for several.
    node: str | None = None
    node_id: str | None = None
    requests: Count
    unsuccessful: Count = 0
    # Of those that had targets.
    met: Count = 0
    missed: Count = 0
    # Of `requests`, those of which it is known what they lost, and the time that they took.
    explained: Count = 0
    duration_s: Number
    first_at: UnixTime | None
    last_at: UnixTime | None
    # By outcome, and then by reason.
    outcomes: dict[str, dict[str, Count]]
    distributions: dict[str, Distribution]
    causes: list[CauseLoss]
    # What each tenant cost requests of other tenants, and what its own lost to other tenants.
    tenants: list[TenantLoss]
    victims: list[TenantLoss] = []
    # In a summary of one tenant: what that tenant cost all the others.
    cost_others: Loss | UnsetType = UNSET
    culprits: list[Culprit]
    targets: list[Targets]
    events: list[SavedEvent]
    cache: CacheSummary | None = None
    # For what mattered most, if anything did.
    advice: str | None = None
    # The last advice that a replay gave in the range, after its time.
    replayed: tuple[UnixTime, str] | UnsetType = UNSET
    # Every request is counted, however many there are.
    sampled: bool = False

    def describe_cache(self) -> dict[str, Any]:
        rejected = sum(self.outcomes.get("rejected", {}).values())
        return describe_cache(self.cache, self.requests - rejected)


class Losses(Generic[K]):
    def __init__(self) -> None:
        self.by_key: dict[K, tuple[float, int]] = {}

    def add(self, key: K, seconds: float, requests: int) -> None:
        before = self.by_key.get(key, (0.0, 0))
        self.by_key[key] = before[0] + seconds, before[1] + requests

    def largest(self, count: int) -> list[tuple[K, dict[str, Any]]]:
        ranked = sorted(self.by_key.items(), key=lambda item: (-round(item[1][0], 6), str(item[0])))
        return [(key, {"seconds": round(s, 6), "requests": n}) for key, (s, n) in ranked[:count]]


class SummaryBuilder:
    """Queries add to its fields, and `add` takes a finished summary."""

    def __init__(self) -> None:
        self.explained = 0
        self.duration_s = 0.0
        self.times: list[float] = []
        self.outcomes: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.values: dict[str, defaultdict[float, int]] = {m: defaultdict(int) for m in MEASURES}
        self.largest: dict[str, float] = {}
        self.causes: Losses[str] = Losses()
        self.advice: dict[str, str] = {}
        self.replayed: list[tuple[float, str]] = []
        self.tenants: Losses[str | None] = Losses()
        self.victims: Losses[str | None] = Losses()
        self.cost_others: Losses[None] = Losses()
        self.culprits: Losses[tuple[str, str | None]] = Losses()
        self.prompts: dict[str, int | None] = {}
        # By tenant: those that met their targets under `None`, and the others by cause.
        self.targets: defaultdict[str | None, Counter[str | None]] = defaultdict(Counter)
        self.events: list[SavedEvent] = []
        self.caches: list[CacheSummary] = []

    def note_largest(self, measure: str, value: float) -> None:
        self.largest[measure] = max(self.largest.get(measure, value), value)

    def add(self, part: Summary) -> Self:
        self.explained += part.explained
        self.duration_s += part.duration_s
        self.times += (time for time in (part.first_at, part.last_at) if time is not None)
        for outcome, reasons in part.outcomes.items():
            self.outcomes[outcome].update(reasons)
        for name in self.values.keys() & part.distributions.keys():
            counts, distribution = self.values[name], part.distributions[name]
            for value, count in distribution.values:
                counts[value] += count
            if distribution.max is not None:
                self.note_largest(name, distribution.max)
        for row in part.targets:
            by_cause = self.targets[row.tenant]
            by_cause[None] += row.met
            for cause, count in row.misses.items():
                by_cause[cause] += count
        self.events += part.events
        self.replayed += [part.replayed] if part.replayed else []
        self.caches += filter(None, [part.cache])
        self._add_losses(part)
        return self

    def build(self, node: str | None = None, node_id: str | None = None) -> Summary:
        cost_others = [Loss(**lost) for _, lost in self.cost_others.largest(1)]
        requests = sum(reasons.total() for reasons in self.outcomes.values())
        targets = self._targets()
        return Summary(
            node=node,
            node_id=node_id,
            requests=requests,
            unsuccessful=requests - self.outcomes.get("completed", Counter()).total(),
            met=sum(row.met for row in targets),
            missed=sum(row.missed for row in targets),
            explained=self.explained,
            duration_s=round(self.duration_s, 6),
            first_at=min(self.times, default=None),
            last_at=max(self.times, default=None),
            outcomes={name: _commonest_first(of_it) for name, of_it in self.outcomes.items()},
            distributions={name: self._distribution(name) for name in MEASURES},
            causes=[
                CauseLoss(cause=cause, advice=self.advice.get(cause), **lost)
                for cause, lost in self.causes.largest(MAX_TENANTS)
            ],
            tenants=[TenantLoss(tenant=t, **lost) for t, lost in self.tenants.largest(MAX_TENANTS)],
            victims=[TenantLoss(tenant=t, **lost) for t, lost in self.victims.largest(MAX_TENANTS)],
            cost_others=cost_others[0] if cost_others else UNSET,
            culprits=[
                Culprit(request_id=one, tenant=tenant, input_tokens=self.prompts.get(one), **lost)
                for (one, tenant), lost in self.culprits.largest(MAX_CULPRITS)
            ],
            targets=targets,
            events=without_repeats(self.events)[-MAX_EVENTS:],
            cache=merge_caches(self.caches),
            advice=self._advice(),
            replayed=max(self.replayed, default=UNSET),
        )

    def _advice(self) -> str | None:
        cause = self._cause_that_mattered() or ""
        if self.replayed and cause in REPLAYED_CAUSES:
            return max(self.replayed)[1]
        return PROMPT_ADVICE if cause == "prompt_changed" else self.advice.get(cause)

    def _cause_that_mattered(self) -> str | None:
        """The commonest cause of a miss, or with no targets, that of the largest loss."""
        judged = sum(self.targets.values(), Counter[str | None]())
        if total := judged.total():
            is_notable = total - judged[None] >= _NOTABLE_MISSES * total
            return next(iter(_commonest_first(judged)), None) if is_notable else None
        for cause, lost in self.causes.largest(1):
            if lost["seconds"] >= NOTABLE_SHARE * self.duration_s:
                return cause
        return None

    def _add_losses(self, part: Summary) -> None:
        for cause in part.causes:
            self.causes.add(cause.cause, cause.seconds, cause.requests)
            if cause.advice is not None:
                self.advice[cause.cause] = cause.advice
        for losses, listed in ((self.tenants, part.tenants), (self.victims, part.victims)):
            for loss in listed:
                losses.add(loss.tenant, loss.seconds, loss.requests)
        if part.cost_others is not UNSET:
            self.cost_others.add(None, part.cost_others.seconds, part.cost_others.requests)
        for one in part.culprits:
            self.culprits.add((one.request_id, one.tenant), one.seconds, one.requests)
            if one.input_tokens is not None:
                self.prompts[one.request_id] = one.input_tokens

    def _distribution(self, name: str) -> Distribution:
        if not (values := sorted(self.values[name].items())):
            return Distribution()
        below = list(itertools.accumulate(count for _, count in values))
        largest = self.largest.get(name, values[-1][0])
        ranks = (math.ceil(below[-1] * percent / 100) for percent in PERCENTILES)
        places = (next(n for n, count in enumerate(below) if count >= rank) for rank in ranks)
        return Distribution(
            below[-1], largest, values, *(min(values[n][0], largest) for n in places)
        )

    def _targets(self) -> list[Targets]:
        """The tenant with the most misses first. The last stands for those that have no room."""
        ranked = sorted(
            self.targets.items(), key=lambda item: (item[1][None] - item[1].total(), item[0] or "")
        )
        if len(ranked) > MAX_TENANTS:
            rest = Counter[str | None]()
            for _, counts in ranked[MAX_TENANTS - 1 :]:
                rest.update(counts)
            ranked[MAX_TENANTS - 1 :] = [("other", rest)]
        return [
            Targets(tenant, counts[None], counts.total() - counts[None], _commonest_first(counts))
            for tenant, counts in ranked
        ]


def merge(parts: Iterable[Summary]) -> Summary:
    builder = SummaryBuilder()
    for part in parts:
        builder.add(part)
    return builder.build()


def without_repeats(events: Iterable[SavedEvent]) -> list[SavedEvent]:
    """Oldest first."""
    kept, latest = [], dict[str, SavedEvent]()
    for event in sorted(events, key=lambda event: (event.time, event.seq)):
        before = latest.get(key := repr((event.kind, event.data)), event)
        if before.instance == event.instance or event.time - before.time > _SAME_EVENT_S:
            kept.append(event)
            latest[key] = event
    return kept


def _commonest_first(counts: Counter[Any]) -> dict[str, int]:
    named = ((name, count) for name, count in counts.items() if name is not None)
    return dict(sorted(named, key=lambda item: (-item[1], item[0])))
