"""What a plan makes of a recording. The truth is the simulated node with the formula itself."""

import dataclasses
import gc

import pytest
from msgspec.structs import replace

from inferpulse.companion.store.query.selection import Selection
from inferpulse.schema.runs import Demand, RecordedRun, Setup
from inferpulse_app.planning.plan import Question, make_plan
from inferpulse_app.planning.prefixes import PrefixTree
from inferpulse_app.planning.variant import BadChange, Variant
from inferpulse_app.simulation.engine import EngineShape
from inferpulse_app.simulation.job import Job
from inferpulse_app.sources.runs import _busiest
from inferpulse_app.views.plan import plan_lines
from tests.planning.recording import START, poisson, really, record, true_limit
from tests.support.step_times import TIMINGS, card

SHAPE, TARGET = EngineShape(16, 200_000), {"first_token_target": 0.5}


def plan(run, *changes, **question):
    answer = make_plan([run], Question(changes=changes, **question), lambda _: None)
    assert next(plan_lines(answer, changes)).plain.endswith(".")
    return answer


def says(answer, text):
    return any(text in note for note in answer["notes"])


@pytest.mark.parametrize("timing", TIMINGS.values())
def test_the_limit_is_found_from_under_half_of_it(timing):
    traffic = poisson(1, 500)
    true = true_limit(traffic, SHAPE, timing, **TARGET)
    found = plan(record(traffic, SHAPE, timing, 0.45 * true, **TARGET))["max_scale"]
    assert found["estimate"] == pytest.approx(1 / 0.45, rel=0.1)
    assert 1.5 < found["low"] <= 1 / 0.45 <= found["high"] < 3


def test_refused_requests_are_part_of_the_demand():
    traffic = poisson(15, 600)
    run = record(traffic, SHAPE, card, max_concurrent=6, **TARGET)
    recorded, unlimited = plan(run), plan(run, "max_concurrent=off")["predicted"]
    refused = recorded["backtest"]["actual"]["refused"]
    assert recorded["predicted"]["refused"] == pytest.approx(refused, rel=0.15)
    assert refused > 150
    assert recorded["suggestions"][0]["name"] == "max_concurrent"
    true = really(traffic, SHAPE, card, 1, **TARGET).percentile("duration_s", 50)
    assert (unlimited["requests"], unlimited["refused"]) == (600, 0)
    assert unlimited["duration_s"]["p50"] == pytest.approx(true, rel=0.1)


def test_clients_that_left_are_part_of_the_demand():
    traffic = [
        (at, dataclasses.replace(ask, patience_s=0.5 if number % 2 else None))
        for number, (at, ask) in enumerate(poisson(12, 400))
    ]
    run = record(traffic, SHAPE, card, **TARGET)
    stayed = replace(run, requests=[one for one in run.requests if one.outcome == "completed"])
    assert len(stayed.requests) < 300
    assert plan(run)["max_scale"]["estimate"] < 0.85 * plan(stayed)["max_scale"]["estimate"]


def test_replicas_spread_the_load():
    run = record(poisson(10, 900), SHAPE, card, **TARGET)
    one, three = (plan(run, replicas=count)["max_scale"]["estimate"] for count in (1, 3))
    assert 2.8 < three / one < 4.5


def test_a_suggestion_has_the_effect_that_it_predicts():
    traffic = poisson(25, 600)
    best, *_, last = plan(record(traffic, SHAPE, card, **TARGET))["suggestions"]
    assert (best["name"], last["name"]) == ("max-num-seqs", "replicas")
    true = really(traffic, SHAPE._replace(slots=best["value"]), card, 1, **TARGET).attainment
    assert best["before"]["attainment"] < 0.8 < true
    assert best["predicted"]["attainment"] == pytest.approx(true, abs=0.02)


def test_speculation_is_learnt_from_the_steps():
    shape, traffic = SHAPE._replace(tokens_per_step=4, kept_share=0.6), poisson(10, 300)
    predicted = plan(record(traffic, shape, card, **TARGET), scale=2)["predicted"]
    true = really(traffic, shape, card, 2, **TARGET).percentile("duration_s", 50)
    assert predicted["duration_s"]["p50"] == pytest.approx(true, rel=0.05)


def test_a_bad_backtest_withholds_the_answer():
    run = record(poisson(5, 200), SHAPE, card, **TARGET)
    run.requests = [replace(one, duration_s=2 * one.duration_s) for one in run.requests]
    answer = plan(run)
    assert (answer["predicted"], answer["max_scale"]["estimate"]) == (None, None)
    assert answer["withheld"]
    assert says(answer, "median total time is far off")


def test_requests_that_no_replay_could_end_as_they_did_are_not_held_against_it():
    run = record(poisson(5, 200), SHAPE, card, **TARGET)
    run.requests[150:] = [
        replace(one, outcome=outcome, reason="draining", met_targets=False)
        for one, outcome in zip(run.requests[150:], ["unfinished", "rejected"] * 25, strict=True)
    ]
    answer = plan(run)
    assert (answer["backtest"]["actual"]["requests"], answer["predicted"]["requests"]) == (150, 200)
    assert answer["max_scale"]["low"] > 1


def test_with_no_range_it_takes_the_busiest_hour_and_never_too_many_requests():
    def chosen(counts, **wanted):
        traffic = [(START + 900 * n, START + 900 * n + 899, c) for n, c in counts.items()]
        run = RecordedRun(node="a", node_id="a", traffic=traffic)
        found = _busiest([run], Selection(**wanted))
        return (found.since - START) / 900, (found.until - START) / 900

    day = dict.fromkeys(range(1000, 1096), 600)
    assert chosen({0: 10**5, **day, **dict.fromkeys(range(1040, 1044), 900)}) == (1040, 1044)
    assert chosen(dict.fromkeys(range(8), 300)) == (0, 8)
    assert chosen({**day, 1050: 90_000}, since=START) == (1050, 1062)
    assert chosen({7: 200_000}) == (7, 7.25)


def test_little_history_and_much_extrapolation_withhold_the_limit():
    few = plan(record(poisson(5, 20), SHAPE, card, **TARGET))
    quiet = plan(record(poisson(0.01, 100), SHAPE._replace(slots=256), card, **TARGET), scale=1000)
    assert (few["max_scale"]["estimate"], quiet["max_scale"]["estimate"]) == (None, None)
    assert says(few, "too little history")
    assert says(quiet, "too far beyond")
    assert quiet["extrapolated"] > 0.8 > few["extrapolated"]


def test_a_flag_that_the_model_lacks_widens_the_range():
    run = record(poisson(8, 300), SHAPE, card, **TARGET)
    plain = plan(run)["max_scale"]
    run.setup.flags["scheduling-policy"] = "priority"
    answer = plan(run)
    assert says(answer, "lacks --scheduling-policy priority")
    assert answer["max_scale"]["low"] < 0.9 * plain["low"]


def test_targets_that_no_load_meets_and_no_targets():
    run = record(poisson(5, 100), SHAPE, card)
    assert says(plan(run), "No request had a target")
    assert plan(run, "tenants.chat.first-token-target=500ms")["max_scale"]["estimate"] > 2
    hopeless = plan(run, "first_token_target=10ms")
    assert hopeless["max_scale"]["estimate"] == 0
    assert says(hopeless, "Even alone on an idle node")


def test_a_cache_that_differs_by_a_few_blocks_is_no_change():
    first, again, larger = (Setup(sizes={"kv_capacity_tokens": n}) for n in (9000, 9016, 12_000))
    assert first.changes_to(again) == {}
    assert first.changes_to(larger) == {"kv_capacity_tokens": (9000, 12_000)}


def variant(engine="vllm"):
    sizes = {"batch_slots": 16, "kv_capacity_tokens": 8000, "block_size": 16, "step_tokens": 512}
    return Variant.recorded(Setup(engine=engine, sizes=sizes), 2)


@pytest.mark.parametrize(
    ("engine", "typed", "field", "value"),
    [
        ("vllm", " --max_num_seqs = '64' ", "slots", 64),
        ("vllm", "--MAX-NUM-SEQS 2x", "slots", 16),
        ("vllm", "max-num-batched-tokens=8K", "step_tokens", 8192),
        ("vllm", "num-gpu-blocks-override=1,000", "kv_tokens", 16_000),
        ("vllm", "kv_capacity_tokens=1.5m", "kv_tokens", 750_000),
        ("vllm", "long-prefill-token-threshold=0", "chunk_tokens", None),
        ("vllm", "--no-enable-prefix-caching", "caches_prefixes", False),
        ("sglang", "max-running-requests=64", "slots", 32),
        ("sglang", "--enable-mixed-chunk", "mixes_prompts", True),
        ("sglang", "disable-radix-cache=true", "caches_prefixes", False),
    ],
)
def test_a_flag_as_people_type_it(engine, typed, field, value):
    assert getattr(variant(engine).changed(typed).shape, field) == value


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("tensor-parallel-size=2", "does not model 'tensor-parallel-size' on vllm"),
        ("max-num-seq=2", "Did you mean max-num-seqs"),
        ("max-num-seqs=0", "Bad value '0' for max-num-seqs"),
        ("max-num-seqs=1.5", "a whole number"),
        ("kv-cache-memory-bytes=1G", "did not size the run's cache"),
        ("admission=clever", "one of fixed, adaptive"),
        ("tenants.chat.prio=high", "unknown field 'prio'"),
    ],
)
def test_a_change_that_cannot_be_modelled_is_refused_by_name(typed, message):
    with pytest.raises(BadChange, match=message):
        variant().changed(typed)


def test_prompts_share_blocks_as_far_as_they_shared_tokens():
    tree = PrefixTree(16, 10_000)
    prompts = [
        tree.add(0, Demand(lookup=10, shared=((5, 320),)), 1000, 320),
        tree.add(0, Demand(lookup=11, shared=((1, 1104),)), 1500, 1104),
        tree.add(0, Demand(lookup=12, shared=((1, 160),)), 700, 0),
        tree.add(1, Demand(lookup=13, shared=((1, 160),)), 700, 0),
    ]
    tree.build()
    first, follower, cousin, of_another_run = map(tree.blocks_of, prompts)

    def tokens(blocks):
        return sum(size for _, size in blocks)

    assert [tokens(one.blocks) for one in (first, follower, cousin)] == [1000, 1500, 700]
    assert (tokens(first.blocks[: first.warm_blocks]), follower.warm_blocks) == (320, 0)
    assert tokens({*first.blocks, *first.answer_blocks} & {*follower.blocks}) == 1104
    assert tokens({*first.blocks} & {*cousin.blocks}) == 160
    assert not {*first.blocks} & {*of_another_run.blocks}


def test_a_plan_keeps_none_of_its_replays():
    def count_jobs():
        gc.collect()
        return sum(type(one) is Job for one in gc.get_objects())

    run, before = record(poisson(8, 50), SHAPE, card, max_concurrent=8, **TARGET), count_jobs()
    plan(run)
    assert count_jobs() <= before
