"""A worker's open requests, from receipt to outcome, and its exact totals."""

import asyncio
import itertools
import secrets
from collections.abc import Callable
from threading import RLock
from typing import Any

from inferpulse.common.clock import Clock
from inferpulse.common.internal_errors import InternalErrors
from inferpulse.schema import facts
from inferpulse.schema.codes import FailReason, Operation, Outcome
from inferpulse.schema.engine import EngineInfo
from inferpulse.schema.intervals import SLOW_SEND_S
from inferpulse.schema.status import RequestTotals
from inferpulse.schema.telemetry import SpanId
from inferpulse.server.link.link import Link
from inferpulse.server.requests import lifetime
from inferpulse.server.requests.reports import Reports
from inferpulse.server.requests.state import RequestState, Verdict
from inferpulse.server.wire.parsed import ParsedResponse


class OpenRequests:
    """Its methods are safe from any thread. The callbacks in its lists run under the node's lock,
    and must not block."""

    def __init__(
        self, link: Link, clock: Clock, errors: InternalErrors, engine: EngineInfo, lock: RLock
    ) -> None:
        # Oldest first.
        self.by_id: dict[str, RequestState] = {}
        self.reports = Reports(link, clock, errors, self.end_if_over)
        self.on_received: list[Callable[[], None]] = []
        # Nobody waits for a request's output. That can be before its outcome.
        self.on_abandoned: list[Callable[[RequestState], None]] = []
        self.on_ended: list[Callable[[RequestState, Verdict], object]] = []
        self._link = link
        self._now = clock.monotonic
        self._errors = errors
        self._engine = engine
        self._lock = lock
        self._numbers = itertools.count(secrets.randbits(32))
        self._received = 0
        self._ended: dict[tuple[Outcome, str], int] = {}

    def open(
        self,
        path: str | None,
        operation: Operation,
        client_id: str | None,
        trace_parent: SpanId | None = None,
        tenant: str | None = None,
        session: str | None = None,
        at: float | None = None,
    ) -> RequestState:
        link, now = self._link, at or self._now()
        # An odd multiplier scatters the counter without repeats, so ids differ at a glance.
        name = f"{next(self._numbers) * 0x9E3779B97F4B & 0xFFFFFFFFFFFF:012x}{link.instance}"
        state = RequestState(name, operation, now, tenant, self._engine, ParsedResponse())
        with self._lock:
            self.by_id[name] = state
            self._received += 1
            for notify in self.on_received:
                notify()
            about = path, operation, client_id, tenant, trace_parent, session
            link.record(facts.Received(now, name, *about))
        if link.is_asleep:
            link.wake()
        return state

    def tell_response(self, state: RequestState) -> None:
        """Brings the companion's copy of the response up to date."""
        response = state.response
        state.chunks_told, is_wire = response.chunks, state.reporter == "wire"
        now, seen = self._now(), response.seen()
        if seen.sending_since is not None and now - seen.sending_since <= SLOW_SEND_S:
            seen.sending_since = None  # the companion is told only of the end of a slow one
        self._link.record(facts.ResponseAdvanced(now, state.id, seen, is_wire))

    def tell_responses(self) -> None:
        for state in self.in_flight():
            if state.status_code is not None and state.answered_at is None:
                self.tell_response(state)

    def close_exchange(self, state: RequestState, verdict: Verdict | None = None) -> None:
        """The HTTP exchange is over, and so is the request unless its work goes on. With no
        verdict, the response has ended and is judged by what it held."""
        try:
            with self._lock:
                if state.outcome is None:
                    lifetime.close_exchange(state, now := self._now(), verdict)
                    for notify in self.on_abandoned if state.abandoned else ():
                        notify(state)
                    if now - state.heard_at >= lifetime.allowed_silence_s(state):
                        self._end(state)
                    else:
                        self.tell_response(state)
        except Exception as error:
            self._errors.record("tracker", error)

    def app_returned(self, state: RequestState, on_end: Callable[[], None]) -> bool:
        """Returns whether the request has ended. If not, `on_end` is called when it does, under
        the lock and on any thread."""
        with self._lock:
            state.app_returned = True
            if state.outcome is None:
                self.end_if_over(state)
                state.on_end = None if state.outcome else on_end
            return state.outcome is not None

    def task_ended(self, state: RequestState, task: asyncio.Future[Any]) -> None:
        with self._lock:
            state.tasks = tuple(other for other in state.tasks if other is not task)
            state.task_cancelled |= task.cancelled()
            state.task_ended, state.heard_at = True, self._now()
            self.end_if_over(state)

    def end_if_over(self, state: RequestState) -> None:
        """Call it after a change to the state of a request's work."""
        with self._lock:
            is_answered = state.answered_at is not None and state.outcome is None
            if is_answered and self._now() - state.heard_at >= lifetime.allowed_silence_s(state):
                self._end(state)

    def end_now(self, state: RequestState) -> None:
        """For a request whose exchange is closed, on a node that cannot wait for its work."""
        with self._lock, self._errors.guard("tracker"):
            if state.outcome is None and state.answered_at is not None:
                self._end(state)

    def end_in_engine(self, state: RequestState, verdict: Verdict, at: float) -> None:
        """For a request that has no HTTP exchange here."""
        with self._lock, self._errors.guard("tracker"):
            if state.outcome is None:
                state.answered_at = state.heard_at = max(at, state.received_at)
                self._end(state, verdict)

    def note_reports_lost(self) -> None:
        for state in self.in_flight():
            self.reports.apply(state, "reports_lost", ())

    def note_engine_death(self, reason: FailReason, error_type: str | None) -> None:
        """That fails each request whose sequences had not all ended."""
        with self._lock:
            for state in self.in_flight():
                if state.admitted_at is not None and (state.open_sequences or not state.sequences):
                    state.failure, state.error_type = reason, error_type
                    self.end_if_over(state)

    def tick(self, now: float) -> None:
        for state in self.in_flight():
            response = state.response
            if state.answered_at is not None:
                self.end_if_over(state)
            elif response.sending_since is not None or (
                state.reporter == "wire" and response.chunks != state.chunks_told
            ):
                self.tell_response(state)

    def engine_has_work(self) -> bool:
        """An engine that is driven by its stream pauses while the client is not reading."""
        states = (state for state in self.in_flight() if not state.client_blocked)
        if not self._engine.reports_requests:
            return any(state.admitted_at is not None for state in states)
        return any(state.open_sequences for state in states)

    def in_flight(self) -> list[RequestState]:
        return list(self.by_id.values())

    def totals(self) -> RequestTotals:
        with self._lock:
            return RequestTotals(self._received, self._ended.copy())

    def _end(self, state: RequestState, given: Verdict | None = None) -> None:
        verdict = outcome, reason, source, own_status = given or lifetime.final_verdict(state)
        del self.by_id[state.id]
        response, at = state.response, state.heard_at
        if response.sending_since is not None:
            response.note_send(response.sending_since, at)
        state.outcome, state.abandoned = outcome, outcome != "completed"
        state.status_code = state.status_code or own_status
        on_end, state.on_end, state.catch_up, state.tasks = state.on_end, None, None, ()
        state.on_answer = None
        ending = outcome, reason or "none"
        self._ended[ending] = self._ended.get(ending, 0) + 1
        try:
            if state.awaits_reports:
                self._link.record(facts.Reported(at, state.id, "reports_lost", ()))
            how = outcome, reason, source, state.status_code, state.error_type
            seen = response.seen()
            self._link.record(facts.Ended(at, state.id, state.answered_at or at, *how, seen))
        finally:
            if on_end is not None:
                on_end()
        for tell in self.on_ended:
            tell(state, verdict)
