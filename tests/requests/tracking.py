import msgspec

from inferpulse import Config, Pulse
from inferpulse.schema import facts
from inferpulse.server.handles.served import ServedRequest
from inferpulse.server.requests.state import Verdict
from inferpulse.testing import ManualClock
from tests.support.inside import companion_of, server_of


class Tracked:
    """One admitted request on a manual clock, with no HTTP server."""

    def __init__(self, operation="chat", config=None, **engine):
        self.clock = ManualClock()
        self.pulse = Pulse(config or Config(strict=True), clock=self.clock)
        self.runtime, self.companion = server_of(self.pulse), companion_of(self.pulse)
        self.runtime.engine.describe(**engine)
        self.runtime.start()
        self.requests = self.runtime.requests
        self.state, self.request = self.open(operation)
        self.state.expects_reports, self.state.admitted_at = True, 0.0
        self.request._report("expect_reports")
        self.runtime.link.record(facts.Admitted(0.0, self.state.id))
        self.record = self.companion.requests.get(self.state.id)

    def close(self):
        """Its threads would otherwise go on, and slow every later test of this process."""
        self.runtime.flush(0)
        self.runtime.close(0)

    def open(self, operation="chat"):
        state = self.requests.open("/v1/chat/completions", operation, None)
        return state, ServedRequest(state, self.requests, self.runtime.handles)

    def end(self, outcome=None, reason=None):
        """With no outcome, the answer ends normally."""
        self.state.status_code = 200
        started = facts.ResponseStarted(self.clock.monotonic(), self.state.id, 200, True)
        self.runtime.link.record(started)
        source = "node" if outcome == "timed_out" else "wire"
        self.requests.close_exchange(self.state, outcome and Verdict(outcome, reason, source))
        self.requests.app_returned(self.state, on_end=lambda: None)
        return self.timeline()

    def timeline(self):
        return msgspec.to_builtins(self.companion.requests.timeline(self.record))
