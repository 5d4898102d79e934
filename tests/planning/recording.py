"""Plays requests on the simulated node with a known formula, and records them as a node would."""

import random

from inferpulse import Config
from inferpulse.companion.analysis.steps.totals import StepTotals
from inferpulse.schema.runs import Demand, RecordedRequest, RecordedRun, Setup
from inferpulse_app.planning.limit import Limit
from inferpulse_app.planning.replay import Replay, Result
from inferpulse_app.simulation.node import SimulatedNode
from tests.admission.loads import Team

START = 1_800_000_000
_OUTCOMES = {200: "completed", 429: "rejected", 504: "timed_out", None: "cancelled"}


def poisson(rate, count, prompts=(100, 1500), outputs=(20, 200), tenant="chat", seed=0):
    """As (time, `Ask`)."""
    team, rng, at = Team(tenant, seed, prompts, outputs), random.Random(seed), 0.0
    return [(at := at + rng.expovariate(rate), team.ask(rng)) for _ in range(count)]


def play(arrivals, shape, timing, scale=1.0, **settings):
    """Returns the jobs, and the totals of the steps."""
    totals, jobs, noise = StepTotals(), [], random.Random(0)

    def note_steps(work, seconds):
        repeats = max(round(seconds / timing(work)), 1)
        for _ in range(repeats):
            totals.add(work, seconds / repeats)

    def step_time(work):
        return timing(work) * noise.uniform(0.99, 1.01)

    node = SimulatedNode(shape, step_time, Config(**settings), on_steps=note_steps)
    for at, ask in arrivals:
        node.clock.later(at / scale, lambda ask=ask: jobs.append(node.send(ask)))
    node.clock.run()
    return jobs, totals.as_list()


def really(arrivals, shape, timing, scale, **settings):
    """What a plan should have predicted."""
    jobs, target = (
        play(arrivals, shape, timing, scale, **settings)[0],
        settings["first_token_target"],
    )
    return Replay(
        [
            Result(
                j.ask.tenant, j.ttft_s / target, j.ttft_s, j.token_time_s, j.ended_at - j.sent_at
            )
            if j.status == 200
            else Result(j.ask.tenant, float("inf"), was_refused=True)
            for j in jobs
        ]
    )


def true_limit(arrivals, shape, timing, guess=1.0, **settings):
    limit = Limit(lambda scale: really(arrivals, shape, timing, scale, **settings), guess)
    return limit.find(0.99, 1.02)


def record(arrivals, shape, timing, scale=1.0, engine="vllm", **settings):
    jobs, steps = play(arrivals, shape, timing, scale, **settings)
    sizes = {"batch_slots": shape.slots, "kv_capacity_tokens": shape.kv_tokens}
    sizes |= {"step_tokens": shape.step_tokens, "block_size": shape.block_size}
    flags = {"enable-mixed-chunk": shape.mixes_prompts, "max-num-seqs": shape.slots}
    return RecordedRun(
        node="simulated",
        node_id="0" * 8,
        started_at=START,
        setup=Setup(engine=engine, flags=flags, sizes=sizes, settings=settings),
        traffic=[(START + jobs[0].sent_at, START + jobs[-1].sent_at, len(jobs))],
        steps=steps,
        requests=[_recorded(job, settings.get("first_token_target")) for job in jobs],
    )


def _recorded(job, target):
    ask, was_taken, duration = job.ask, job.taken_at is not None, job.ended_at - job.sent_at
    met = target and job.status in (200, None) and (job.ttft_s or duration) <= target
    demand = Demand(
        job.size if was_taken else None,
        ask.max_tokens,
        ask.text().size,
        round((job.taken_at - job.released_at) * 1e6) if was_taken else None,
        target,
    )
    return RecordedRequest(
        *(START + job.sent_at, ask.tenant, None, ask.operation, _OUTCOMES[job.status], None),
        None if target is None or (met and job.status is None) else met,
        *(job.ttft_s, job.token_time_s, duration, job.cached, job.made, demand),
    )
