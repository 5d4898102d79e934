"""Follows an engine that `--enable-fault-tolerance` keeps alive after an error."""

from typing import Any

from inferpulse.engines import Diagnosis, Engine


class FaultWatch:
    def __init__(self, engine: Engine, client: Any) -> None:
        self._engine = engine
        self._client = client
        self._cause: Diagnosis | None = None
        self._reported_cause: Diagnosis | None = None
        self._faulted = False

    def note_cause(self, cause: Diagnosis) -> None:
        """From the engine core's hooks. vLLM's own status names only the error's type."""
        self._cause = cause

    def poll(self) -> None:
        """The status is the one by which vLLM refuses requests, and it changes without any."""
        report = getattr(self._client, "engine_status", {})
        status, error_type = report.get("status", "healthy"), report.get("fault_info")
        cause = self._cause or (Diagnosis("exception", error_type) if error_type else None)
        if status == "healthy":
            if self._faulted:
                self._faulted, self._cause, self._reported_cause = False, None, None
                self._engine.recovered()
        elif status == "dead" and cause is not None:  # no instruction can bring it back
            self._engine.died(cause)
        elif not self._faulted or cause != self._reported_cause:
            self._faulted, self._reported_cause = True, cause
            self._engine.faulted(cause)
