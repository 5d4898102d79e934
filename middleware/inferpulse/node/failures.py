"""Turns an error into events, and marks the requests that it failed."""

import time
from threading import RLock

import msgspec

from inferpulse.devices.diagnosis import Diagnosis, diagnose, diagnose_request_error
from inferpulse.devices.hardware import Hardware
from inferpulse.events.bus import Bus
from inferpulse.events.codes import Source
from inferpulse.events.kinds.diagnostic import FatalNativeFailure
from inferpulse.events.kinds.request import Fault
from inferpulse.events.kinds.resource import BackendInitializationFailed, OutOfMemoryCondition
from inferpulse.node.context_watch import ContextWatch
from inferpulse.requests.fault import classify_exception
from inferpulse.requests.record import Record
from inferpulse.requests.store import RequestStore
from inferpulse.requests.transitions import ending

MAX_NAMED_REQUESTS = 256
_KILLED = Diagnosis("out_of_memory", pool="host")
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
        self, bus: Bus, lock: RLock, store: RequestStore, hardware: Hardware, context: ContextWatch
    ) -> None:
        self._bus = bus
        self._lock = lock
        self._store = store
        self._hardware = hardware
        self._context = context
        self._engine_dead = False

    def app_raised(self, record: Record, error: BaseException) -> None:
        """Also for an error that the app turned into a 5xx, or that comes after the outcome."""
        self._report(record, describe_failure(error, self._bus.clock.monotonic()), "wire")

    def request_failed(self, record: Record | None, failure: Failure) -> None:
        """`request.failed`. Another process may say so when the request is long gone."""
        with self._bus.errors.guard("diagnosis"):
            if record is not None:
                self._store.apply(record, ending.app_failed, failure.diagnosis.error_type)
            self._report(record, failure, "engine")

    def job_raised(self, error: BaseException) -> None:
        """A training job has no clients, so its errors' words are believed."""
        failure = msgspec.structs.replace(describe_failure(error), diagnosis=diagnose(error))
        self._report(None, failure, "training")

    def startup_failed(self, diagnosis: Diagnosis, source: Source) -> None:
        with self._lock:
            if diagnosis.cause == "out_of_memory":
                self.report_out_of_memory(diagnosis, source)
            failed = BackendInitializationFailed(diagnosis.cause, diagnosis.error_type)
            self._bus.publish(failed, source)

    def process_killed(self) -> None:
        self.report_out_of_memory(_KILLED, "host")

    def engine_died(self, diagnosis: Diagnosis) -> None:
        """The first report wins: the engine's own comes before the server notices."""
        # A kill leaves no error, and the engine's death is noticed before the next reading.
        host, unexplained = self._hardware.host, diagnosis.cause == "unknown"
        just_killed = unexplained and not self._engine_dead and host.count_new_kills() > 0
        if unexplained and host.killed_recently:
            diagnosis = _KILLED
        with self._lock:
            if self._engine_dead:
                return
            self._engine_dead = True
            out_of_memory = diagnosis.cause == "out_of_memory"
            self._store.note_engine_death(
                "out_of_memory" if out_of_memory else "engine_dead", diagnosis.error_type
            )
            if just_killed:
                self.process_killed()
            elif out_of_memory and diagnosis is not _KILLED:
                self.report_out_of_memory(diagnosis, "engine")
            self._bus.publish(FatalNativeFailure(diagnosis.cause, diagnosis.error_type), "engine")

    def _report(self, record: Record | None, failure: Failure, source: Source) -> None:
        diagnosis, apply = failure.diagnosis, self._store.apply
        if record is not None:
            apply(record, ending.exception_classified, failure.fault)
            if diagnosis.cause == "out_of_memory":
                apply(record, ending.ran_out_of_memory, diagnosis.error_type)
            elif diagnosis.context_lost or not failure.is_answer:
                apply(record, ending.app_raised, diagnosis.error_type)
            if diagnosis.context_lost:
                self._context.fatal_error(record, failure.seen_at, diagnosis.error_type)
        if diagnosis.cause == "out_of_memory" and failure.seen_at is None:
            self.report_out_of_memory(diagnosis, source)

    def report_out_of_memory(self, diagnosis: Diagnosis, source: Source) -> None:
        reading = self._hardware.last_reading(diagnosis.pool)
        condition = OutOfMemoryCondition(
            device=reading.device,
            pool=diagnosis.pool,
            used_bytes=reading.used_bytes,
            total_bytes=reading.total_bytes,
            own_bytes=reading.own_bytes,
            neighbour_bytes=reading.neighbour_bytes,
            neighbour_pid=reading.neighbour_pid,
            requested_bytes=diagnosis.requested_bytes,
            error_type=diagnosis.error_type,
            requests=[record.id for record in self._store.in_flight()[:MAX_NAMED_REQUESTS]],
        )
        self._bus.publish(condition, source)
