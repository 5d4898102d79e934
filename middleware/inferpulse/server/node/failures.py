"""Turns an error into facts and conditions, and marks the requests that it failed."""

import time
from threading import RLock

import msgspec

from inferpulse.common.clock import Clock
from inferpulse.common.diagnosis import diagnose, diagnose_request_error
from inferpulse.common.host_memory import KILLED, HostMemory
from inferpulse.common.internal_errors import InternalErrors
from inferpulse.schema.codes import Source
from inferpulse.schema.devices import Diagnosis
from inferpulse.schema.facts import EngineDied, RanOutOfMemory
from inferpulse.schema.fault import classify_exception
from inferpulse.schema.kinds.request import Fault
from inferpulse.schema.kinds.resource import BackendInitializationFailed
from inferpulse.schema.messages import DeviceChanged, HostOutOfMemory
from inferpulse.server.link.events import Events
from inferpulse.server.link.link import Link
from inferpulse.server.node.availability import Availability
from inferpulse.server.node.context_watch import ContextWatch
from inferpulse.server.node.fault_conditions import FaultConditions
from inferpulse.server.requests.open_requests import OpenRequests
from inferpulse.server.requests.state import RequestState

_FIRST_SEEN = "_inferpulse_first_seen"


class Failure(msgspec.Struct):
    """What is kept of an exception. Unlike that, it can be sent from another process."""

    diagnosis: Diagnosis
    fault: Fault | None
    # An HTTPException is how an app answers.
    is_answer: bool
    # When the same exception was first reported, unless this is the first time. A batching engine
    # hands one to many requests, and it may pass us twice.
    seen_at: float | None


def describe_failure(error: BaseException, now: float | None = None) -> Failure:
    if not isinstance(error, BaseException):  # a report does not raise
        return Failure(Diagnosis(), None, False, None)
    seen_at = vars(error).get(_FIRST_SEEN)
    vars(error).setdefault(_FIRST_SEEN, time.monotonic() if now is None else now)
    diagnosis = diagnose_request_error(error)
    return Failure(diagnosis, classify_exception(error), hasattr(error, "status_code"), seen_at)


class FailureReporter:
    def __init__(
        self,
        link: Link,
        events: Events,
        clock: Clock,
        errors: InternalErrors,
        lock: RLock,
        requests: OpenRequests,
        availability: Availability,
    ) -> None:
        self.conditions = conditions = FaultConditions(events, clock, lock, availability)
        # Whether the kernel has killed the engine decides its requests' reason, which cannot wait.
        self.host = HostMemory()
        self._link = link
        self._events = events
        self._now = clock.monotonic
        self._errors = errors
        self._lock = lock
        self._requests = requests
        self._availability = availability
        self._context = ContextWatch(events, errors, lock, availability)
        self._engine_dead = False
        requests.on_ended += conditions.request_ended, self._context.request_ended
        link.handle(HostOutOfMemory, lambda _: conditions.ran_out_of_memory())
        link.handle(DeviceChanged, lambda one: conditions.set_device(one.device, one.condition))

    def app_raised(self, state: RequestState, error: BaseException) -> None:
        """Also for an error that the app turned into a 5xx, or that comes after the outcome."""
        self._report(state, describe_failure(error, self._now()), "wire")

    def request_failed(self, state: RequestState | None, failure: Failure) -> None:
        """`request.failed`. Another process may say so when the request is long gone."""
        with self._errors.guard("diagnosis"), self._lock:
            if state is not None:
                state.raised = True
                state.error_type = state.error_type or failure.diagnosis.error_type
            self._report(state, failure, "engine")
            if state is not None:
                self._requests.end_if_over(state)

    def job_raised(self, error: BaseException) -> None:
        """A training job has no clients, so its errors' words are believed."""
        failure = msgspec.structs.replace(describe_failure(error), diagnosis=diagnose(error))
        self._report(None, failure, "training")

    def startup_failed(self, diagnosis: Diagnosis, source: Source) -> None:
        if diagnosis.cause == "out_of_memory":
            self.report_out_of_memory(diagnosis, source)
        failed = BackendInitializationFailed(diagnosis.cause, diagnosis.error_type)
        self._events.publish(failed, source)

    def engine_died(self, diagnosis: Diagnosis) -> None:
        """The first report wins: the engine's own comes before the server notices."""
        # A kill leaves no error, and the engine's death is noticed before the next reading.
        if was_killed := diagnosis.cause == "unknown":
            self.host.count_new_kills()
            was_killed = self.host.killed_recently
        diagnosis = KILLED if was_killed else diagnosis
        with self._lock:
            if self._engine_dead:
                return
            self._engine_dead = True
            out_of_memory = diagnosis.cause == "out_of_memory"
            # First, so that the incident lists the requests which this ends.
            self._link.send(EngineDied(self._now(), diagnosis, was_killed))
            self._requests.note_engine_death(
                "out_of_memory" if out_of_memory else "engine_dead", diagnosis.error_type
            )
            self._availability.set("engine_dead", True)
            if out_of_memory:
                self.conditions.ran_out_of_memory()

    def report_out_of_memory(self, diagnosis: Diagnosis, source: Source) -> None:
        self._link.send(RanOutOfMemory(self._now(), diagnosis, source))
        self.conditions.ran_out_of_memory()

    def _report(self, state: RequestState | None, failure: Failure, source: Source) -> None:
        diagnosis = failure.diagnosis
        if state is not None:
            state.response.fault = failure.fault or state.response.fault
            if diagnosis.cause == "out_of_memory":
                state.failure, state.error_type = "out_of_memory", diagnosis.error_type
            elif diagnosis.context_lost or not failure.is_answer:
                state.error_type = state.error_type or diagnosis.error_type
            if diagnosis.context_lost:
                self._context.fatal_error(state, failure.seen_at, diagnosis.error_type)
        if diagnosis.cause == "out_of_memory" and failure.seen_at is None:
            self.report_out_of_memory(diagnosis, source)
