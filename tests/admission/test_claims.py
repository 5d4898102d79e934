"""What a request says of itself, and what the model has not seen, hold and refuse nobody."""

import statistics

import pytest

from inferpulse.companion.analysis.steps.fitting import fit_curve
from inferpulse.schema.step_model import Work
from inferpulse.schema.tenants import Targets
from inferpulse.server.admission.adaptive.prefixes import Prefixes
from inferpulse.server.admission.request_policy import RequestPolicy
from inferpulse.server.admission.ticket import RequestDescription, Ticket
from inferpulse_app.simulation.job import Ask, Job
from tests.admission.loads import blocks
from tests.admission.simulation import Simulation
from tests.admission.test_properties import BATCH, TEAMS, on_target, refused, team
from tests.support.step_times import TIMINGS

KEY, NO_KEY = 7, 8
CHAT_POLICY = RequestPolicy((0, 0), targets=Targets(1))
FORGED = {"credential": NO_KEY, "is_rejected": True}


def never_held(jobs):
    return all(job.status == 200 and job.released_at == job.sent_at for job in jobs)


@pytest.mark.parametrize("timing", TIMINGS.values(), ids=TIMINGS)
def test_after_a_flood_of_cut_prompts_an_idle_engine_takes_any_request(timing):
    tenants = {**TEAMS, "chat": {"priority": "high", "first_token_target": 1}}
    simulation = Simulation(admission="adaptive", tenants=tenants, chunk_tokens=512, timing=timing)
    simulation.start(team("batch", *BATCH).closed_loop(64), 15)
    simulation.start(team("chat", (8000, 8000), (5, 5)).poisson(1, 15)).run(15)
    for job in list(simulation.jobs):
        simulation.node.end(job)
    assert never_held(
        [simulation.send("chat", 8000, 5) for _ in range(8) if simulation.run(2)][:-1]
    )


def test_a_large_max_tokens_is_not_booked():
    simulation = Simulation(admission="adaptive", tenants=TEAMS, slots=128, kv_tokens=60_000)
    simulation.start(team("chat", (30, 30), (90, 90), limits="mixed").poisson(20, 15)).run(20)
    assert never_held(simulation.jobs)


@pytest.mark.parametrize("timing", TIMINGS.values(), ids=TIMINGS)
@pytest.mark.parametrize("tokens_per_step", [1, 3])
def test_one_lone_stream_does_not_limit_the_batch_to_one(timing, tokens_per_step):
    target = 1.5 * timing([(1, 100, False)]) / tokens_per_step
    options = {"timing": timing, "tokens_per_step": tokens_per_step, "token_time_target": target}
    simulation = Simulation(admission="adaptive", **options)
    simulation.send(None, 20, 100)
    simulation.run(5)
    jobs = [simulation.send(None, 20, 400) for _ in range(12)]
    simulation.run(20)
    assert never_held(jobs)


def test_batches_of_one_do_not_teach_that_a_batch_of_two_takes_longer():
    curve, _ = fit_curve([(Work(1, 1, 100 + n), 0.014) for n in range(7)])
    assert curve.seconds(Work(32, 32, 3200)) == pytest.approx(0.014, rel=0.05)


@pytest.mark.parametrize("tokens_per_step", [1, 3])
def test_a_batch_is_limited_by_the_time_of_a_token_and_not_of_a_step(tokens_per_step):
    def timing(work):
        return 0.01 + 0.001 * work.sequences + 1e-5 * work.tokens

    options = {"slots": 128, "timing": timing, "tokens_per_step": tokens_per_step}
    simulation = Simulation(admission="adaptive", token_time_target=0.03, **options)
    simulation.start(team(None, (20, 20), (100, 200)).closed_loop(120)).run(50)
    assert statistics.mean(job.token_time_s <= 0.03 for job in simulation.of(None, since=10)) > 0.95
    fitting = (0.03 * tokens_per_step - 0.01) / 0.001
    assert 0.6 * fitting < len(simulation.engine.running) <= fitting


def test_a_token_time_target_that_its_own_stream_cannot_meet_holds_nobody():
    tenants = {**TEAMS, "chat": {"priority": "high", "token_time_target": 0.018}}
    options = {"tenants": tenants, "timing": TIMINGS["other_coefficients"]}
    simulation = Simulation(admission="adaptive", **options)
    simulation.start(team("chat", (12_000, 12_000), (300, 300), choices=4).closed_loop(1))
    simulation.start(team("batch", (2000, 2000), (20, 20)).poisson(1, 40, start=2)).run(45)
    assert max(job.released_at - job.sent_at for job in simulation.of("batch")) < 0.5


@pytest.mark.parametrize("claim", [{"choices": 256, "max_tokens": 32_000}, {"size": 30_000}])
@pytest.mark.parametrize("name", [None, "chat"])
def test_callers_that_the_app_rejects_cost_a_real_tenant_nothing(claim, name):
    def batch_tokens(rejected_per_s):
        simulation = Simulation(admission="adaptive", tenants=TEAMS, kv_tokens=100_000)
        simulation.start(team("batch", *BATCH).closed_loop(40))
        options = {"size": 10, "output": 1, **FORGED, **claim}
        for number in range(30 * rejected_per_s):
            simulation.later(1 + number / rejected_per_s, lambda: simulation.send(name, **options))
        assert simulation.run(30).gate.describe()["reserved_slots"] == 0
        assert not refused(simulation.of("batch"))
        return simulation.tokens_of("batch")

    assert batch_tokens(20) >= 0.98 * batch_tokens(0)


def test_a_batch_of_prompts_that_is_larger_than_the_cache_does_not_block_the_queue():
    simulation = Simulation(admission="adaptive", kv_tokens=40_000)
    simulation.start(team(None, (100, 100), (400, 400)).closed_loop(8)).run(5)
    huge = simulation.send(None, 60_000, 1, choices=256, is_rejected=True)
    assert huge.released_at == huge.sent_at


def with_one_slot_taken(**settings):
    simulation = Simulation(max_concurrent=1, tenants=TEAMS, **settings)
    simulation.send("batch", 10, 200, credential=KEY)
    return simulation.run(0.1)


def test_a_stranger_waits_behind_all_known_callers_and_pushes_none_out():
    simulation = with_one_slot_taken(max_queue=3)
    first, known = simulation.send("chat", 10, 1, **FORGED), []
    second = simulation.send("chat", 10, 1, **FORGED)
    known += [simulation.send("batch", 10, 1, credential=KEY) for _ in range(2)]
    third = simulation.send("chat", 10, 1, **FORGED)
    simulation.run(5)
    assert [job.status for job in (first, second, third, *known)] == [401, 429, 429, 200, 200]
    assert first.released_at > known[-1].released_at


def test_a_new_key_is_tried_in_the_end_and_is_then_known():
    simulation = with_one_slot_taken(max_queue=99)
    simulation.start(team("batch", (10, 10), (20, 20)).closed_loop(9)).run(2)
    first = simulation.send("chat", 10, 1, credential=99)
    simulation.run(3)
    second = simulation.send("chat", 10, 1, credential=99)
    simulation.run(3)
    assert second.ttft_s < 0.15 < first.ttft_s < 1


@pytest.mark.parametrize("hooked", [True, False])
@pytest.mark.parametrize("is_rejected", [True, False])
def test_one_huge_body_does_not_cost_a_tenant_its_share(hooked, is_rejected):
    simulation = Simulation(max_concurrent=2, max_queue=64, tenants={"listed": {}}, hooked=hooked)
    for name in ("listed", "other"):
        simulation.start(team(name, (100, 100), (10, 10)).closed_loop(8))
    simulation.run(3).send("other", 100, 10, bytes_per_token=40_000, is_rejected=is_rejected)
    simulation.run(10)
    listed, other = (len(simulation.of(name, since=3)) for name in ("listed", "other"))
    assert other == pytest.approx(listed, rel=0.1)


def test_with_no_hooks_one_slow_first_token_is_not_a_full_server():
    simulation = Simulation(admission="adaptive", hooked=False, first_token_target=2, slots=256)
    simulation.send(None, 100, 20)
    simulation.run(1).send(None, 100, 600)
    simulation.run(0.5).send(None, 100, 600, preparation_s=0.5)
    assert simulation.run(9).gate.free_slots() is None
    jobs = [simulation.run(0.05).send(None, 100, 600) for _ in range(30)]
    simulation.run(10)
    assert never_held(jobs)


def test_a_slot_limit_that_was_guessed_clears_with_no_traffic():
    simulation = Simulation(admission="adaptive", hooked=False, slots=2)
    simulation.send(None, 100, 20)
    simulation.run(1).start(team(None, (100, 100), (200, 200)).closed_loop(6), 3)
    assert simulation.run(10).gate.free_slots() == 2
    assert simulation.run(35).gate.free_slots() is None


def test_cached_turns_are_priced_by_what_they_add():
    tenants = {**TEAMS, "chat": {"priority": "high", "first_token_target": 1}}
    simulation = Simulation(admission="adaptive", tenants=tenants, timing=TIMINGS["slow_prefill"])
    histories = [blocks(number, 12_000) for number in range(6)]
    for history in histories:
        simulation.send("chat", 1, 5, after=history)
        simulation.run(2)
    turns = [simulation.send("chat", 50, 5, after=history) for history in histories]
    simulation.run(2)
    assert never_held(turns)
    assert max(job.ticket.predicted_ttft_s for job in turns) < 0.15


@pytest.mark.parametrize(("caches", "at_once"), [(True, 12), (False, 2)])
def test_a_prefix_that_several_requests_share_takes_room_once(caches, at_once):
    options = {"kv_tokens": 50_000, "caches_prefixes": caches}
    simulation, document = Simulation(admission="adaptive", **options), blocks(1, 20_000)
    for _ in range(2):
        simulation.send(None, 30, 5, after=document)
        simulation.run(2)
    for _ in range(12):
        simulation.send(None, 30, 2000, after=document)
    simulation.run(2)
    assert (len(simulation.engine.running), len(simulation.engine.waiting)) == (at_once, 0)


def test_an_idle_prefix_is_cached_but_still_needs_room():
    simulation = Simulation(admission="adaptive", kv_tokens=50_000)
    history = blocks(1, 20_000)
    simulation.send(None, 30, 5, after=history)
    simulation.run(2).send(None, 28_000, 3000)
    turn = simulation.run(2).send(None, 3000, 5, after=history)
    assert (turn.ticket.state, simulation.gate.held_by(turn.ticket).rule) == ("waiting", "kv_room")


AGENTS = {"chat": {"priority": "high", "first_token_target": 1}, "batch": {"priority": "low"}}


def beside_agents(clients, admission, *, outputs=(50, 100), turns=1000, timing="slow_prefill"):
    options = {"tenants": AGENTS, "kv_tokens": 98_304, "timing": TIMINGS[timing]}
    agents = team("chat", (50, 100), (30, 60)).agents(4, (12_000, 12_000), (9, 9), turns)
    flood = team("batch", (5000, 5000), outputs).closed_loop(clients)
    return Simulation(admission=admission, **options).start(flood + agents).run(120)


@pytest.mark.parametrize("clients", [3, 30])
def test_a_flood_is_paced_so_that_agents_keep_their_prefixes(clients):
    stock, by_hand = beside_agents(clients, "fixed"), beside_agents(1, "fixed")
    ours = beside_agents(clients, "adaptive")
    assert on_target(stock.of("chat", since=10), 1) < 0.5
    # Thirty clients fill the cache before any prefix is known to come back.
    assert on_target(ours.of("chat", since=10 if clients == 3 else 15), 1) >= 0.97
    assert ours.tokens_of("batch") >= 0.9 * by_hand.tokens_of("batch")


def test_a_flood_that_one_client_makes_is_paced_too_once_a_prefix_has_come_back():
    stock, ours = (beside_agents(1, mode, outputs=(4, 4)) for mode in ("fixed", "adaptive"))
    assert on_target(stock.of("chat", since=30), 1) < 0.5
    assert on_target(ours.of("chat", since=30), 1) >= 0.97
    assert len(ours.of("batch", since=30)) > 30


def test_a_prefix_that_is_cheap_to_compute_again_is_not_kept():
    stock, ours = (beside_agents(3, mode, timing="card") for mode in ("fixed", "adaptive"))
    assert ours.tokens_of("batch") >= 0.97 * stock.tokens_of("batch")


def test_a_miss_makes_like_prefixes_be_kept_and_not_those_that_are_far_cheaper():
    def spare_after_a_miss(size):
        prefixes, now = Prefixes(lambda tokens: tokens / 10_000), 0
        prefixes.tick(20_000, now)
        for number, tokens in ((1, 5000), (1, 5000), (2, size)):
            job = Job(Ask("chat", blocks(number, tokens), 1), now)
            request = RequestDescription(
                now, "chat", CHAT_POLICY, True, job.ask.text(), progress=job
            )
            ticket = Ticket(request, None, "admitted", now, prompt_tokens=tokens)
            prefixes.hold(ticket)
            prefixes.note_miss(ticket, 0.1, now)
            prefixes.release(ticket, now := now + 10 * number**2)
        prefixes.tick(20_000, now)
        return prefixes.spare_tokens(2, 20_000, 0, is_idle=False, is_urgent=False)

    assert spare_after_a_miss(4000) < 16_000 < spare_after_a_miss(500)


def test_prefixes_that_never_come_back_are_not_kept_for_long():
    options = {"tenants": AGENTS, "kv_tokens": 98_304, "timing": TIMINGS["slow_prefill"]}
    simulation, kept_at = Simulation(admission="adaptive", **options), []
    simulation.start(team("chat", (12_000, 12_000), (5, 5)).at(range(0, 200, 6)))

    def note_rule():
        for job in simulation.jobs[-3:]:
            rule = job.ticket.state == "waiting" and simulation.gate.held_by(job.ticket)
            kept_at.extend([simulation.now] * bool(rule and rule.rule == "kept_cache"))

    simulation.start(team("batch", (2000, 2000), (5, 5)).closed_loop(3)).run(200, note_rule)
    assert 0 < max(kept_at) < 80
