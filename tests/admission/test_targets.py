"""Targets only measure: who met them, who missed, and why."""

import re

import pytest

from tests.cli.running import run_in_process
from tests.support.client import data_of
from tests.support.frames import COMPLETION, DONE, STOP, TOKEN, usage
from tests.support.waiting import wait_until

TARGETS = {"first_token_target": "1s", "token_time_target": "100ms"}


def paced(node, clock, name, first_s, *gaps_s, leaves=False, **options):
    """A stream with those times before its tokens. One that `leaves` does so after the last."""
    waits = [first_s, *gaps_s]
    script = [step for n in range(len(waits)) for step in ({"gate": f"{name}{n}"}, TOKEN)]
    client = node.send_raw(name, script=[*script, STOP, usage(5, len(waits)), DONE], **options)
    for number, seconds in enumerate(waits):
        wait_until(lambda number=number: f"{name}{number}" in node.app.state.waiting)
        assert node.timeline(name)["met_targets"] is None
        clock.advance(seconds)
        if leaves and number == len(waits) - 1:
            client.close()
        else:
            node.open_gate(f"{name}{number}")
    return node.ended(name)


@pytest.mark.parametrize(
    ("times", "leaves", "met", "says"),
    [
        ((0.9, 0.05, 0.14), False, True, None),
        ((1.1, 0.05), False, False, "missed its 1.0 s first-token target, with no delay"),
        ((0.1, 0.01, 0.01, 2), False, False, "0.10 s token-time target, mostly by unexplained"),
        ((0.9,), True, None, None),
        ((0.9, 0.05), True, None, None),
        ((1.1,), True, False, "first-token target"),
        ((0.1, 5), True, False, "token-time target"),
    ],
)
def test_a_stream_is_judged_and_a_leaver_only_if_it_had_missed(
    serve, clock, times, leaves, met, says
):
    node = serve(clock=clock, **TARGETS)
    timeline = paced(node, clock, "one", *times, leaves=leaves)
    assert timeline["met_targets"] is met
    assert data_of(timeline, f"request_{timeline['outcome']}")["met_targets"] is met
    assert says in timeline["explanation"] if says else "missed" not in timeline["explanation"]
    targets = node.state()["targets"]
    assert (targets["met"], targets["missed"]) == (met is True, met is False)


@pytest.mark.parametrize(
    ("answer", "met", "cause"),
    [
        ({"json": COMPLETION}, True, None),
        ({"json": {}, "status": 400}, None, None),
        ({"json": {}, "status": 401}, None, None),
        ({"script": ['data: {"error": {"code": 400}}\n\n']}, None, None),
        ({"json": {}, "status": 429}, False, "refused"),
        ({"json": {}, "status": 500}, False, "failed"),
        ({"script": [TOKEN]}, False, "failed"),
    ],
)
def test_everyone_who_was_owed_an_answer_counts(serve, clock, answer, met, cause):
    node = serve(clock=clock, **TARGETS)
    timeline = node.ended(node.post(**answer))
    assert (timeline["met_targets"], timeline["miss_cause"]) == (met, cause)


def test_with_no_target_nothing_is_judged(serve):
    node = serve()
    assert node.ended(node.post())["met_targets"] is None
    assert node.state()["targets"]["attainment_ratio"] is None
    assert node.metric("inferpulse_target_requests_total") is None


def test_attainment_and_goodput_by_tenant_in_state_metrics_top_and_report(serve, clock, tmp_path):
    tenants = {"batch": {"first_token_target": "1m"}, "chat": {}}
    limits = {
        "max_concurrent": 1,
        "max_queue": 1,
        "queue_timeout": 5,
        "journal_dir": tmp_path / "j",
    }
    node = serve(
        clock=clock, tenant_from="header:x-team", tenants=tenants, first_token_target=1, **limits
    )
    chat = {"x-team": "chat"}
    assert node.metric("inferpulse_target_requests_total", result="missed") == 0
    paced(node, clock, "quick", 0.5, 0.5, request_headers=chat)
    node.send_raw("batch", request_headers={"x-team": "batch"}, before=[{"gate": "go"}])
    node.reached("batch", "request_admitted")
    node.send_raw("queued", request_headers=chat)
    node.reached("queued", "request_queued")
    assert node.post(request_headers=chat).status_code == 429
    clock.advance(9)
    assert node.ended("queued")["miss_cause"] == "admission"
    node.open_gate("go")
    assert node.ended("batch")["met_targets"] is True

    targets = node.state()["targets"]
    assert (targets["attainment_ratio"], targets["goodput_requests_per_s"]) == (0.5, 0.2)
    assert targets["goodput_tokens_per_s"] == 0.5
    assert {miss["cause"] for miss in targets["misses"]} == {"admission", "refused"}
    assert [(row["tenant"], row["met"], row["missed"]) for row in targets["tenants"]] == [
        ("batch", 1, 0),
        ("chat", 1, 2),
    ]
    assert node.metric("inferpulse_target_requests_total", result="met") == 2
    assert node.metric("inferpulse_target_misses_total", cause="admission") == 1
    assert node.metric("inferpulse_goodput_tokens_total") == 5
    by_tenant = "inferpulse_tenant_target_requests_total"
    assert node.metric(by_tenant, with_token=True, tenant="chat", result="missed") == 2
    assert node.metric(by_tenant) is None

    top = run_in_process("top", "--url", node.url).out
    assert re.search(
        r"^Targets +50% of 4 met in the last 10 s, goodput 0\.2/s; missed: ", top, re.M
    )
    assert re.search(r"^ +chat: 33% of 3 met", top, re.M)
    node.close()
    report = run_in_process("report", tmp_path / "j").out
    assert re.search(
        r"^ +1 +2 +33% +0\.10/s +chat +(refused 1, admission 1|admission 1, refused 1)$",
        report,
        re.M,
    )


def test_attainment_in_the_state_is_of_the_last_five_minutes(serve, clock):
    node = serve(clock=clock, **TARGETS)
    node.ended(node.post(json={}, status=500))
    assert node.state()["targets"]["attainment_ratio"] == 0
    clock.advance(320)
    node.ended(node.post())
    assert node.state()["targets"]["attainment_ratio"] == 1
