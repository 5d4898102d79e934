"""A real node records its run, and the commands, the load and the warning work from that."""

import statistics

import pytest

from inferpulse.companion.planning import slowdown
from tests.cache import own_engine as caching
from tests.cli.running import run_in_process
from tests.planning.own_engine import arrivals, play, start
from tests.support.inside import companion_of
from tests.support.prompts import conversation
from tests.support.waiting import wait_until


def ask(engine, *arguments):
    return run_in_process(*arguments, "--url", engine.node.url)


def times_of(engine, jobs, name):
    return sorted(engine.timeline(job)[name] for job in jobs)


def test_a_plan_predicts_a_load_and_a_flag_that_were_never_run(serve, clock, tmp_path):
    traffic = arrivals(5)
    engine = start(serve, clock, first_token_target=0.5, state_dir=tmp_path)
    play(engine, traffic)
    plans = {
        slots: ask(engine, "plan", "--scale=2.5", f"--set=batch-slots={slots}", "--json").json
        for slots in (4, 6)
    }
    shown = ask(engine, "plan")
    assert shown.code == 0
    assert shown.out.startswith("This node can take ")
    assert "before chat misses its target.\n" in shown.out
    assert run_in_process("plan", "--file", tmp_path).out.split("\n")[0] == shown.out.split("\n")[0]
    for slots, plan in plans.items():
        other = start(serve, clock, slots, first_token_target=0.5, history=False)
        jobs, predicted = play(other, traffic, 2.5), plan["predicted"]
        median = statistics.median_low(times_of(other, jobs, "duration_s"))
        assert predicted["duration_s"]["p50"] == pytest.approx(median, rel=0.05)
        assert predicted["ttft_s"]["p90"] == pytest.approx(
            times_of(other, jobs, "ttft_s")[53], rel=0.1
        )
    assert plans[6]["predicted"]["ttft_s"]["p90"] < 0.7 * plans[4]["predicted"]["ttft_s"]["p90"]


def test_a_larger_cache_gives_back_what_was_evicted(serve, clock):
    node = caching.start(serve, clock, first_token_target=0.1)
    node.pulse.engine.describe(kv_capacity_tokens=caching.CAPACITY, block_size=16)
    for turn in range(1, 12):
        for name in "abc":
            caching.ask(
                node, clock, "agent", conversation(name, turn, system=f"{name} " * 3000, each=16)
            )
    small, large = (
        run_in_process("plan", "--url", node.url, "--json", f"--set=kv-capacity-tokens={size}").json
        for size in ("1x", "2x")
    )
    recorded = small["backtest"]["actual"]["ttft_s"]
    assert small["predicted"]["ttft_s"]["p50"] == pytest.approx(recorded["p50"], rel=0.2)
    assert large["predicted"]["ttft_s"]["p50"] < recorded["p50"] / 2


def test_an_overloaded_node_says_so_and_what_would_help(serve, clock):
    engine = start(serve, clock, 2, first_token_target=0.3)
    node, since = engine.node, clock.unix()
    play(engine, arrivals(9, 50))
    watch = companion_of(node.pulse).planning.load_watch

    def is_replayed():
        watch._thread.join()
        return node.state()["forecast"]

    clock.advance(1)
    forecast = wait_until(is_replayed, 120)
    clock.advance(1)
    assert node.state()["capacity"]["load"] == pytest.approx(forecast["load"], rel=0.25)
    assert node.metric("inferpulse_capacity_load_ratio") == node.state()["capacity"]["load"] > 1.2
    assert forecast["advice"].startswith("Set --batch-slots to ")
    assert f"To help   {forecast['advice']}" in ask(engine, "report", "--since", since).out
    for _ in range(500):
        clock.advance(1)
    assert node.state()["capacity"]["load"] == 0


def test_compare_tells_a_slower_engine_from_a_heavier_load(serve, clock, tmp_path):
    def run(rate, slowed, **settings):
        engine = start(serve, clock, state_dir=tmp_path, **settings)
        play(engine, arrivals(rate, 30, seed=rate), slowed=slowed)
        engine.node.close()
        clock.advance(60)
        return run_in_process("compare", "--file", tmp_path, "--json")

    assert "no run before" in run(4, 1).failed(5)
    heavier, slower = run(12, 1).json, run(6, 1.1, slots=8, max_queue=3).json
    assert (heavier["changed"], set(heavier["verdict"].values())) == ({}, {"same"})
    assert heavier["later"]["mean_batch"] > 1.3 * heavier["earlier"]["mean_batch"]
    assert slower["step_time_ratio"] == pytest.approx({"decode": 1.1, "prefill": 1.1}, abs=0.01)
    assert slower["changed"] == {
        "batch_slots": {"before": 4, "after": 8},
        "max_queue": {"before": None, "after": 3},
    }
    first = heavier["earlier"]
    by_range = run_in_process("compare", f"{first['since']}..{first['until']}", "--file", tmp_path)
    assert by_range.out.startswith(
        "The engine is slower: for the same make-up, decode steps take 1.10"
    )
    assert "The last are" in run_in_process("compare", "nobody", "--file", tmp_path).failed(5)
    notes = run_in_process("plan", "--since=1000000000", "--file", tmp_path, "--json").json["notes"]
    assert "This leaves out 2 earlier runs with another setup." in notes


def test_engine_slower_is_raised_against_the_last_run_and_clears(serve, clock, tmp_path):
    def work(engine, seconds, slowed):
        for _ in range(round(seconds / 0.1 / slowed)):
            engine.step(slowed=slowed)
        return engine.node.state()["node"]["warnings"]

    def begin():
        engine = start(serve, clock, timing=lambda rows: 0.1, state_dir=tmp_path)
        engine.send()
        return engine

    first = begin()
    assert work(first, 45, 1) == work(first, 45, 1.15) == {}
    first.finish()
    first.node.close()
    second = begin()
    work(second, 3, 1.5)
    wait_until(lambda: companion_of(second.node.pulse).planning.slowdown._of_last_run)
    assert "decode steps take 1.50" in work(second, 45, 1.5)[slowdown.KEY]
    assert work(second, 45, 1) == {}
    second.finish()
    second.send()
    assert slowdown.KEY in work(second, 55, 2)
    second.finish()
    clock.advance(slowdown.UNSEEN_S + 20)
    assert second.node.state()["node"]["warnings"] == {}


def test_each_file_has_its_runs_setup(serve, clock, tmp_path):
    engine = start(serve, clock, state_dir=tmp_path, history_max_bytes="1MB")
    for seed in range(4):
        play(engine, arrivals(50, 40, seed))
        engine.node.admin.get("/pulse/runs")
    files = sorted(
        tmp_path.glob("history/requests-*.sqlite"), key=lambda path: path.stat().st_mtime
    )
    assert len(files) > 1
    for path in files:
        found = run_in_process("plan", "--file", path, "--set=max-num-sequences=2")
        assert "plan does not model" in found.err or "has no requests" in found.err


def test_a_node_with_no_steps_or_no_requests_says_so(serve):
    node = serve()
    assert "has no requests" in run_in_process("plan", "--url", node.url).failed(5)
    node.ended(node.post())
    assert "none of the engine's steps" in run_in_process("plan", "--url", node.url).failed(5)
    assert "--scale" in run_in_process("plan", "--url", node.url, "--scale=0").failed(2)
    assert node.state()["capacity"]["load"] is None
