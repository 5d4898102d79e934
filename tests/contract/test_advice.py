"""Advice is given only for a delay that mattered, and following it shrinks that delay.

Each load runs on the shared server, and again on one that was started as its advice says. A start
is slow, so such a server follows several pieces, none of which bears on another's load.
"""

import itertools
import json
import re
import time

import pytest

from tests.cli.running import run_in_process
from tests.contract.engines import SLOTS
from tests.support.client import lost
from tests.support.engine_server import MODEL
from tests.support.interference import Call, streaming
from tests.support.step_times import card
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("_idle_and_clean_afterwards")
_salts = itertools.count(5000)
_STEP = re.compile(r"(set|raise|lower) (--[\w-]+) \(now (\w+)\)(?:, for example to (\d+))?", re.I)


def launch(engine, folder, max_concurrent=1, **options):
    tenants = {
        "hurried": {"first_token_target": 0.5},
        "patient": {"first_token_target": 600},
        "capped": {"max_concurrent": max_concurrent},
    }
    settings = {"tenant_from": "header:x-team", "tenants": json.dumps(tenants), "max_queue": 8}
    return engine.launch(folder, **settings, **options)


@pytest.fixture(scope="module")
def server(engine, tmp_path_factory):
    with launch(engine, tmp_path_factory.mktemp(engine.name)) as server:
        yield server.start()


def flags_of(advice):
    """For each way that it offers, the flags that follow it."""

    def follow(verb, flag, now, example):
        if verb.lower() == "set":
            return [flag, example] if example else [flag]
        return [flag, int(now) * 2 if verb.lower() == "raise" else int(now) // 16]

    ways = (_STEP.findall(way) for way in advice.split(", or "))
    return [[word for step in way for word in follow(*step)] for way in ways if way]


def overview(server, since, *options):
    shown = run_in_process("explain", "--url", server.url, "--since", since, *options, "--json")
    return shown.json["overview"]


def stall(server):
    """A stream beside a long prompt. Gives its timeline, and its longest wait for a token in the
    device's scripted time, to which a busy machine adds nothing."""
    (stream,) = streaming(server, 1)
    Call(server, "batch", 28_000, 1).ended()
    timeline, own = stream.wait_for_tokens(5).leave(), stream.true_steps(server.worker)
    ends, waits = {step.end for step in own}, [0]
    for step in server.worker.true_steps():
        if own[0].end < step.end <= own[-1].end:
            waits[-1] += card(list(step.rows.values()))
            waits += [0] * (step.end in ends)
    return timeline, max(waits)


def wait_behind(holders, cause, *waiters):
    """The holders stay until each waiter has had its answer, or has lost a second to that cause.
    So a wait that only changes its name fails."""
    for one in waiters:
        wait_until(lambda one=one: one.timeline["outcome"] or lost(one.timeline, cause) > 1, 30)
    assert [holder.leave()["outcome"] for holder in holders] == ["cancelled"] * len(holders)
    return [one.ended() for one in waiters]


def fill_batch(server, tenants=("chat",)):
    holders = streaming(server, SLOTS)
    return wait_behind(holders, "batch_full", *(Call(server, one, 2000, 1) for one in tenants))


def fill_cache(server):
    holders = streaming(server, 1, prompt=18_000, output=14_000)
    return wait_behind(holders, "kv_full", Call(server, "chat", 15_500, 1))[0]


def fill_tenants_slots(server):
    holders = streaming(server, 1, "capped")
    return wait_behind(holders, "admission", Call(server, "capped", output=1))[0]


def outgrow_cache(server):
    calls = [Call(server, "chat", 16_300, 500) for _ in range(2)]
    return max((call.ended() for call in calls), key=lambda one: lost(one, "preempted"))


def evict(server):
    prompts = [[next(_salts)] + [100] * (length - 1) for length in (24_000, 30_000)]
    for prompt in (*prompts, prompts[0]):
        answer = server.post("/v1/completions", model=MODEL, prompt=prompt, max_tokens=1)
    return server.ended(answer)


@pytest.mark.python_front_end
def test_more_room_ends_evictions_preemptions_and_waits_for_it(engine, server, tmp_path):
    loads = {"cache_evicted": evict, "kv_full": fill_cache, "preempted": outgrow_cache}
    since = time.time()
    for cause, load in loads.items():
        timeline = load(server)
        assert timeline["delays"][0]["cause"] == cause
        assert timeline["advice"].startswith("Give the KV cache more room")
    shown = run_in_process("cache", "--url", server.url, "--since", since).out
    enough = re.search(r"([\d,]+) tokens, [\d.]+ times the cache, would be enough", shown)[1]
    # The flags that it names size a card's cache. On the CPU the size is given in tokens.
    with launch(engine, tmp_path, kv_tokens=int(enough.replace(",", ""))) as after:
        after.start()
        for load in loads.values():
            timeline = load(after)
            assert [lost(timeline, cause) for cause in loads] == [0, 0, 0]
            assert timeline["preemptions"] == timeline["cache"]["evicted"] == 0


@pytest.mark.python_front_end
def test_smaller_chunks_and_more_slots_end_a_stall_and_the_waits(engine, server, tmp_path):
    stream, stall_s = stall(server)
    (waiter,), capped = fill_batch(server), fill_tenants_slots(server)
    assert min(lost(waiter, "batch_full"), lost(capped, "admission")) > 1
    assert capped["advice"].startswith("Raise this tenant's max_concurrent")
    (more_slots,) = flags_of(waiter["advice"])
    for number, smaller_chunks in enumerate(flags_of(stream["advice"])):
        (folder := tmp_path / str(number)).mkdir()
        with launch(engine, folder, 2, flags=[*smaller_chunks, *more_slots]) as after:
            assert stall(after.start())[1] < stall_s / 5
            assert lost(*fill_batch(after), "batch_full") == 0
            assert lost(fill_tenants_slots(after), "admission") == 0


def test_an_overload_gets_the_slots_flag_unless_its_targets_were_met(engine, server):
    since = time.time()
    stall(server)  # so that there is other advice to give
    *_, patient = waiters = fill_batch(server, ["chat", "hurried"] * 3 + ["patient"])
    assert all(lost(waiter, "batch_full") > 1 for waiter in waiters)
    for options in ((), ("--tenant", "hurried"), ("--tenant", "chat")):
        advice = overview(server, since, *options)["advice"]
        assert flags_of(advice) == [[engine.slots_flag, 2 * SLOTS]]
    assert "other_prefill" in [one["cause"] for one in overview(server, since)["causes"]]
    assert (patient["met_targets"], patient["advice"]) == (True, None)
    assert overview(server, since, "--tenant", "patient")["advice"] is None


def test_a_loss_of_one_percent_gets_no_advice(server):
    """The range loses 1%, and the long stream under 5%. Only the brief stream has advice."""
    since = time.time()
    long, brief = streaming(server, 2)
    Call(server, "batch", 7000, 1).ended()
    assert brief.leave()["advice"]
    calls = [long, *streaming(server, SLOTS - 1)]

    def share_lost(*calls):
        found = [call.timeline for call in calls]
        lost_s = sum(lost(one, "other_prefill") for one in found)
        return lost_s / sum(one["duration_s"] for one in found)

    wait_until(lambda: share_lost(brief, *calls) < 0.014 and share_lost(long) < 0.04, 60)
    timeline, *_ = (call.leave() for call in calls)
    found = overview(server, since)
    assert lost(timeline, "other_prefill") > 0.1
    for one, losses in ((timeline, timeline["delays"]), (found, found["causes"])):
        # A busy machine can add a loss that does matter.
        other_s = sum(loss["seconds"] for loss in losses if loss["cause"] != "other_prefill")
        assert one["advice"] is None or other_s >= 0.05 * one["duration_s"]
