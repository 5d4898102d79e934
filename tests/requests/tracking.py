import msgspec

from inferpulse import Config, Request
from inferpulse.requests import wire_reports
from inferpulse.requests.outcome import Verdict
from inferpulse.requests.timeline import timeline_of
from inferpulse.runtime import Runtime
from inferpulse.testing import ManualClock


class Tracked:
    """One admitted request on a manual clock, with no server."""

    def __init__(self, operation="chat", **engine):
        self.clock = ManualClock()
        self.runtime = Runtime(Config(strict=True), self.clock)
        self.runtime.describe_engine(**engine)
        self.runtime.start()
        self.store = self.runtime.requests
        self.record = self.store.open("/v1/chat/completions", operation, None)
        self.request = Request(self.record, self.store)
        self.record.handle_taken = True
        self.store.apply(self.record, wire_reports.admitted)

    def end(self, outcome=None, reason=None):
        """With no outcome, the answer ends normally."""
        self.record.status_code = 200
        source = "node" if outcome == "timed_out" else "wire"
        self.store.settle(self.record, outcome and Verdict(outcome, reason, source))
        return self.timeline()

    def timeline(self):
        return msgspec.to_builtins(timeline_of(self.record, self.runtime.bus))
