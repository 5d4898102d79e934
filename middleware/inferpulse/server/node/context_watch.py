"""Decides that this process's GPU context is lost, after which only a restart helps.

The verdict restarts the node, so no text that a client can choose may lead to it.
"""

import threading
from typing import Any, NamedTuple

from inferpulse.common.internal_errors import InternalErrors
from inferpulse.schema.kinds.resource import ComputeFailure
from inferpulse.server.link.events import Events
from inferpulse.server.node import cuda_context as context
from inferpulse.server.node.availability import Availability
from inferpulse.server.requests.state import RequestState, Verdict

FATAL_ERRORS_IN_A_ROW = 3


class _Failure(NamedTuple):
    request_id: str | None
    error_type: str | None


class ContextWatch:
    def __init__(
        self,
        events: Events,
        errors: InternalErrors,
        lock: threading.RLock,
        availability: Availability,
    ) -> None:
        self._events = events
        self._errors = errors
        self._lock = lock
        self._availability = availability
        # The requests that failed with a fatal error since the last success.
        self._suspects: list[_Failure] = []
        # The first failure that the driver has not been asked about.
        self._unasked: _Failure | None = None
        self._asking = False
        events.consume(["compute_failure"], self._on_compute_failure)

    @property
    def _lost(self) -> bool:
        return self._availability.holds("device_context_lost")

    def request_ended(self, state: RequestState, verdict: Verdict) -> None:
        """Any failure counts: cuBLAS has its own words for a lost context, and an app may hide
        them."""
        if verdict.outcome == "completed":
            self._suspects.clear()
        elif verdict.outcome == "failed":
            self._ask_driver(_Failure(state.id, state.error_type))

    def fatal_error(
        self, state: RequestState, seen_at: float | None, error_type: str | None
    ) -> None:
        """`seen_at` is when the same error first passed us, if it has before."""
        failure = _Failure(state.id, error_type)
        with self._lock:
            if self._lost:
                return
            # A batch that shares one error is one piece of evidence.
            counted = any(suspect.request_id == state.id for suspect in self._suspects)
            if not counted and (seen_at is None or state.received_at > seen_at):
                self._suspects.append(failure)
            if len(self._suspects) >= FATAL_ERRORS_IN_A_ROW:
                self._declare_lost(failure)
            else:
                self._ask_driver(failure)

    def _on_compute_failure(self, kind: str, data: dict[str, Any]) -> None:
        """An app that knows better can emit it too."""
        if data["trigger"] == "context_lost":
            self._availability.set("device_context_lost", True)

    def _ask_driver(self, failure: _Failure) -> None:
        if self._lost or not context.framework_is_loaded():
            return
        self._unasked = self._unasked or failure
        if not self._asking:  # one thread at most, since the driver can hang
            threading.Thread(target=self._ask, name="inferpulse-context", daemon=True).start()
            self._asking = True

    def _ask(self) -> None:
        while True:
            with self._lock:
                failure, self._unasked = self._unasked, None
                if failure is None or self._lost:
                    self._asking = False
                    return
            try:
                if context.context_is_lost():
                    self._declare_lost(failure)
            except Exception as error:
                self._errors.note("gpu_context", error)

    def _declare_lost(self, failure: _Failure) -> None:
        with self._lock:
            if not self._lost:
                first = self._suspects[0] if self._suspects else failure
                lost = ComputeFailure(
                    trigger="context_lost",
                    error_type=first.error_type,
                    first_failed_request=first.request_id,
                )
                self._events.publish(lost, "wire")
