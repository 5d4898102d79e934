"""The real gate and step-time model, joined to a simulated engine as a server joins them."""

import math
import threading
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from inferpulse.common.ticker import TICK_S
from inferpulse.companion.analysis.steps.model import StepTimeModel
from inferpulse.config import Config
from inferpulse.schema.step_model import FittedModel, Work
from inferpulse.server.admission.adaptive.step_times import Chunking
from inferpulse.server.admission.peers import GatePeers
from inferpulse.server.admission.policy import NodeStatus
from inferpulse.server.admission.request_policy import RequestPolicy
from inferpulse.server.admission.ticket import NoProgress, RequestDescription, Ticket
from inferpulse.server.node.admission import build_gate, build_policy_table, queue_timeout_s
from inferpulse.server.wire.prompt_text import PromptText
from inferpulse_app.simulation.clock import EventClock
from inferpulse_app.simulation.engine import EngineShape, SimulatedEngine
from inferpulse_app.simulation.job import Ask, Job

# From a request's release until the engine has it, and more for each token of its prompt.
HANDOVER_S, HANDOVER_S_PER_TOKEN = 0.004, 5e-7
# An idle gate has forgotten all that it will after this long, and needs no more ticks.
_TICKED_IDLE_S = 120.0
_OPEN = NodeStatus(unavailable=False, draining_from=math.inf)

Then = Callable[[Job], object]


class SimulatedNode:
    """It is also the engine that the gate asks."""

    max_requests = None
    shared = is_paired = False

    def __init__(
        self,
        shape: EngineShape,
        step_time: Callable[[Work], float],
        config: Config,
        *,
        is_hooked: bool = True,
        on_steps: Callable[[Work, float], object] | None = None,
        learnt: FittedModel | None = None,
    ) -> None:
        """Without `is_hooked`, the gate sees only the responses, as in the proxy. `on_steps` takes
        the work of each run of equal steps, and the time of them all. With `learnt`, the gate has
        that model from the start, and none is fitted."""
        self.clock = clock = EventClock()
        self.engine = SimulatedEngine(shape, clock, step_time, self._note_step, self._complete)
        self.reports_steps, self.chunking = (
            is_hooked,
            Chunking(shape.step_tokens, shape.chunk_tokens),
        )
        self.load_reports = self.steps = 0
        self.stepped_at = 0.0
        self.step_models: list[FittedModel] = [learnt] if learnt else []
        self.policies = build_policy_table(config, config.tenants)
        parts = self, GatePeers(), lambda: clock.now, threading.RLock()
        self.gate = build_gate(config, self.policies, lambda: _OPEN, *parts, _raise)
        is_learning = self.gate.adaptive is not None and is_hooked and not learnt
        self._model = StepTimeModel() if is_learning else None
        self._queue_timeout = queue_timeout_s(config)
        self._open: dict[Job, tuple[Ticket, Then | None]] = {}
        self._on_steps = on_steps
        self._timeouts = config.first_token_timeout, config.request_timeout
        self._has_limit = self.engine.is_watched = self.gate.has_limit
        self._is_ticking = False

    def send(self, ask: Ask, then: Then | None = None, policy: RequestPolicy | None = None) -> Job:
        """`then` is called once it has been answered. `policy` replaces its tenant's."""
        job, now = Job(ask, self.clock.now, self.reports_steps), self.clock.now
        policy = policy or self.policies.policy_for(ask.tenant)
        text = ask.text() if self._has_limit else PromptText()
        claims = ask.operation != "embeddings", text, ask.choices, ask.max_tokens
        request = RequestDescription(now, ask.operation, policy, *claims, job, ask.credential)
        answer = partial(self._answer, job)
        job.ticket = ticket = self.gate.enter(request, partial(self.clock.later, 0, answer))
        self._open[job] = ticket, then
        if ticket.state != "waiting":
            answer()
        elif self._queue_timeout is not None:
            self.clock.later(self._queue_timeout, partial(self._time_out, job, ticket))
        self._set_deadlines(job)
        if self.engine.is_watched and not self._is_ticking:
            self._is_ticking = True
            self.clock.later(TICK_S, self._tick)
        return job

    def end(self, job: Job, status: int | None = None) -> None:
        """With no status, its client has left."""
        if job in self._open:
            ticket, then = self._open.pop(job)
            self.engine.abort(job)
            job.status, job.ended_at = status, self.clock.now
            self.gate.leave(ticket, served=status == 200)
            # The garbage collector cannot see a cycle through a `RequestDescription`.
            request = replace(ticket.request, progress=NoProgress())
            job.ticket = replace(ticket, request=request, wake=int)
            job.count_made = partial(int, job.made)
            if then is not None:
                self.clock.later(0, partial(then, job))

    @property
    def context_tokens(self) -> int | None:
        return self.engine.shape.context_tokens

    @property
    def lacks_room(self) -> bool:
        return self.engine.lacks_room

    def sizes(self) -> tuple[int | None, int | None]:
        return self.engine.shape.slots, self.engine.shape.kv_tokens

    def load(self) -> tuple[int | None, int | None, float | None]:
        return len(self.engine.running), len(self.engine.waiting), self.kv_usage()

    def kv_usage(self) -> float | None:
        return min(self.engine.cache.held_tokens / self.engine.shape.kv_tokens, 1)

    def _set_deadlines(self, job: Job) -> None:
        first_token_s, request_s = self._timeouts
        if first_token_s is not None:
            self.clock.later(first_token_s, partial(self._require_first_token, job))
        if request_s is not None:
            self.clock.later(request_s, partial(self.end, job, 504))
        if job.ask.patience_s is not None:
            self.clock.later(job.ask.patience_s, partial(self.end, job))

    def _require_first_token(self, job: Job) -> None:
        if job.first_at is None:
            self.end(job, 504)

    def _answer(self, job: Job) -> None:
        if job not in self._open:
            return
        if self._open[job][0].state != "admitted":
            self.end(job, 429)
            return
        job.released_at = self.clock.now
        if (seconds := job.ask.handover_s) is None:
            seconds = HANDOVER_S + HANDOVER_S_PER_TOKEN * job.size + job.ask.preparation_s
        self.clock.later(HANDOVER_S if job.ask.is_rejected else seconds, partial(self._take, job))

    def _time_out(self, job: Job, ticket: Ticket) -> None:
        if ticket.state == "waiting":
            self.end(job, 504)

    def _take(self, job: Job) -> None:
        if job in self._open:
            job.accepted = not job.ask.is_rejected
            if job.accepted:
                job.taken_at = self.clock.now
                self.engine.add(job)
                if job.began_at is not None:
                    self._report_load()
            else:
                self.end(job, 401)

    def _complete(self, job: Job) -> None:
        self.end(job, 200)

    def _note_step(self, work: Work, decoding: Work, seconds: float, repeats: int) -> None:
        if self._on_steps is not None:
            self._on_steps(work, seconds * repeats)
        if not self._has_limit:
            return
        self.steps, self.stepped_at = self.steps + repeats, self.clock.now
        if self._model is not None:
            self._model.learn(work, seconds, self._model.estimate(work, decoding), self.clock.now)
        self._report_load()

    def _report_load(self) -> None:
        self.load_reports += self.reports_steps
        self.gate.admit_waiting()

    def _tick(self) -> None:
        if self._model is not None:
            self.step_models = [self._model.fitted()]
        self.gate.tick(self.clock.now)
        self.gate.admit_waiting()
        self._is_ticking = bool(self._open) or self.clock.now - self.stepped_at < _TICKED_IDLE_S
        if self._is_ticking:
            self.clock.later(TICK_S, self._tick)


def _raise(site: str, error: Exception) -> None:
    raise error
