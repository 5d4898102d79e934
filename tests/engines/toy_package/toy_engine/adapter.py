"""Uses only inferpulse's public API."""

from inferpulse import current_request
from inferpulse.engines import Adapter


class ToyAdapter(Adapter):
    async def attach(self, app):
        toy = getattr(app.state, "toy", None)
        if toy is None:
            return False
        self.engine.describe("toy", version="1.0", context_tokens=toy.context_tokens, batch_slots=2)
        self.engine.set_hooks("scheduler", every_step=True)
        toy.on_event = self.on_event
        return True

    def poll(self):
        self.engine.set_models(["echo"])

    def on_event(self, name, tokens=None, error=None):
        request = current_request()
        if name == "added":
            request.tokenization_started()
            request.tokenization_completed(tokens)
            request.queued(0)
        elif name == "scheduled":
            request.prefill_started(tokens, 0)
            self.engine.report("cache_record_completed", request=request, index=0, tokens=tokens)
        elif name == "preempted":
            request.preempted(0.95)
        elif name == "rescheduled":
            request.resumed()
        elif name == "token":
            self.engine.tokens([(request, 0, 1)])
            self.engine.step(running=1, waiting=0, kv_usage=0.25)
        elif name == "crashed":
            self.engine.died(error)
        else:
            request.finished("eos")


class RaisingAdapter(Adapter):
    async def attach(self, app):
        raise KeyError("a bug in somebody's adapter")
