"""The real gate and step-time model, before a simulated engine, on a simulated clock.

The engine is first come, first served, with chunked prefill, slots and a KV cache that preempts.
"""

import heapq
import itertools
import math
import random
import threading
from dataclasses import dataclass

import inferpulse
from inferpulse.companion.analysis.steps.model import StepTimeModel
from inferpulse.schema.step_model import Work, attention_pairs
from inferpulse.server.admission.adaptive.step_times import Chunking
from inferpulse.server.admission.policy import NodeStatus
from inferpulse.server.admission.ticket import Prompt, RequestDescription, Ticket
from inferpulse.server.node.admission import build_gate, build_policy_table
from inferpulse.server.node.peers import Peers
from tests.support.step_times import card

HANDOVER_S = 0.01
OPEN = NodeStatus(unavailable=False, draining_from=math.inf)


@dataclass(eq=False)
class Job:
    tenant: str
    size: int
    output: int
    sent_at: float
    then: object
    ticket: Ticket = None
    refused: bool = False
    released_at: float = None
    began_at: float = None
    first_at: float = None
    ended_at: float = None
    computed: int = 0
    made: int = 0
    hooked: bool = True

    @property
    def ttft(self):
        return math.inf if self.first_at is None else self.first_at - self.sent_at

    @property
    def token_time(self):
        return (self.ended_at - self.first_at) / max(self.made - 1, 1)

    def prompt(self):
        return Prompt(self.size, 0, self.computed) if self.hooked and self.began_at else Prompt()

    def scheduled_at(self):
        return self.began_at if self.hooked else None

    def first_token_at(self):
        return self.first_at

    def outputs(self):
        return self.made

    def is_done(self):
        return self.ended_at is not None


class Simulation:
    max_requests = context_tokens = None
    shared = False

    def __init__(
        self, *, slots=32, kv=10**6, budget=8192, timing=card, hooked=True, seed=0, **settings
    ):
        self.slots, self.kv, self.budget, self.timing = slots, kv, budget, timing
        self.reports_steps, self.chunking = hooked, Chunking(budget)
        self.now, self.rng, self.model = 1.0, random.Random(seed), StepTimeModel()
        self._fitted = []
        self.jobs, self.running, self.waiting = [], [], []
        self.load_reports = self.preemptions = 0
        self.is_silent = self.is_stepping = False
        self.after_each_event = lambda: None
        self._events, self._order = [], itertools.count()
        config = inferpulse.Config(tenant_from="header:x-team", **settings)
        self.policies, self.timeout = build_policy_table(config), config.queue_timeout
        parts = lambda: OPEN, self, Peers(), lambda: self.now, threading.RLock()
        self.gate = build_gate(config, self.policies, *parts, self._raise)
        self.later(0.25, self._tick)

    # What the gate asks.

    @property
    def step_models(self):
        return self._fitted if self.reports_steps else []

    def sizes(self):
        return self.slots, self.kv

    def load(self):
        return len(self.running), len(self.waiting), self.kv_usage()

    def kv_usage(self):
        return sum(job.computed for job in self.running) / self.kv

    # Traffic.

    def later(self, seconds, action):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action))

    def run(self, seconds):
        end = self.now + seconds
        while self._events[0][0] <= end:
            self.now, _, action = heapq.heappop(self._events)
            action()
            self.after_each_event()
        self.now = end
        return self

    def send(self, tenant, size, output, then=lambda job: None):
        job = Job(tenant, size, output, self.now, then, hooked=self.reports_steps)
        policy = self.policies.policy_for(tenant)
        request = RequestDescription(self.now, "chat", policy, True, size * 4, 1, output, job)
        self.jobs.append(job)
        job.ticket = self.gate.enter(request, lambda: self.later(0, lambda: self._answer(job)))
        if job.ticket.state != "waiting":
            self._answer(job)
        elif self.timeout:
            self.later(self.timeout, lambda: job.ticket.state == "waiting" and self.leave(job))
        return job

    def leave(self, job):
        """Of any job that has not ended, as when its client goes."""
        if job.ended_at is None:
            for place in (self.running, self.waiting):
                if job in place:
                    place.remove(job)
            job.ended_at = self.now
            self.gate.leave(job.ticket, served=job.made == job.output)
            self.later(0.001, lambda: job.then(job))

    def clients(self, tenant, count, sizes, outputs, until=math.inf):
        """Each sends its next request as soon as the last has ended."""

        def again(job=None):
            if job is not None and job.refused:
                job.refused = "retried"
                self.later(self.gate.retry_after_s(job.ticket), again)
            elif self.now < until:
                self.send(tenant, self.rng.randint(*sizes), self.rng.randint(*outputs), again)

        for _ in range(count):
            self.later(self.rng.random() / 10, again)

    def poisson(self, tenant, rate, sizes, outputs, start=0, until=math.inf):
        def arrive():
            if self.now < until:
                self.send(tenant, self.rng.randint(*sizes), self.rng.randint(*outputs))
                self.later(self.rng.expovariate(rate), arrive)

        self.later(start + self.rng.expovariate(rate), arrive)

    def of(self, tenant, since=0):
        ended = (job for job in self.jobs if job.ended_at is not None)
        return [job for job in ended if job.tenant == tenant and job.sent_at >= since]

    def tokens_of(self, tenant):
        return sum(job.made for job in self.jobs if job.tenant == tenant)

    # The node and the engine.

    def _raise(self, site, error):
        raise error

    def _tick(self):
        self._fitted = [self.model.fitted()]  # as the companion sends it
        self.gate.tick(self.now)
        self.gate.admit_waiting()
        self.later(0.25, self._tick)

    def _answer(self, job):
        if job.ticket.state == "admitted":
            job.released_at = self.now
            self.later(HANDOVER_S, lambda: self._take(job))
        elif job.ticket.state != "left":
            job.refused = True
            self.leave(job)

    def _take(self, job):
        if job.ended_at is None:
            self.waiting.append(job)
            if not self.is_stepping:
                self._begin_step()

    def _begin_step(self):
        batch, left = [], self.budget
        free = self.kv - sum(max(job.computed, job.size) for job in self.running)
        while free < len(self.running):
            victim = self.running.pop()
            free, victim.computed = free + max(victim.computed, victim.size), 0
            self.waiting.insert(0, victim)
            self.preemptions += 1
        free -= len(self.running)
        for job in self.running + self.waiting:
            is_new, due = job not in self.running, job.size + job.made - job.computed
            if not left or (is_new and (len(self.running) == self.slots or due > free)):
                break
            if is_new:
                self.running.append(self.waiting.pop(0))
                job.began_at, free = job.began_at or self.now, free - due
            batch.append((job, min(due, left), job.computed, due > 1))
            left -= batch[-1][1]
        self.is_stepping = bool(batch)
        if batch:
            seconds = self.timing([row[1:] for row in batch]) * self.rng.uniform(0.98, 1.02)
            self.later(seconds, lambda: self._end_step(batch, seconds))

    def _end_step(self, batch, seconds):
        decoding = [context for _, _, context, is_prefill in batch if not is_prefill]
        prompts = [(new, context) for _, new, context, is_prefill in batch if is_prefill]
        decode = Work(len(decoding), len(decoding), sum(decoding))
        pairs = sum(itertools.starmap(attention_pairs, prompts))
        work = Work(sum(row[1] for row in batch), len(batch), decode.context, pairs, len(prompts))
        self.model.learn(work, seconds, self.model.estimate(work, decode), self.now)
        for job, new, _, _ in batch:
            job.computed += new
            if job.ended_at is None and job.computed >= job.size + job.made:
                job.made, job.first_at = job.made + 1, job.first_at or self.now
                if job.made == job.output:
                    self.leave(job)
        self._begin_step()
        if self.reports_steps and not self.is_silent:
            self.load_reports += 1
            self.gate.admit_waiting()
