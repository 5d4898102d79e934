"""Turns a diagnosed error into events, and tells the requests that it struck."""

import itertools

from inferpulse.devices.diagnosis import Diagnosis, diagnose
from inferpulse.devices.hardware import Hardware
from inferpulse.events.bus import Bus
from inferpulse.events.codes import Source
from inferpulse.events.kinds.diagnostic import FatalNativeFailure
from inferpulse.events.kinds.resource import BackendInitializationFailed, OutOfMemoryCondition
from inferpulse.requests.record import Record
from inferpulse.requests.store import RequestStore

MAX_NAMED_REQUESTS = 256
_KILLED = Diagnosis("out_of_memory", pool="host")
_REPORTED = "_inferpulse_reported"


class FailureReporter:
    def __init__(self, bus: Bus, store: RequestStore, hardware: Hardware) -> None:
        self._hardware = hardware
        self._bus = bus
        self._store = store
        self._dead = False

    def app_raised(self, record: Record, error: BaseException) -> None:
        """Also for an error that the app turned into a 5xx, or that comes after the outcome."""
        diagnosis = diagnose(error)
        deliberate = hasattr(error, "status_code")  # an HTTPException is how an app answers
        with self._bus.lock:
            if record.outcome is None and record.error_type is None and not deliberate:
                record.error_type = diagnosis.error_type
            if diagnosis.cause != "out_of_memory":
                return
            if record.outcome is None:
                record.engine_failure, record.error_type = "out_of_memory", diagnosis.error_type
            self._report_once(error, diagnosis, "wire")

    def job_raised(self, error: BaseException) -> None:
        if (diagnosis := diagnose(error)).cause == "out_of_memory":
            self._report_once(error, diagnosis, "training")

    def _report_once(self, error: BaseException, diagnosis: Diagnosis, source: Source) -> None:
        """A batching engine hands one error to many requests, and it may pass us twice."""
        if not getattr(error, _REPORTED, False):
            self.out_of_memory(diagnosis, source)
            vars(error)[_REPORTED] = True

    def out_of_memory(self, diagnosis: Diagnosis, source: Source) -> None:
        with self._bus.lock:
            reading = self._hardware.last_reading(diagnosis.pool)
            condition = OutOfMemoryCondition(
                device=reading.device,
                pool=diagnosis.pool,
                used_bytes=reading.used_bytes,
                total_bytes=reading.total_bytes,
                requested_bytes=diagnosis.requested_bytes,
                error_type=diagnosis.error_type,
                requests=list(itertools.islice(self._store.in_flight, MAX_NAMED_REQUESTS)),
            )
            self._bus.publish(condition, source)

    def startup_failed(self, error: BaseException | None) -> None:
        diagnosis = diagnose(error)
        with self._bus.lock:
            if diagnosis.cause == "out_of_memory":
                self.out_of_memory(diagnosis, "wire")
            self._bus.publish(
                BackendInitializationFailed(diagnosis.cause, diagnosis.error_type), "wire"
            )

    def process_killed(self) -> None:
        self.out_of_memory(_KILLED, "host")

    def engine_died(self, diagnosis: Diagnosis) -> None:
        """The first report wins: the engine's own comes before the server notices."""
        # A kill leaves no error, and the engine's death is noticed before the next reading.
        host = self._hardware.host
        just_killed = diagnosis.cause == "unknown" and not self._dead and host.count_new_kills() > 0
        if diagnosis.cause == "unknown" and host.killed_recently:
            diagnosis = _KILLED
        with self._bus.lock:
            if self._dead:
                return
            self._dead = True
            out_of_memory = diagnosis.cause == "out_of_memory"
            for record in self._store.in_flight.values():
                sequences = record.sequences.values()
                if record.handed_at is not None and (
                    not sequences or any(s.active for s in sequences)
                ):
                    record.engine_failure = "out_of_memory" if out_of_memory else "engine_dead"
                    record.error_type = diagnosis.error_type
            if just_killed:
                self.process_killed()
            elif out_of_memory and diagnosis is not _KILLED:
                self.out_of_memory(diagnosis, "engine")
            self._bus.publish(FatalNativeFailure(diagnosis.cause, diagnosis.error_type), "engine")
