"""Works out what each request lost, used and cost others, away from the requests' own path."""

import asyncio
import copy
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from inferpulse.companion.analysis.cache.caches import Caches
from inferpulse.companion.analysis.requests.costs import NO_COSTS, Costs, Delay
from inferpulse.companion.analysis.requests.record import Record
from inferpulse.companion.analysis.requests.store import RequestStore
from inferpulse.companion.analysis.steps.account import Account
from inferpulse.companion.analysis.steps.accounts import Accounts, account_of
from inferpulse.companion.analysis.steps.advice import ADVICE, cause_worth_advice
from inferpulse.companion.analysis.steps.attainment import WINDOW_S, RecentCounts
from inferpulse.companion.analysis.steps.delays import DelayInputs, LoopLag
from inferpulse.companion.analysis.steps.energy import EnergyShares
from inferpulse.companion.analysis.steps.finalizer import (
    TALLY_EVERY_S,
    DelayFinalizer,
    is_fully_logged,
)
from inferpulse.companion.analysis.steps.history import LoggedStep
from inferpulse.companion.analysis.steps.losses import MAX_LOSSES, Loss
from inferpulse.companion.analysis.steps.rank import REPORT_LAG_S, Rank
from inferpulse.companion.analysis.steps.ranks import Ranks
from inferpulse.companion.analysis.steps.split import Clocks
from inferpulse.companion.analysis.steps.totals import StepTotals
from inferpulse.companion.analysis.steps.usage import UsageTable
from inferpulse.companion.events.bus import Bus
from inferpulse.companion.restorable import Restorable
from inferpulse.schema.admission import Refused, advice_for
from inferpulse.schema.facts import LoopWasLate
from inferpulse.schema.runs import StepTotal
from inferpulse.schema.step_model import FittedModel
from inferpulse.schema.summary import REPLAYED_CAUSES
from inferpulse.schema.timeline import Timeline

T = TypeVar("T")
# GPU seconds and joules.
Used = tuple[float | None, float | None]

# After a request's end, its engine has this long to report its last step. A reader waits less.
LAST_STEP_WAIT_S = 2.0
READER_WAIT_S = 0.5
_POLL_S = 0.005
# An engine that reports a step once it is over may do so just after the request's end.
LATE_STEP_S = 0.1


class GpuState(NamedTuple):
    """What attribution needs to know of the rest of the node."""

    clocks: Clocks = "free"
    # Each card's energy counter, or `None` unless they measure this engine and nothing else.
    energy_counters: tuple[float, ...] | None = None
    watts: float | None = None
    # Another process uses one of the cards, so the counters rise for its work too.
    has_neighbour: bool = False


class Attribution(Restorable):
    """One thread works at a time. Its mutex is never taken under the companion's lock, and facts do
    not wait for it: they are only queued. Totals are read without it."""

    SAVED = (
        "usage",
        "_energy",
        "_accounts",
        "ranks",
        "_finalizer",
        "_advice",
        "_loops",
        "_late",
        "_ended",
        "_closing",
    )

    def __init__(
        self,
        bus: Bus,
        requests: RequestStore,
        listed_tenants: Iterable[str],
        gpu_state: Callable[[], GpuState],
    ) -> None:
        self.usage = UsageTable(listed_tenants)
        self._energy = EnergyShares()
        self._accounts = Accounts(self.usage, self._energy)
        self.ranks = Ranks(self._accounts)
        self.caches = Caches(requests.get)
        self._bus = bus
        self._requests = requests
        self._gpu_state = gpu_state
        self._finalizer = DelayFinalizer(self._accounts, self.ranks)
        self._advice = ADVICE
        # When a request last lost enough to get advice that a replay could improve on.
        self.advised_at = -math.inf
        self._loops: dict[str, LoopLag] = {}
        self._late: deque[tuple[LoopLag, Loss]] = deque(maxlen=MAX_LOSSES)
        self._ended: deque[Record] = deque()
        # Ended, and waiting for their last step. With the real time at which each was first seen.
        self._closing: dict[Record, float] = {}
        self.mutex = threading.Lock()
        self._executor = ThreadPoolExecutor(1, "inferpulse-steps")
        requests.on_ended(lambda record: self._ended.append(record))

    def set_advice(self, advice: Mapping[Any, str]) -> None:
        self._advice = {**ADVICE, **advice}

    @property
    def idle_joules(self) -> float | None:
        return self._energy.idle_joules if self.ranks.all() else None

    def note_heard(self, worker: str, at: float, late_since: float | None) -> None:
        """After that worker's facts of that time."""
        loop = self._loops.get(worker) or self._loops.setdefault(worker, LoopLag())
        loop.heard_at, loop.late_since = at, late_since

    def note_late_loop(self, worker: str, fact: LoopWasLate) -> None:
        loss = Loss(fact.since, fact.at, "server_busy", collecting=fact.collecting)
        self._late.append((self._loops.setdefault(worker, LoopLag()), loss))

    def forget_worker(self, worker: str) -> None:
        self._loops.pop(worker, None)
        self.ranks.drop(worker)

    def step_models(self, engine: str) -> list[FittedModel]:
        with self.mutex:
            return [rank.model.fitted() for rank in self.ranks.of_engine(engine)]

    def take_step_totals(self) -> list[StepTotal]:
        """Of all ranks, since the last call."""
        with self.mutex:
            totals = StepTotals()
            for rank in self.ranks.all():
                totals.merge(rank.totals.take())
            return totals.take()

    def tick(self, now: float) -> None:
        with self.mutex:
            inputs = self._update(late_step_s=LATE_STEP_S)
            if self.ranks.all():
                for record in self._requests.in_flight():
                    if record.account is None:
                        self._finalizer.open_account(record)
                self._finalizer.tally_all(inputs, now - TALLY_EVERY_S)
            self._share_energy(now)

    def report_evictions(self) -> None:
        with self.mutex:
            events = self.caches.take_evictions()
        for event in events:
            self._bus.publish(event, "engine")

    async def run(self, work: Callable[..., T], *args: Any) -> T:
        """Runs one of the blocking methods below, for a caller on an event loop."""
        return await asyncio.wrap_future(self._executor.submit(work, *args))

    def recent_attainment(self, window_s: float = WINDOW_S) -> RecentCounts:
        return self.usage.recent.counts(self._bus.clock.monotonic(), window_s)

    def catch_up(self, wait: bool = True) -> None:
        """Afterwards the totals hold every request that had ended, and every logged step."""
        if wait:
            self._wait_for_last_steps(None)
        with self.mutex, self._bus.errors.guard("attribution"):
            self._update()
            self._charge_all()

    def update_costs(self, records: Sequence[Record], wait: bool = True) -> None:
        """Brings each one's `costs` up to date. Without `wait`, a last step may be missing."""
        if wait:
            self._wait_for_last_steps(records)
        with self.mutex, self._bus.errors.guard("attribution"):
            self._update_costs(records)

    def update_costs_so_far(self, records: Sequence[Record]) -> None:
        """For routine work: unlike a reader, it ends no request's wait for its last step."""
        with self.mutex, self._bus.errors.guard("attribution"):
            self._update_costs(records, LATE_STEP_S)

    def used_so_far(self, records: Sequence[Record]) -> list[Used]:
        """Much quicker than their costs."""
        with self.mutex:
            with self._bus.errors.guard("attribution"):
                self._charge_all()
            return [self._used(record, account_of(record)) for record in records]

    def used_untracked(self) -> Used:
        """By the requests that nobody tracks."""
        if (account := self._accounts.untracked) is None:
            return None, None
        return account.gpu_seconds, account.energy_joules or None

    def timelines(
        self, records: Sequence[Record], with_events: bool, wait: bool = True
    ) -> list[Timeline]:
        """One that shows an outcome has its results too."""
        in_flight = {record for record in records if not self._requests.has_ended(record)}
        self.update_costs(records, wait)
        timelines = []
        for record in records:
            timeline = self._requests.timeline(record, with_events=with_events)
            if timeline.outcome is not None and record in in_flight:
                (timeline,) = self.timelines([record], with_events, wait)
            timelines.append(timeline)
        return timelines

    def recent_steps(self) -> list[tuple[str, int, list[LoggedStep]]]:
        """With each rank's engine and number."""
        with self.mutex, self._bus.errors.guard("attribution"):
            self._update()
        with self.mutex:
            return [
                (rank.engine, rank.number, list(rank.history.steps)) for rank in self.ranks.all()
            ]

    def _wait_for_last_steps(self, records: Sequence[Record] | None) -> None:
        """Of those that have just ended. `None` is all of them."""
        waiting: set[Record] | None = None if records is None else set(records)
        while True:
            with self.mutex, self._bus.errors.guard("attribution"):
                self._update()
            with self.mutex:
                recent = time.monotonic() - READER_WAIT_S
                closing = {record for record, seen in self._closing.items() if seen > recent}
            if not (waiting := closing if waiting is None else waiting & closing):
                return
            time.sleep(_POLL_S)

    def _update(self, late_step_s: float = 0.0) -> DelayInputs:
        """Applies the waiting reports, and closes the accounts that they complete."""
        # Before the reports, so that whatever was reported before a request's end is seen.
        ended = [self._ended.popleft() for _ in range(len(self._ended))]
        now, around = self._bus.clock.monotonic(), self._gpu_state()
        try:
            self.ranks.apply_reports(now, around.clocks, self._requests.get, self.caches)
        except Exception as error:
            self._bus.errors.note("step_log", error)
        if around.has_neighbour:
            self._energy.forget()
        else:
            self._energy.note_reading(now, around.energy_counters, around.watts)
        inputs, seen = self._gather_evidence(now, around.clocks), time.monotonic()
        for record in ended:
            if self._finalizer.open_account(record) is not None:
                self._closing[record] = seen
            else:
                self._count_delays(record, self._finalizer.delays_so_far(record, inputs))
            self.usage.count_request(record)
        for record in list(self._closing):
            account, waited = self._accounts.of_record(record), now - (record.ended_at or 0)
            if waited >= self._time_to_close(account, late_step_s):
                del self._closing[record]
                self._count_delays(record, self._finalizer.close(account, record, inputs))
        return inputs

    def _count_delays(self, record: Record, delays: tuple[Delay, ...]) -> None:
        if delays or record.cache or record.http.rule or record.costs is not NO_COSTS:
            self._set_costs(record, account_of(record), delays)
        if (cache := record.cache_counts) is not None:
            self.usage.count_cache(record, cache)
        if delays or record.miss:
            self.usage.count_delays(record, delays)

    def _time_to_close(self, account: Account, late_step_s: float) -> float:
        if not any(rank.reports_step_start for rank in self.ranks.all()):
            return late_step_s
        return 0.0 if is_fully_logged(account) else LAST_STEP_WAIT_S

    def _gather_evidence(self, now: float, clocks: Clocks) -> DelayInputs:
        # Copied before the queue is read, so that one of the two has each delay.
        loops = {worker: copy.copy(loop) for worker, loop in self._loops.copy().items()}
        for _ in range(len(self._late)):
            loop, loss = self._late.popleft()
            loop.log.add(loss)
        unfinished = {}
        for rank in self.ranks.all():
            # Reports pass a loop. While that is late, and just after, silence means nothing.
            source = loops.get(self.ranks.source_of(rank) or "")
            if source is not None and now - source.log.last_end >= REPORT_LAG_S / 2:
                heard_until = source.heard_at if source.late_since is None else source.late_since
                if (losses := rank.losses_so_far(heard_until, clocks)) is not None:
                    unfinished[rank] = losses
        return DelayInputs(now, loops, unfinished)

    def _update_costs(self, records: Sequence[Record], late_step_s: float = 0.0) -> None:
        in_flight = {record for record in records if not self._requests.has_ended(record)}
        inputs, finalizer = self._update(late_step_s), self._finalizer
        accounts = (account for record in records if (account := account_of(record)))
        blamed_until = max((account.blamed_until for account in accounts), default=-math.inf)
        if blamed_until > -math.inf:
            finalizer.tally_all(inputs, blamed_until)
        for record in records:
            account = finalizer.open_account(record) if record in in_flight else account_of(record)
            if account is not None and account.final_delays is not None:
                self._set_costs(record, account, account.final_delays)
            elif account is not None or (record in in_flight and record.ended_at is None):
                delays = finalizer.delays_so_far(record, inputs)
                self._set_costs(record, account, delays)

    def _set_costs(
        self, record: Record, account: Account | None, delays: tuple[Delay, ...]
    ) -> None:
        costs = Costs(delays)
        if account is not None and not _was_missed(record, account):
            for sequence in account.sequences:
                self._accounts.charge(sequence)
            others_s = account.delayed_others_s or (None if account.misses_steps else 0.0)
            costs = Costs(delays, None, others_s, *self._used(record, account))
        cause = cause_worth_advice(record, costs, self._bus.clock.monotonic())
        if cause in REPLAYED_CAUSES:
            self.advised_at = record.ended_at or self.advised_at
        advice, rule = self._advice.get(cause or ""), record.http.rule
        if rule is not None and (cause == "admission" or isinstance(rule, Refused)):
            advice = advice_for(rule)
        record.set_costs(replace(costs, advice=advice) if advice else costs)

    def _used(self, record: Record, account: Account | None) -> Used:
        if account is None or _was_missed(record, account) or account.misses_steps:
            return None, None
        return account.gpu_seconds, self._energy.energy_of(account, len(self.ranks.all()))

    def _charge_all(self) -> None:
        for sequence in self.ranks.sequences():
            self._accounts.charge(sequence)

    def _share_energy(self, now: float) -> None:
        ranks = self.ranks.all()
        until = min((_reported_until(rank, now) for rank in ranks), default=now)
        if self._energy.is_due(until):
            self._charge_all()
        self._energy.share_out(until, len(ranks) or 1)


def _was_missed(record: Record, account: Account) -> bool:
    """By the step log."""
    return not account.is_logged and record.ttft_s is not None


def _reported_until(rank: Rank, now: float) -> float:
    return rank.logged_until if rank.is_busy else now - REPORT_LAG_S
