import msgspec

from inferpulse import Config, Request
from inferpulse.requests.record import Verdict
from inferpulse.requests.transitions import engine as engine_reports
from inferpulse.requests.transitions import http
from inferpulse.runtime import Runtime
from inferpulse.testing import ManualClock


class Tracked:
    """One admitted request on a manual clock, with no server."""

    def __init__(self, operation="chat", **engine):
        self.clock = ManualClock()
        self.runtime = Runtime(Config(strict=True), self.clock)
        self.runtime.engine.describe(**engine)
        self.runtime.start()
        self.store = self.runtime.requests
        self.record = self.store.open("/v1/chat/completions", operation, None)
        self.request = Request(self.record, self.store)
        self.store.apply(self.record, engine_reports.expect_reports)
        self.store.apply(self.record, http.admitted)

    def end(self, outcome=None, reason=None):
        """With no outcome, the answer ends normally."""
        self.store.apply(self.record, http.response_started, 200, True)
        source = "node" if outcome == "timed_out" else "wire"
        self.store.end(self.record, outcome and Verdict(outcome, reason, source))
        self.store.app_returned(self.record, on_end=lambda: None)
        return self.timeline()

    def timeline(self):
        return msgspec.to_builtins(self.store.timeline(self.record))
