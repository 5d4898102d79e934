"""Works out what each request lost, used and cost others, away from the requests' own path."""

import asyncio
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from inferpulse.events.bus import Bus
from inferpulse.requests.costs import NO_COSTS, NOTABLE_DELAY_S, Cause, Costs, Delay
from inferpulse.requests.record import Record
from inferpulse.requests.store import RequestStore
from inferpulse.steps.account import Account
from inferpulse.steps.accounts import Accounts, account_of
from inferpulse.steps.advice import ADVICE, FOR_GARBAGE_COLLECTION
from inferpulse.steps.attainment import RecentCounts
from inferpulse.steps.delays import DelayInputs
from inferpulse.steps.energy import EnergyShares
from inferpulse.steps.finalizer import TALLY_EVERY_S, DelayFinalizer, is_fully_logged
from inferpulse.steps.history import LoggedStep
from inferpulse.steps.loop_lag import LoopWatch
from inferpulse.steps.losses import LossLog
from inferpulse.steps.rank import REPORT_LAG_S, Rank
from inferpulse.steps.ranks import Ranks
from inferpulse.steps.split import Clocks
from inferpulse.steps.usage import UsageTable

T = TypeVar("T")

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
    # Other workers log the same engines, and one of them counts their totals for the node.
    counted_by_peer: bool = False
    # Another process uses one of the cards, so the counters rise for its work too.
    has_neighbour: bool = False


class Attribution:
    """One thread works at a time. Its mutex is never taken under the shared lock, and nothing on a
    request's path waits for it: `ranks` only queues reports, and totals are read without it."""

    def __init__(
        self,
        bus: Bus,
        requests: RequestStore,
        loop_watch: LoopWatch,
        listed_tenants: Iterable[str],
        gpu_state: Callable[[], GpuState],
    ) -> None:
        self.usage = UsageTable(listed_tenants)
        self._energy = EnergyShares()
        self._accounts = Accounts(self.usage, self._energy)
        self.ranks = Ranks(self._accounts)
        # This worker's part of the node's totals.
        self.busy_s: float | None = None
        self.idle_joules: float | None = None
        self._bus = bus
        self._requests = requests
        self._loop_watch = loop_watch
        self._gpu_state = gpu_state
        self._finalizer = DelayFinalizer(self._accounts, self.ranks)
        self._advice = ADVICE
        self._loop_lag = LossLog()
        self._ended: deque[Record] = deque()
        # Ended, and waiting for their last step. With the real time at which each was first seen.
        self._closing: dict[Record, float] = {}
        self._totals_seen = (0.0, 0.0)
        self._mutex = threading.Lock()
        # Not the loop's default executor, which the app may have filled.
        self._executor = ThreadPoolExecutor(1, "inferpulse-steps")
        requests.on_ended(self._ended.append)

    def set_advice(self, advice: Mapping[Cause, str]) -> None:
        self._advice = {**ADVICE, **advice}

    def inherit_tenants(self, tenants: Iterable[str], labels: Iterable[str]) -> None:
        with self._mutex:
            self.usage.inherit(tenants, labels)

    def tick(self, now: float) -> None:
        with self._mutex:
            inputs = self._update(late_step_s=LATE_STEP_S)
            if self.ranks.all():
                for record in self._requests.in_flight():
                    if record.account is None:
                        self._finalizer.open_account(record)
                self._finalizer.tally_all(inputs, now - TALLY_EVERY_S)
            self._share_energy(now)

    async def run(self, work: Callable[..., T], *args: Any) -> T:
        """Runs one of the blocking methods below, for a caller on an event loop."""
        return await asyncio.wrap_future(self._executor.submit(work, *args))

    def recent_attainment(self) -> RecentCounts:
        return self.usage.recent.counts(self._bus.clock.monotonic())

    def catch_up(self, wait: bool = True) -> None:
        """Afterwards the totals hold every request that had ended, and every logged step."""
        if wait:
            self._wait_for_last_steps(None)
        with self._mutex, self._bus.errors.guard("attribution"):
            self._update()
            self._charge_all()

    def update_costs(self, records: Sequence[Record], wait: bool = True) -> None:
        """Brings each one's `costs` up to date. Without `wait`, a last step may be missing."""
        if wait:
            self._wait_for_last_steps(records)
        with self._mutex, self._bus.errors.guard("attribution"):
            self._update_costs(records)

    def update_costs_so_far(self, records: Sequence[Record]) -> None:
        """For routine work: unlike a reader, it ends no request's wait for its last step."""
        with self._mutex, self._bus.errors.guard("attribution"):
            self._update_costs(records, LATE_STEP_S)

    def timelines(
        self, records: Sequence[Record], with_events: bool, wait: bool = True
    ) -> list[dict[str, Any]]:
        """One that shows an outcome has its results too."""
        in_flight = {record for record in records if not self._requests.has_ended(record)}
        self.update_costs(records, wait)
        timelines = []
        for record in records:
            timeline = self._requests.timeline(record, with_events=with_events)
            if timeline["outcome"] is not None and record in in_flight:
                (timeline,) = self.timelines([record], with_events, wait)
            timelines.append(timeline)
        return timelines

    def recent_steps(self) -> dict[int, list[LoggedStep]]:
        """By rank."""
        with self._mutex, self._bus.errors.guard("attribution"):
            self._update()
        with self._mutex:
            return {rank.number: list(rank.history.steps) for rank in self.ranks.all()}

    def _wait_for_last_steps(self, records: Sequence[Record] | None) -> None:
        """Of those that have just ended. `None` is all of them."""
        waiting: set[Record] | None = None if records is None else set(records)
        while True:
            with self._mutex, self._bus.errors.guard("attribution"):
                self._update()
            with self._mutex:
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
            self.ranks.apply_reports(now, around.clocks)
        except Exception as error:
            self._bus.errors.note("step_log", error)
        if around.has_neighbour:
            self._energy.forget()
        else:
            self._energy.note_reading(now, around.energy_counters, around.watts)
        self._count_totals(around)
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
                self._count_delays(record, self._finalizer.close(account, inputs))
        return inputs

    def _count_delays(self, record: Record, delays: tuple[Delay, ...]) -> None:
        if delays or record.costs is not NO_COSTS:
            record.set_costs(self._costs(record, account_of(record), delays))
        if delays or record.miss:
            self.usage.count_delays(record, delays)

    def _time_to_close(self, account: Account, late_step_s: float) -> float:
        if not any(rank.reports_step_start for rank in self.ranks.all()):
            return late_step_s
        return 0.0 if is_fully_logged(account) else LAST_STEP_WAIT_S

    def _gather_evidence(self, now: float, clocks: Clocks) -> DelayInputs:
        late_since = self._loop_watch.late_since()
        for loss in self._loop_watch.take_late():
            self._loop_lag.add(loss)
        # Reports arrive through the loop. While it is late, and just after, silence means nothing.
        heard_until = now if late_since is None else late_since
        is_catching_up = now - self._loop_lag.last_end < REPORT_LAG_S / 2
        unfinished = {
            rank: losses
            for rank in (() if is_catching_up else self.ranks.all())
            if (losses := rank.losses_so_far(heard_until, clocks)) is not None
        }
        return DelayInputs(now, self._loop_lag, late_since, unfinished)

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
                record.set_costs(self._costs(record, account, account.final_delays))
            elif account is not None or (record in in_flight and record.outcome is None):
                delays = finalizer.delays_so_far(record, inputs)
                record.set_costs(self._costs(record, account, delays))

    def _costs(self, record: Record, account: Account | None, delays: tuple[Delay, ...]) -> Costs:
        advice = self._advice_for(delays)
        if account is None or (not account.is_logged and record.ttft_s is not None):
            return Costs(delays, advice)
        for sequence in account.sequences:
            self._accounts.charge(sequence)
        if account.misses_steps:
            return Costs(delays, advice, account.delayed_others_s or None)
        joules = self._energy.energy_of(account, len(self.ranks.all()))
        return Costs(delays, advice, account.delayed_others_s, account.gpu_seconds, joules)

    def _advice_for(self, delays: tuple[Delay, ...]) -> str | None:
        if not delays or (largest := delays[0]).seconds < NOTABLE_DELAY_S:
            return None
        if largest.is_garbage_collection:
            return FOR_GARBAGE_COLLECTION
        return self._advice.get(largest.cause)

    def _charge_all(self) -> None:
        for sequence in self.ranks.sequences():
            self._accounts.charge(sequence)

    def _share_energy(self, now: float) -> None:
        ranks = self.ranks.all()
        until = min((_reported_until(rank, now) for rank in ranks), default=now)
        if self._energy.is_due(until):
            self._charge_all()
        self._energy.share_out(until, len(ranks) or 1)

    def _count_totals(self, around: GpuState) -> None:
        if not (ranks := self.ranks.all()):
            return
        busy_s, idle_joules = sum(rank.busy_s for rank in ranks), self._energy.idle_joules
        (busy_before, idle_before), self._totals_seen = (
            self._totals_seen,
            (busy_s, idle_joules or 0),
        )
        if not around.counted_by_peer:
            self.busy_s = (self.busy_s or 0) + busy_s - busy_before
            if idle_joules is not None:
                self.idle_joules = (self.idle_joules or 0) + idle_joules - idle_before


def _reported_until(rank: Rank, now: float) -> float:
    return rank.logged_until if rank.is_busy else now - REPORT_LAG_S
