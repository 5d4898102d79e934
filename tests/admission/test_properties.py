"""Seeded properties of the queue and the adaptive policy, on a simulated engine and clock."""

import math
import random
import statistics

import pytest

from inferpulse.server.admission.shares import OUTPUT_WEIGHT
from tests.admission.loads import Team
from tests.admission.simulation import Simulation
from tests.support.step_times import TIMINGS

TEAMS = {"chat": {"priority": "high", "first_token_target": 0.5}, "batch": {"priority": "low"}}
BATCH = (1000, 6000), (500, 900)
CHAT = (50, 400), (100, 250)
SEEDS = range(4)


def team(name, prompts, outputs, seed=0, **options):
    return Team(name, seed, prompts, outputs, credential=None, **options)


def on_target(jobs, target=0.5):
    return statistics.mean(job.first_at is not None and job.ttft_s <= target for job in jobs)


def refused(jobs):
    return [job for job in jobs if job.status == 429]


def flooded(seconds=40, *, chat_rate=2.5, batch=BATCH, tenants=TEAMS, **options):
    simulation = Simulation(tenants=tenants, **options).start(team("batch", *batch).closed_loop(64))
    if chat_rate:
        simulation.start(team("chat", *CHAT).poisson(chat_rate, 200))
    return simulation.run(seconds)


@pytest.mark.parametrize("seed", range(12))
def test_no_slot_is_lost_and_everyone_is_answered_whoever_comes_or_leaves(seed):
    rng = random.Random(seed)
    tenants = {**TEAMS, "capped": {"max_concurrent": 2, "token_time_target": 0.02}}
    limits = rng.choice([{"max_concurrent": 5}, {"admission": "adaptive"}])
    options = {"slots": 6, "kv_tokens": 30_000, "hooked": seed % 3 > 0}
    most_queued = rng.choice([0, 8])
    simulation = Simulation(tenants=tenants, max_queue=most_queued, **limits, **options)
    for tenant in ("chat", "batch", "capped", "unlisted", "another", None):
        options = {"is_rejected": tenant == "another", "choices": rng.choice([1, 1, 3])}
        own = Team(tenant, seed, (10, 9000), (1, 150), shared=rng.choice([0, 2000]), **options)
        simulation.start(own.poisson(3, 8))
    for _ in range(80):
        simulation.later(
            rng.uniform(1, 8), lambda: simulation.node.end(rng.choice(simulation.jobs))
        )

    def check():
        states = [(job.ticket.state, job.ask.tenant) for job in simulation.jobs]
        active, queued = (
            sum(state == wanted for state, _ in states) for wanted in ("admitted", "waiting")
        )
        assert simulation.gate.demand()[:2] == (active, queued)
        assert active <= limits.get("max_concurrent", math.inf)
        assert queued <= most_queued
        assert states.count(("admitted", "capped")) <= 2

    simulation.run(45, check)
    assert {job.ticket.state for job in simulation.jobs} == {"left"}
    assert simulation.engine.cache.held_tokens == 0
    assert simulation.send("batch", 100, 1).ticket.state == "admitted"
    if adaptive := simulation.gate.adaptive:
        bands = adaptive.own_bands(simulation.now)
        assert [(band.sequences, band.waiting) for band in bands] == [(0, 0), (0, 0), (1, 0)]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "limits", [{"max_concurrent": 8, "max_queue": 500}, {"admission": "adaptive"}]
)
@pytest.mark.parametrize("weights", [None, (1, 1), (3, 1)])
def test_two_backlogged_tenants_stay_within_the_virtual_token_counters_bound(seed, limits, weights):
    longest_prompt, longest_output, slots = 2000, 200, 8
    names = "small", "large"
    tenants = {name: {"weight": weight} for name, weight in zip(names, weights or (), strict=False)}
    simulation = Simulation(slots=slots, tenants=tenants, queue_timeout=None, **limits)
    simulation.start(team("small", (10, 300), (5, 60), seed).closed_loop(30))
    large = team("large", (500, longest_prompt), (50, longest_output), seed)
    simulation.start(large.closed_loop(200))

    def served(tenant):
        jobs = (job for job in simulation.jobs if job.ask.tenant == tenant and job.released_at)
        return sum(job.size + OUTPUT_WEIGHT * job.made for job in jobs)

    gaps, (small, large) = [], weights or (1, 1)
    simulation.run(3)
    for _ in range(40):
        simulation.run(0.5)
        gaps.append(served("small") / small - served("large") / large)
    # The paper's second term is the tokens that fit in a batch.
    bound = 2 * max(longest_prompt, OUTPUT_WEIGHT * slots * longest_output)
    assert max(gaps) - min(gaps) <= bound < served("large") / 3


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("hooked", [True, False])
def test_with_no_prefix_to_keep_the_engine_is_never_idle_while_a_request_waits(seed, hooked):
    chat = {**TEAMS["chat"], "token_time_target": 0.006}
    options = {"slots": 2 + seed, "kv_tokens": 32_000, "hooked": hooked}
    simulation = Simulation(tenants={**TEAMS, "chat": chat}, admission="adaptive", **options)
    simulation.start(team("batch", (10, 28_000), (1, 50), seed).poisson(2, 20))
    simulation.start(team("chat", *CHAT, seed).poisson(3, 20))

    def check():
        demand = simulation.gate.demand()
        assert demand.active or not demand.queued

    assert any(job.first_at for job in simulation.run(20, check).jobs)


@pytest.mark.parametrize("hooked", [True, False])
def test_losing_the_signal_fails_open_and_it_steers_again_afterwards(hooked):
    simulation = flooded(20, admission="adaptive", hooked=hooked)
    gate, timing = simulation.gate, simulation.timing
    assert gate.demand().queued > 20
    simulation.timing = lambda work: 12
    simulation.run(8)
    assert (gate.describe()["signal"], gate.demand().queued) == ("lost", 0)
    arrival = simulation.send("chat", 100, 10).ticket
    assert (arrival.state, arrival.predicted_ttft_s) == ("admitted", None)
    simulation.timing = timing
    simulation.run(70)
    assert gate.describe()["signal"] == ("scheduler" if hooked else "first_tokens")
    assert on_target(simulation.run(20).of("chat", since=simulation.now - 20)) > 0.85


@pytest.mark.parametrize(
    "engine",
    [
        {},
        {"slots": 256, "kv_tokens": 100_000},
        {"step_tokens": 2048},
        {"mixes_prompts": False},
        {"timing": TIMINGS["other_coefficients"]},
    ],
    ids=["slots", "kv", "small steps", "prompts apart", "slower"],
)
def test_chat_stays_on_target_beside_a_flood_that_keeps_most_of_its_throughput(engine):
    stock, ours = flooded(**engine), flooded(admission="adaptive", **engine)
    assert on_target(stock.of("chat")) < 0.1
    # On the slower engine chat needs a third of the slots, and the first batch holds them for 15 s.
    is_slower = "timing" in engine
    assert on_target(ours.of("chat", since=20 if is_slower else 1)) >= 0.97
    assert ours.tokens_of("batch") >= (0.6 if is_slower else 0.8) * stock.tokens_of("batch")
    assert ours.engine.preemptions <= stock.engine.preemptions / 3
    assert ours.gate.describe()["prediction_error_ratio"] < 0.15


def test_with_no_hooks_it_finds_the_servers_slots_from_first_tokens():
    stock, ours = flooded(70), flooded(70, admission="adaptive", hooked=False)
    assert on_target(ours.of("chat", since=25)) >= 0.93
    assert ours.tokens_of("batch") >= 0.8 * stock.tokens_of("batch")


@pytest.mark.parametrize("hooked", [True, False])
def test_nothing_is_kept_for_a_priority_that_sends_nothing(hooked):
    stock, ours = flooded(chat_rate=0), flooded(chat_rate=0, admission="adaptive", hooked=hooked)
    assert ours.tokens_of("batch") >= 0.98 * stock.tokens_of("batch")
    assert not refused(ours.jobs)


def test_what_is_kept_is_given_back_when_the_better_priority_stops():
    simulation = Simulation(tenants=TEAMS, admission="adaptive")
    simulation.start(team("batch", *BATCH).closed_loop(64) + team("chat", *CHAT).poisson(3, 10))
    assert simulation.run(10).gate.describe()["reserved_slots"] >= 2
    assert simulation.run(62).gate.describe()["reserved_slots"] == 0


def test_a_token_time_target_holds_long_prompts_back_but_not_for_ever():
    tenants = {**TEAMS, "chat": {"priority": "high", "token_time_target": 0.014}}
    options = {"slots": 256, "batch": ((8_000, 14_000), (100, 200)), "tenants": tenants}
    stock, ours = flooded(60, **options), flooded(60, admission="adaptive", **options)
    assert statistics.mean(job.token_time_s <= 0.014 for job in stock.of("chat")) < 0.1
    assert statistics.mean(job.token_time_s <= 0.014 for job in ours.of("chat", since=10)) >= 0.97
    assert sum(job.first_at > 10 for job in ours.of("batch")) > 20


def test_overload_is_refused_at_once_and_a_retry_when_told_is_served():
    simulation = Simulation(admission="adaptive", first_token_target=1, slots=8)
    simulation.start(team(None, (200, 300), (200, 200)).poisson(4, 15)).run(15)
    assert not refused(simulation.jobs)
    burst = [simulation.send(None, 250, 200) for _ in range(60)]
    at_once = refused(burst)
    assert 20 < len(at_once) < 45
    why = at_once[-1].ticket.refused
    assert (why.rule, why.limit, why.held_by.rule) == ("first_token_target", 1, "slots")
    simulation.run(why.retry_after_s)
    retry = simulation.send(None, 250, 200)
    simulation.run(5)
    assert retry.ttft_s <= 1


def test_under_overload_a_tenants_cheapest_requests_go_first_and_more_meet_their_target():
    def served(admission):
        options = {"slots": 8, "first_token_target": 1, "admission": admission}
        load = team(None, (100, 8000), (20, 400)).poisson(12, 30)
        return Simulation(**options).start(load).run(32).jobs

    stock, ours = served("fixed"), served("adaptive")
    assert on_target(ours, 1) > 0.4 > 2 * on_target(stock, 1)
    outputs = ([job.ask.output for job in ours if job.status == status] for status in (200, 429))
    assert next(map(statistics.mean, outputs)) < 0.8 * next(map(statistics.mean, outputs))


def test_a_prompt_that_could_never_meet_its_target_is_served_when_there_is_room():
    simulation = Simulation(admission="adaptive", first_token_target=0.2)
    for _ in range(3):
        job = simulation.send(None, 28_000, 5)
        simulation.run(3)
        assert job.made == 5
    assert job.ticket.predicted_ttft_s == pytest.approx(job.ttft_s, rel=0.1)


def test_with_no_queue_timeout_a_request_that_is_always_passed_is_refused_in_the_end():
    options = {"max_concurrent": 1, "max_queue": 9, "queue_timeout": None}
    simulation = Simulation(tenants=TEAMS, timing=lambda work: 1, **options)
    simulation.start(team("chat", (10, 10), (5, 5)).closed_loop(3))
    starved = simulation.run(1).send("batch", 10, 1)
    simulation.run(290)
    assert starved.ticket.state == "waiting"
    simulation.run(20)
    assert starved.ticket.refused.rule == "starved"


def test_a_backlog_with_no_target_waits_for_as_long_as_it_would_in_the_engine():
    simulation = Simulation(admission="adaptive", slots=8)
    jobs = [simulation.send(None, 100, 50) for _ in range(1500)]
    simulation.run(90)
    assert {job.status for job in jobs} == {200}
    assert jobs[-1].ttft_s > 30


def test_long_requests_after_very_short_ones_still_leave_a_better_priority_its_room():
    simulation = Simulation(tenants=TEAMS, admission="adaptive")
    simulation.send("chat", 100, 50)
    simulation.start(team("batch", (20, 20), (1, 1)).closed_loop(2), 3).run(3)
    for _ in range(64):
        simulation.send("batch", 20, 8000)
    simulation.run(2)
    assert not simulation.engine.waiting
    chat = simulation.send("chat", 100, 50)
    simulation.run(1)
    assert chat.ttft_s < 0.5
