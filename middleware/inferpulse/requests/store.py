"""The requests in flight and the recent ones, and the locked way to change them."""

import itertools
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVarTuple

from inferpulse.events.bus import Bus
from inferpulse.events.codes import OUTCOMES, Operation, Outcome
from inferpulse.requests import outcome, wire_reports
from inferpulse.requests.parsed_response import ParsedResponse
from inferpulse.requests.record import Context, Record

# Each outcome has its own history, so a flood of refusals cannot push out the failures.
HISTORY: dict[Outcome, int] = {**dict.fromkeys(OUTCOMES, 250), "completed": 1000}

# A batch of hundreds of prompts is a large record, so fewer of those are kept.
MEAN_WEIGHT = 64

Args = TypeVarTuple("Args")


class _History(deque[Record]):
    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size
        self._weight = 0

    def keep(self, record: Record) -> None:
        self.append(record)
        self._weight += _weight(record)
        while len(self) > self._size or (self._weight > self._size * MEAN_WEIGHT and len(self) > 1):
            self._weight -= _weight(self.popleft())


def _weight(record: Record) -> int:
    return len(record.events) + len(record.sequences)


class RequestStore:
    def __init__(self, bus: Bus, context: Context) -> None:
        self.bus = bus
        self.context = context
        self.in_flight: dict[str, Record] = {}
        self.on_settled: list[Callable[[Record], None]] = []
        # Set while requests are traced. It takes the request's headers.
        self.find_trace_parent: Callable[[Iterable[tuple[bytes, bytes]]], object] | None = None
        self._history = {name: _History(size) for name, size in HISTORY.items()}
        self._numbers = itertools.count(secrets.randbits(32))

    def open(self, path: str, operation: Operation, client_id: str | None) -> Record:
        bus = self.bus
        # An odd multiplier scatters the counter without repeats, so ids differ at a glance.
        request_id = f"{next(self._numbers) * 0x9E3779B97F4B & 0xFFFFFFFFFFFF:012x}{bus.instance}"
        now = bus.clock.monotonic()
        record = Record(
            self.context, request_id, path, operation, now, ParsedResponse(), [], [], {}, client_id
        )
        with bus.lock:
            self.in_flight[request_id] = record
            wire_reports.received(record)
        return record

    def apply(
        self,
        record: Record,
        transition: Callable[[Record, float, *Args], object],
        *args: *Args,
        at: float | None = None,
    ) -> None:
        """Run a transition, from any thread. After the outcome nothing changes a record."""
        bus = self.bus
        try:
            with bus.lock:
                if record.outcome is None:
                    now = bus.clock.monotonic()
                    stamp = now if at is None else min(now, max(at, record.received_at))
                    transition(record, stamp, *args)
        except Exception as error:
            bus.errors.record("tracker", error)

    def settle(self, record: Record, verdict: outcome.Verdict | None = None) -> None:
        """With no verdict, the answer has ended and is judged by what it held."""
        if record.outcome is None:
            self.apply(record, self._settle, verdict)

    def tick(self, now: float) -> None:
        for record in list(self.in_flight.values()):
            if now >= record.progress_due:
                self.apply(record, wire_reports.time_passed)

    def engine_has_work(self) -> bool:
        """An engine that is driven by its stream rests while the client is not reading."""
        with self.bus.lock:
            records = (record for record in self.in_flight.values() if not record.client_blocked)
            if not self.context.engine_seen:
                return any(record.handed_at is not None for record in records)
            return any(s.active for record in records for s in record.sequences.values())

    def find(self, any_id: str) -> Record | None:
        """By our id, else the newest request with that client id or response id."""
        records = list(self.all())
        ours = next((record for record in records if record.id == any_id), None)
        theirs = (r for r in records if any_id in (r.client_id, r.answer.response_id))
        return ours or max(theirs, key=lambda record: record.received_at, default=None)

    def all(self) -> Iterator[Record]:
        with self.bus.lock:
            groups = [list(group) for group in (self.in_flight.values(), *self._history.values())]
        return itertools.chain(*groups)

    def _settle(self, record: Record, at: float, verdict: outcome.Verdict | None) -> None:
        verdict = verdict or outcome.judge_answer(record)
        del self.in_flight[record.id]
        try:
            outcome.settle(record, at, verdict)
        finally:
            self._history[verdict.outcome].keep(record)
        for notify in self.on_settled:
            notify(record)
