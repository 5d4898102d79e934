"""Seeded properties of the queue and the adaptive policy, on a simulated engine and clock."""

import math
import random
import statistics

import pytest

from inferpulse.server.admission.shares import OUTPUT_WEIGHT
from tests.admission.simulation import Simulation
from tests.support.step_times import TIMINGS

TEAMS = {"chat": {"priority": "high", "first_token_target": 0.5}, "batch": {"priority": "low"}}
BATCH = (1000, 6000), (500, 900)
CHAT = (50, 400), (100, 250)
SEEDS = range(4)


def on_target(jobs, target=0.5):
    return statistics.mean(job.ttft <= target for job in jobs)


def flooded(seconds=40, *, chat_rate=2.5, batch=BATCH, tenants=TEAMS, **options):
    simulation = Simulation(tenants=tenants, **options)
    simulation.clients("batch", 64, *batch)
    if chat_rate:
        simulation.poisson("chat", chat_rate, *CHAT)
    return simulation.run(seconds)


@pytest.mark.parametrize("seed", range(12))
def test_no_slot_is_lost_and_everyone_is_answered_whoever_comes_or_leaves(seed):
    rng = random.Random(seed)
    tenants = {**TEAMS, "capped": {"max_concurrent": 2, "token_time_target": 0.02}}
    limits = rng.choice([{"max_concurrent": 5}, {"admission": "adaptive"}])
    options = {"slots": 6, "kv": 30_000, "hooked": seed % 3 > 0, "max_queue": rng.choice([0, 8])}
    simulation = Simulation(tenants=tenants, seed=seed, **limits, **options)
    for tenant in ("chat", "batch", "capped", "unlisted", "another", None):
        simulation.poisson(tenant, 3, (10, 9000), (1, 150), until=8)
    for _ in range(80):
        simulation.later(rng.uniform(1, 8), lambda: simulation.leave(rng.choice(simulation.jobs)))

    def check():
        states = [(job.ticket.state, job.tenant) for job in simulation.jobs]
        active, queued = (
            sum(state == wanted for state, _ in states) for wanted in ("admitted", "waiting")
        )
        assert simulation.gate.demand()[:2] == (active, queued)
        assert active <= limits.get("max_concurrent", math.inf)
        assert queued <= options["max_queue"]
        assert states.count(("admitted", "capped")) <= 2

    simulation.after_each_event = check
    simulation.run(45)
    assert {job.ticket.state for job in simulation.jobs} == {"left"}
    assert simulation.send("batch", 100, 1).ticket.state == "admitted"
    if adaptive := simulation.gate.adaptive:
        assert [(band.sequences, band.waiting) for band in adaptive.own_bands(simulation.now)] == [
            *((0, 0), (0, 0), (1, 0))
        ]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "limits", [{"max_concurrent": 8, "max_queue": 500}, {"admission": "adaptive"}]
)
@pytest.mark.parametrize("weights", [None, (1, 1), (3, 1)])
def test_two_backlogged_tenants_stay_within_the_virtual_token_counters_bound(seed, limits, weights):
    longest_prompt, longest_output, slots = 2000, 200, 8
    names = "small", "large"
    tenants = {name: {"weight": weight} for name, weight in zip(names, weights or (), strict=False)}
    simulation = Simulation(slots=slots, seed=seed, tenants=tenants, queue_timeout=None, **limits)
    simulation.clients("small", 20, (10, 300), (5, 60))
    simulation.clients("large", 200, (500, longest_prompt), (50, longest_output))

    def served(tenant):
        jobs = (job for job in simulation.jobs if job.tenant == tenant and job.released_at)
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
def test_the_engine_is_never_idle_while_a_request_waits(seed, hooked):
    chat = {**TEAMS["chat"], "token_time_target": 0.006}
    options = {"slots": 2 + seed, "kv": 32_000, "hooked": hooked, "seed": seed}
    simulation = Simulation(tenants={**TEAMS, "chat": chat}, admission="adaptive", **options)
    simulation.poisson("batch", 2, (10, 28_000), (1, 50))
    simulation.poisson("chat", 3, *CHAT)

    def check():
        demand = simulation.gate.demand()
        assert demand.active or not demand.queued

    simulation.after_each_event = check
    assert any(job.first_at for job in simulation.run(20).of("batch"))


@pytest.mark.parametrize("hooked", [True, False])
def test_losing_the_signal_fails_open_and_it_steers_again_afterwards(hooked):
    simulation = flooded(20, admission="adaptive", hooked=hooked)
    gate, timing = simulation.gate, simulation.timing
    assert gate.demand().queued > 20
    if hooked:
        simulation.is_silent = True
    else:
        simulation.timing = lambda rows: 15
    simulation.run(8)
    assert (gate.describe()["signal"], gate.demand().queued) == ("lost", 0)
    arrival = simulation.send("chat", 100, 10).ticket
    assert (arrival.state, arrival.predicted_ttft_s) == ("admitted", None)
    simulation.is_silent, simulation.timing = False, timing
    simulation.run(40)
    assert gate.describe()["signal"] == ("scheduler" if hooked else "first_tokens")
    assert on_target(simulation.run(15).of("chat", since=simulation.now - 15)) > 0.85


@pytest.mark.parametrize(
    "engine",
    [
        {},
        {"slots": 256, "kv": 100_000},
        {"budget": 2048},
        {"timing": TIMINGS["other_coefficients"]},
    ],
    ids=["slots", "kv", "small steps", "slower"],
)
def test_chat_stays_on_target_beside_a_flood_that_keeps_most_of_its_throughput(engine):
    stock, ours = flooded(**engine), flooded(admission="adaptive", **engine)
    assert on_target(stock.of("chat")) < 0.1
    # On the slower engine chat needs a third of the slots, and the first batch holds them for 15 s.
    is_slower = "timing" in engine
    assert on_target(ours.of("chat", since=20 * is_slower)) >= 0.97
    assert ours.tokens_of("batch") >= (0.6 if is_slower else 0.8) * stock.tokens_of("batch")
    assert ours.preemptions <= stock.preemptions / 10
    assert ours.gate.describe()["prediction_error_ratio"] < 0.25


def test_with_no_hooks_it_finds_the_servers_slots_from_first_tokens():
    stock, ours = flooded(70), flooded(70, admission="adaptive", hooked=False)
    assert on_target(ours.of("chat", since=25)) >= 0.95
    assert ours.tokens_of("batch") >= 0.8 * stock.tokens_of("batch")


@pytest.mark.parametrize("hooked", [True, False])
def test_what_is_not_needed_is_lent_out(hooked):
    stock, ours = flooded(chat_rate=0), flooded(chat_rate=0, admission="adaptive", hooked=hooked)
    assert ours.tokens_of("batch") >= 0.95 * stock.tokens_of("batch")
    assert not any(job.refused for job in ours.jobs)


def test_short_requests_borrow_the_reserve_and_long_ones_do_not():
    def served_beside_chat(outputs):
        simulation = Simulation(slots=256, kv=20_000, tenants=TEAMS, admission="adaptive")
        simulation.poisson("chat", 5, (800, 1600), (200, 400))
        simulation.poisson("batch", 2, (2000, 4000), outputs, start=10)
        simulation.run(40)
        return on_target(simulation.of("chat")), on_target(simulation.of("batch"), 2)

    chat, short = served_beside_chat((5, 20))
    assert chat >= 0.97
    assert short >= 0.9
    assert served_beside_chat((500, 900))[1] < 0.5


@pytest.mark.parametrize(
    ("tenant", "target", "passes"), [("one", 20, True), ("one", None, False), ("two", 20, False)]
)
def test_only_its_tenants_smaller_requests_pass_one_that_waits_for_kv_room(tenant, target, passes):
    tenants = {"one": {}, "two": {"weight": 0.001}}
    simulation = Simulation(
        kv=10_000, admission="adaptive", first_token_target=target, tenants=tenants
    )
    simulation.send("two", 6000, 400)
    large = simulation.run(1).send("one", 6000, 10)
    small = simulation.send(tenant, 100, 10)
    assert large.ticket.state == "waiting"
    simulation.run(20)
    assert (small.first_at < large.released_at) == passes
    assert large.made == 10


def test_a_request_that_waits_for_kv_room_is_not_passed_until_it_is_too_late():
    simulation = Simulation(kv=10_000, admission="adaptive", first_token_target=8)
    simulation.clients(None, 8, (900, 1100), (40, 80))
    large = simulation.run(5).send(None, 7000, 10)
    simulation.run(10)
    later = simulation.of(None, since=large.sent_at)
    assert sum(job.ended_at < large.released_at for job in later) > 20
    assert 4 < large.ttft <= 8


def test_a_token_time_target_holds_long_prompts_back_but_not_for_ever():
    tenants = {**TEAMS, "chat": {"priority": "high", "token_time_target": 0.014}}
    options = {"slots": 256, "batch": ((8_000, 14_000), (100, 200)), "tenants": tenants}
    stock, ours = flooded(**options), flooded(admission="adaptive", **options)
    assert statistics.mean(job.token_time <= 0.014 for job in stock.of("chat")) < 0.1
    assert statistics.mean(job.token_time <= 0.014 for job in ours.of("chat")) >= 0.97
    assert sum(job.first_at is not None for job in ours.of("batch")) > 20


def test_overload_is_refused_at_once_and_a_retry_when_told_is_served():
    simulation = Simulation(admission="adaptive", first_token_target=1, slots=8)
    simulation.poisson(None, 4, (200, 300), (200, 200), until=15)
    simulation.run(15)
    assert not any(job.refused for job in simulation.jobs)
    burst = [simulation.send(None, 250, 200) for _ in range(60)]
    refused = [job for job in burst if job.refused]
    assert 35 < len(refused) < 52
    simulation.run(simulation.gate.retry_after_s(refused[-1].ticket))
    retry = simulation.send(None, 250, 200)
    simulation.run(5)
    assert retry.ttft <= 1
    assert on_target([job for job in burst if job not in refused], 1) > 0.8


def test_a_prompt_that_could_never_meet_its_target_is_served_when_there_is_room():
    simulation = Simulation(admission="adaptive", first_token_target=0.2)
    for _ in range(3):
        job = simulation.send(None, 28_000, 5)
        simulation.run(3)
        assert job.made == 5
    assert job.ticket.predicted_ttft_s == pytest.approx(job.ttft, rel=0.1)


def test_with_no_queue_timeout_a_request_that_is_always_passed_is_refused_in_the_end():
    options = {"max_concurrent": 1, "max_queue": 9, "queue_timeout": None}
    simulation = Simulation(tenants=TEAMS, timing=lambda rows: 1, **options)
    simulation.clients("chat", 3, (10, 10), (5, 5))
    starved = simulation.run(1).send("batch", 10, 1)
    simulation.run(290)
    assert starved.ticket.state == "waiting"
    simulation.run(20)
    assert starved.refused


def test_long_requests_after_very_short_ones_still_leave_a_better_priority_its_room():
    simulation = Simulation(tenants=TEAMS, admission="adaptive")
    simulation.send("chat", 100, 50)
    simulation.clients("batch", 2, (20, 20), (1, 1), until=3)
    simulation.run(3)
    for _ in range(64):
        simulation.send("batch", 20, 8000)
    simulation.run(2)
    assert not simulation.waiting
    chat = simulation.send("chat", 100, 50)
    simulation.run(1)
    assert chat.ttft < 0.5
