"""Each cause of delay, on an engine that reports whole batches."""

import pytest

from tests.support.client import lost
from tests.support.step_times import TIMINGS
from tests.support.waiting import wait_until

FIELDS = {"cause", "seconds", "start_s", "request_id", "tenant"}


def streaming(engine, count=4, tenant="chat"):
    streams = [engine.send(tenant=tenant) for _ in range(count)]
    engine.step(60)
    return streams


def causes(timeline):
    return [delay["cause"] for delay in timeline["delays"] if delay["seconds"] >= 0.05]


@pytest.mark.parametrize("timing", TIMINGS.values(), ids=TIMINGS)
def test_streams_name_the_long_prompt_that_held_them_up(start_engine, clock, timing):
    engine = start_engine(timing=timing)
    streams = streaming(engine)
    began = clock.monotonic()
    long = engine.send(28_000, 1, "batch")
    engine.run_until_done(long)
    engine.step(20)
    running = [engine.timeline(stream) for stream in streams]
    engine.finish()
    for timeline in running + [engine.timeline(stream) for stream in streams]:
        delay = timeline["delays"][0]
        assert delay == {
            "cause": "other_prefill",
            "seconds": pytest.approx(long.added_s, rel=0.03),
            "start_s": pytest.approx(began, abs=0.02),
            "request_id": long.id,
            "tenant": "batch",
        }
        assert causes(timeline) == ["other_prefill"]
        assert f"to the 28,000-token prompt of {long.id}, tenant batch" in timeline["explanation"]
        assert timeline["longest_gap_s"] > long.added_s / 4
        assert "smaller chunks" in timeline["advice"]
    culprit = engine.timeline(long)
    assert culprit["delayed_others_s"] == pytest.approx(4 * long.added_s, rel=0.03)
    assert "its prompt delayed other requests by" in culprit["explanation"]
    assert causes(culprit) == []
    counted = engine.node.metric("inferpulse_lost_time_seconds_total", cause="other_prefill")
    assert counted == pytest.approx(4 * long.added_s, rel=0.05)


def test_two_prompts_in_one_step_are_each_blamed_for_their_own_part(start_engine):
    engine = start_engine(budget=40_000)
    (stream,) = streaming(engine, 1)
    for size in (1_000, 8_000, 20_000):
        engine.run_until_done(engine.send(size, 1))
        engine.step(200)
    small, large = engine.send(8_000, 1, "a"), engine.send(20_000, 1, "b")
    engine.step(2)
    for job in (small, large):
        seconds = lost(engine.timeline(stream), "other_prefill", request_id=job.id)
        assert seconds == pytest.approx(job.added_s, rel=0.1)


def test_a_request_that_waits_for_the_token_budget_names_the_prompt_that_took_it(
    start_engine, clock
):
    engine = start_engine()
    streaming(engine, 1)
    long, began = engine.send(28_000, 1, "batch"), clock.monotonic()
    short = engine.send(10, 1)
    engine.run_until_done(long, short)
    timeline = engine.timeline(short)
    assert causes(timeline) == ["other_prefill"]
    assert lost(timeline, "other_prefill", request_id=long.id) == pytest.approx(
        clock.monotonic() - began, rel=0.05
    )


@pytest.mark.parametrize("prompt", [0, 20, 600, 3_000])
def test_a_pause_is_not_blamed_on_a_request_that_arrived_then(start_engine, prompt):
    engine = start_engine()
    streams = streaming(engine)
    for size in (500, 4_000):
        engine.run_until_done(engine.send(size, 1))
    arrival = prompt and engine.send(prompt, 1, "batch")
    engine.step(extra_s=2)
    engine.step(5)
    for timeline in map(engine.timeline, streams):
        assert timeline["delays"][0]["cause"] == "engine_pause"
        assert lost(timeline, "engine_pause", request_id=None) == pytest.approx(2, rel=0.03)
        assert "lost 2.0 s to a pause in the engine" in timeline["explanation"]
    if arrival:
        assert engine.timeline(arrival)["delayed_others_s"] <= 4 * arrival.added_s * 1.2 + 0.01


def test_a_pause_in_the_first_long_prompt_is_not_divided_by_guessing(start_engine):
    engine = start_engine()
    (stream,) = streaming(engine, 1)
    long = engine.send(1_000, 1)
    engine.step(extra_s=30)
    timeline = engine.timeline(stream)
    assert causes(timeline) == ["engine_pause", "unexplained"]
    assert sum(delay["seconds"] for delay in timeline["delays"]) == pytest.approx(30, abs=0.05)
    assert engine.timeline(long)["delayed_others_s"] == 0


@pytest.mark.parametrize("cause", ["batch_full", "kv_full"])
def test_a_wait_for_room_names_the_tenant_that_held_most(start_engine, clock, cause):
    engine = start_engine(slots=4 if cause == "batch_full" else 64)
    engine.send(5_000, tenant="large")
    streaming(engine, 3, "many")
    engine.kv_usage = 0.1 if cause == "batch_full" else 0.99
    late, began = engine.send(10, 1, "chat"), clock.monotonic()
    engine.step(300)
    waited, holder = clock.monotonic() - began, "many" if cause == "batch_full" else "large"
    assert lost(engine.timeline(late), cause, tenant=holder) == pytest.approx(waited)
    engine.kv_usage = 0.1
    engine.finish()
    timeline = engine.timeline(late)
    assert causes(timeline) == [cause]
    assert lost(timeline, cause, tenant=holder, request_id=None) == pytest.approx(waited, abs=0.02)
    assert f"held most by tenant {holder}" in timeline["explanation"]


def test_a_prompt_that_runs_during_a_preemption_is_not_counted_too(start_engine, clock):
    engine = start_engine()
    victim, _ = streaming(engine, 2)
    victim.request.preempted()
    engine.running.remove(victim)
    began = clock.monotonic()
    engine.run_until_done(engine.send(28_000, 1))
    waited = clock.monotonic() - began
    victim.request.resumed()
    engine.running.append(victim)
    engine.finish()
    timeline = engine.timeline(victim)
    assert causes(timeline) == ["preempted"]
    assert lost(timeline, "preempted") == pytest.approx(waited, abs=0.02)


def test_steps_that_are_missing_from_the_log_are_unexplained(start_engine, clock):
    engine = start_engine()
    (stream,) = streaming(engine, 1)
    long, began = engine.send(28_000, 1, "batch"), clock.monotonic()
    engine.step(4, reported=False)
    missing = clock.monotonic() - began
    engine.step(20)
    engine.finish()
    timeline = engine.timeline(stream)
    assert causes(timeline) == ["unexplained"]
    assert lost(timeline, "unexplained") == pytest.approx(missing, abs=0.02)
    assert timeline["gpu_seconds"] is engine.timeline(long)["gpu_seconds"] is None
    assert engine.node.state()["steps"]["losses"] == 1
    assert "(request, new tokens" in engine.node.state()["node"]["warnings"]["step_batch"]
    later = engine.send(10, 5)
    engine.run_until_done(later)
    assert causes(engine.timeline(later)) == []
    assert engine.timeline(later)["gpu_seconds"] > 0


def test_a_pause_counts_once_if_the_step_after_it_is_lost(start_engine, clock):
    engine = start_engine()
    log, stream = engine.node.pulse.engine.step_log(), engine.send()
    log.queued("stream", stream.request, clock.monotonic(), 20)
    clock.advance(2)
    log.began(clock.monotonic(), [("stream", 20, 0, "prefill")])
    log.lose()
    clock.advance(1)
    timeline = engine.timeline(stream)
    assert (lost(timeline, "engine_pause"), lost(timeline, "unexplained")) == (2, 1)


def test_a_request_that_left_keeps_what_it_had_lost(start_engine):
    engine = start_engine()
    leaver, _ = streaming(engine, 2)
    long = engine.send(28_000, 1, "batch")
    engine.step(2)
    engine.leave(leaver)
    so_far = long.added_s
    engine.run_until_done(long)
    timeline = engine.timeline(leaver)
    assert timeline["outcome"] == "cancelled"
    assert lost(timeline, "other_prefill", request_id=long.id) == pytest.approx(so_far, rel=0.03)
    assert engine.timeline(long)["delayed_others_s"] == pytest.approx(
        so_far + long.added_s, rel=0.03
    )


def test_a_quiet_run_blames_nobody(start_engine):
    engine = start_engine()
    jobs = []
    for number in range(30):
        jobs.append(engine.send(20 + 37 * number, 100))
        engine.step(25)
    engine.run_until_done(*jobs)
    for timeline in map(engine.timeline, jobs):
        assert not any(delay["request_id"] for delay in timeline["delays"])
        assert all(set(delay) == FIELDS for delay in timeline["delays"])
    assert engine.node.state()["steps"]["model_error_ratio"] < 0.03


def test_many_small_prompts_add_up_to_their_tenant_and_the_list_stays_short(start_engine):
    engine = start_engine()
    (stream,) = streaming(engine, 1)
    jobs = []
    for _ in range(200):
        jobs.append(engine.send(1_000, 1, "batch"))
        engine.step(3)
    (delay,) = engine.timeline(stream)["delays"]
    assert (delay["cause"], delay["request_id"], delay["tenant"]) == (
        "other_prefill",
        None,
        "batch",
    )
    assert delay["seconds"] == pytest.approx(sum(job.added_s for job in jobs), rel=0.03)


@pytest.mark.parametrize(("reasons", "cause"), [(0x40, "gpu_throttled"), (0, "engine_pause")])
def test_slow_steps_are_throttling_only_if_the_card_says_so(
    fake_driver, start_engine, reasons, cause
):
    engine = start_engine(gpu_interval=0.1, timing=lambda rows: 0.05)
    (stream,) = streaming(engine, 1)
    engine.timeline(stream)
    fake_driver.gpus[0].clock_reasons = reasons
    expected = ["hardware_thermal"] if reasons else []
    wait_until(
        lambda: [d["clock_reasons"] for d in engine.node.state()["devices"]] == [expected, []]
    )
    engine.step(10, slowed=3)
    timeline = engine.timeline(stream)
    assert causes(timeline) == [cause]
    assert lost(timeline, cause) == pytest.approx(1, rel=0.05)


def test_many_short_prompts_add_up_under_their_tenants_and_each_is_still_blamed(start_engine):
    engine = start_engine()
    (stream,) = streaming(engine, 1)
    prompts = {"a": [], "b": []}
    for tenant in "aab" * 12:
        prompts[tenant].append(engine.send(900, 1, tenant))
        engine.step(5)
    engine.finish()
    timeline = engine.timeline(stream)
    assert all(delay["request_id"] is None for delay in timeline["delays"])
    for tenant, jobs in prompts.items():
        assert all(0.005 < job.added_s < 0.05 for job in jobs)
        seconds = lost(timeline, "other_prefill", tenant=tenant)
        assert seconds == pytest.approx(sum(job.added_s for job in jobs), rel=0.1)
        blamed = sum(engine.timeline(job)["delayed_others_s"] for job in jobs)
        assert blamed == pytest.approx(seconds)
