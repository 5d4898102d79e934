"""Turns an error into events, and marks the requests that it failed."""

from threading import RLock

from inferpulse.devices.diagnosis import Diagnosis, diagnose
from inferpulse.devices.hardware import Hardware
from inferpulse.events.bus import Bus
from inferpulse.events.codes import Source
from inferpulse.events.kinds.diagnostic import FatalNativeFailure
from inferpulse.events.kinds.resource import BackendInitializationFailed, OutOfMemoryCondition
from inferpulse.node.context_watch import ContextWatch
from inferpulse.requests.fault import classify_exception
from inferpulse.requests.record import Record
from inferpulse.requests.store import RequestStore
from inferpulse.requests.transitions import ending

MAX_NAMED_REQUESTS = 256
_KILLED = Diagnosis("out_of_memory", pool="host")
_REPORTED = "_inferpulse_reported"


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
        self._store.apply(record, ending.exception_classified, classify_exception(error))
        diagnosis = diagnose(error)
        if diagnosis.cause == "out_of_memory":
            self._store.apply(record, ending.ran_out_of_memory, diagnosis.error_type)
            self._report_once(error, diagnosis, "wire")
        elif diagnosis.context_lost:
            self._store.apply(record, ending.app_raised, diagnosis.error_type)
            self._context.fatal_error(record, error, diagnosis.error_type)
        elif not hasattr(error, "status_code"):  # an HTTPException is how an app answers
            self._store.apply(record, ending.app_raised, diagnosis.error_type)

    def job_raised(self, error: BaseException) -> None:
        if (diagnosis := diagnose(error)).cause == "out_of_memory":
            self._report_once(error, diagnosis, "training")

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

    def _report_once(self, error: BaseException, diagnosis: Diagnosis, source: Source) -> None:
        """A batching engine hands one error to many requests, and it may pass us twice."""
        if not getattr(error, _REPORTED, False):
            vars(error)[_REPORTED] = True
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
