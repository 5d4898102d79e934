"""GPU time and energy, by request and by tenant."""

import os

import pytest

import inferpulse
from tests.support.step_times import TIMINGS
from tests.support.waiting import wait_until


@pytest.mark.parametrize("timing", TIMINGS.values(), ids=TIMINGS)
def test_shares_add_up_to_the_busy_time_with_cancelled_work_and_idle_spells(
    start_engine, clock, timing
):
    engine, jobs = start_engine(timing=timing), []
    for _ in range(2):
        jobs += [engine.send(300, 80, "chat"), engine.send(300, 10_000, "leaver")]
        engine.step(30)
        jobs.append(engine.send(20_000, 3, "batch"))
        engine.step(20)
        engine.leave(jobs[-2])
        engine.run_until_done(jobs[-1], jobs[-3])
        clock.advance(60)
    node, timelines = engine.node, [engine.timeline(job) for job in jobs]
    assert sum(timeline["gpu_seconds"] for timeline in timelines) == pytest.approx(engine.busy_s)
    assert node.metric("inferpulse_engine_busy_time_seconds_total") == pytest.approx(engine.busy_s)
    usage = node.usage()
    assert set(usage) == {"batch", "chat", "leaver"}
    assert list(usage) == sorted(usage, key=lambda tenant: -usage[tenant]["gpu_seconds"])
    for tenant, row in usage.items():
        own = [timeline for timeline in timelines if timeline["tenant"] == tenant]
        assert row == {
            "tenant": tenant,
            "requests": 2,
            "input_tokens": sum(timeline["input_tokens"] for timeline in own),
            "output_tokens": sum(timeline["output_tokens"] for timeline in own),
            "cached_tokens": None,
            "gpu_seconds": pytest.approx(
                sum(timeline["gpu_seconds"] for timeline in own), abs=1e-6
            ),
            "energy_joules": None,
            "uncounted_requests": 0,
        }
        metric = "inferpulse_tenant_gpu_time_seconds_total"
        assert node.metric(metric, with_token=True, tenant=tenant) == pytest.approx(
            row["gpu_seconds"], abs=1e-6
        )
    assert usage["batch"]["gpu_seconds"] == pytest.approx(
        jobs[2].added_s + jobs[5].added_s, rel=0.06
    )
    filtered = node.admin.get("/pulse/usage?tenant=chat").json()
    assert filtered == {"tenants": [usage["chat"]]}


def test_a_long_context_costs_more_than_a_short_one_for_the_same_tokens(start_engine):
    def timing(rows):
        return 0.002 + sum(1e-5 * new + 1e-6 * context for new, context, _ in rows)

    engine = start_engine(timing=timing, budget=100_000)
    for size in (100, 3_000, 10_000, 30_000):
        engine.run_until_done(engine.send(size, 300))
    short, long = engine.send(100), engine.send(20_000)
    engine.step(10)
    before = [engine.timeline(job)["gpu_seconds"] for job in (short, long)]
    engine.step(100)
    after = [engine.timeline(job)["gpu_seconds"] for job in (short, long)]
    assert after[0] - before[0] == pytest.approx(100 * (0.001 + 160e-6), rel=0.25)
    assert after[1] - before[1] == pytest.approx(100 * (0.001 + 20_060e-6), rel=0.05)


def test_work_that_no_request_owns_has_a_row_with_no_tenant(start_engine, clock):
    engine = start_engine()
    clock.advance(1)
    engine.node.pulse.engine.step(batch=[(inferpulse.Request(), 1, 5)], durations=[0.5])
    assert engine.node.usage()[None]["gpu_seconds"] == pytest.approx(0.5)


def test_energy_is_shared_as_time_is_and_idle_is_kept_apart(fake_driver, start_engine, clock):
    fake_driver.set(cards=1)
    engine = start_engine(gpu_interval=0.1, timing=lambda rows: 0.1)
    node, gpu = engine.node, fake_driver.gpus[0]

    def use(joules):
        gpu.energy_mj += joules * 1000
        total = gpu.energy_mj / 1000
        wait_until(lambda: [d["energy_joules"] for d in node.state()["devices"]] == [total])
        node.usage()

    use(0)
    clock.advance(10)
    use(1_000)
    long, short = engine.send(1, 50, "long"), engine.send(1, 20, "short")
    engine.run_until_done(long, short)
    clock.advance(5)
    use(5 * 600 + 5 * 100)
    clock.advance(2)
    assert engine.timeline(short)["energy_joules"] == pytest.approx(1 * 600, rel=0.02)
    assert engine.timeline(long)["energy_joules"] == pytest.approx(4 * 600, rel=0.02)
    charged = sum(row["energy_joules"] for row in node.usage().values())
    idle = node.metric("inferpulse_idle_energy_joules_total")
    assert (idle, charged + idle) == (pytest.approx(1_500), pytest.approx(4_500))


@pytest.mark.parametrize(
    "whose", ["its own", "its own, of several cards", "a neighbour's too", "one host's of two"]
)
def test_energy_is_unknown_unless_the_counters_measure_the_whole_engine_and_nothing_else(
    fake_driver, start_engine, clock, whose
):
    cards = fake_driver.gpus[: 2 if "several" in whose else 1]
    fake_driver.set(cards=len(cards))
    gpu = cards[0]
    holders = {os.getpid(): 2**30} | ({os.getppid(): 2**30} if "neighbour" in whose else {})
    gpu.memory_used = sum(holders.values())
    gpu.run(holders)
    engine = start_engine(gpu_interval=0.1, timing=lambda rows: 0.1)
    node = engine.node
    if "two" in whose:
        node.pulse.engine.set_devices(["0"], total=2)

    def use(joules):
        for card in cards:
            card.energy_mj += joules * 1000
        totals = [card.energy_mj / 1000 for card in cards]
        wait_until(lambda: [d["energy_joules"] for d in node.state()["devices"]] == totals)
        node.usage()

    use(0)
    job = engine.send(1, 20, "chat")
    engine.run_until_done(job)
    use(1_000)
    clock.advance(2)
    for joules in (engine.timeline(job)["energy_joules"], node.usage()["chat"]["energy_joules"]):
        assert joules == (pytest.approx(1_000, rel=0.1) if "own" in whose else None)
