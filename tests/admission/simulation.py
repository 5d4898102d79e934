"""Clients for the simulated node."""

import math
import random

import inferpulse
from inferpulse_app.simulation.engine import EngineShape
from inferpulse_app.simulation.job import Ask
from inferpulse_app.simulation.node import SimulatedNode
from tests.admission.loads import Outcome, blocks
from tests.support.step_times import TIMINGS, card


class Simulation:
    def __init__(self, shape=None, *, timing=card, hooked=True, seed=0, **settings):
        """Any of an `EngineShape`'s fields can be among the settings."""
        sizes = {name: settings.pop(name) for name in EngineShape._fields if name in settings}
        self.rng, self.timing, self.jobs = random.Random(seed), timing, []
        noise = random.Random(seed)
        self.node = SimulatedNode(
            shape or EngineShape(**{"slots": 32, **sizes}),
            lambda work: self.timing(work) * noise.uniform(0.98, 1.02),
            inferpulse.Config(tenant_from="header:x-team", **settings),
            is_hooked=hooked,
        )
        self.gate, self.engine, self.later = self.node.gate, self.node.engine, self.node.clock.later
        # So that a load takes the same steps, with the same noise, whether or not a limit is set.
        self.engine.is_watched = True
        self.outcomes, self._attempts = [], {}

    @property
    def now(self):
        return self.node.clock.now

    def run(self, seconds, after_each=None):
        self.node.clock.run(seconds, after_each)
        return self

    def ask(self, ask, then=None):
        self.jobs.append(job := self.node.send(ask, then))
        return job

    def send(self, tenant, size, output, then=None, after=(), **options):
        text = blocks(self.rng.getrandbits(60), size, after)
        return self.ask(Ask(tenant, text, output, **{"max_tokens": output, **options}), then)

    def start(self, clients, seconds=math.inf):
        """They send for that long."""
        until = self.now + seconds

        def attempt(client, turns, outcome, pause_s):
            def answered(job):
                outcome.was_refused |= job.status in (429, 504)
                if job.status == 429 and client.retries and self.now < until:
                    wait_s = job.ticket.refused.retry_after_s
                    self.later(wait_s, lambda: attempt(client, turns, outcome, pause_s))
                else:
                    self.later(pause_s, lambda: take_turn(client, turns))

            self._attempts[id(outcome)] = self.ask(outcome.ask, answered)

        def take_turn(client, turns):
            if self.now < until and (turn := next(turns, None)):
                self.outcomes.append(outcome := Outcome(turn[0], self.now))
                attempt(client, turns, outcome, turn[1])

        for client in clients:
            self.later(client.start_s, lambda client=client: take_turn(client, client.turns()))
        return self

    def play(self, load):
        self.start(load.clients, load.seconds).run(load.seconds)
        jobs = [(one, self._attempts[id(one)]) for one in self.outcomes]
        for one, job in jobs:
            one.tokens = job.computed + job.made * job.ask.choices
        self.run(load.grace_s)
        for one in self.outcomes:
            job = self._attempts[id(one)]
            if job.first_at is not None:
                one.ttft_s = job.first_at - one.sent_at
                one.token_time_s = job.token_time_s or 0
                if job.ticket.predicted_ttft_s is not None:
                    one.prediction_error = abs(job.ticket.predicted_ttft_s / job.ttft_s - 1)
            elif job.status is None and "first_token_target" not in load.tenants.get(
                job.ask.tenant, ()
            ):
                one.ttft_s = 0
        return self.outcomes

    def of(self, tenant, since=0):
        ended = (job for job in self.jobs if job.ended_at is not None)
        return [job for job in ended if job.ask.tenant == tenant and job.sent_at >= since]

    def tokens_of(self, tenant):
        return sum(job.made for job in self.jobs if job.ask.tenant == tenant)


def simulate(load, admission, **settings):
    timing = TIMINGS[load.timing]
    simulation = Simulation(
        load.shape, timing=timing, admission=admission, tenants=load.tenants, **settings
    )
    simulation.play(load)
    return simulation
