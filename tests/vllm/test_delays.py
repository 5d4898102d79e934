"""Who slowed whom, under the real scheduler. The tests share one server."""

import pytest
from prometheus_client import parser
from prometheus_client.openmetrics import parser as strict_parser

from tests.support.client import lost
from tests.support.engine_server import MODEL
from tests.support.interference import (
    Call,
    assert_blamed,
    leave_idle_and_clean,
    streaming,
)
from tests.support.servers import BIN
from tests.support.vllm_server import LONG_CONTEXT, LONG_CONTEXT_ENV, VllmServer
from tests.support.waiting import wait_until

SLOTS = 6
KV_TOKENS = 33_024


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    command = [BIN / "inferpulse", "serve", MODEL, *LONG_CONTEXT, "--max-num-seqs", SLOTS]
    command += ["--num-gpu-blocks-override", KV_TOKENS // 16, "--scheduling-policy", "priority"]
    folder = tmp_path_factory.mktemp("delays")
    options = {"env": LONG_CONTEXT_ENV, "preloaded": True, "tenant_from": "header:x-team"}
    with VllmServer(command, folder, **options) as server:
        yield server.start()


@pytest.fixture(autouse=True)
def _idle_and_clean_afterwards(server):
    yield
    leave_idle_and_clean(server)


def test_four_streams_name_the_long_prompt_and_no_client_learns_of_another(server):
    streams = streaming(server, 4)
    long = Call(server, "batch", 28_000, 1)
    culprit = long.ended()
    running = [stream.wait_for_tokens(5).timeline for stream in streams]
    ended = [stream.leave() for stream in streams]
    seconds = [assert_blamed(timeline, long, server.worker) for timeline in running + ended]
    for timeline in ended:
        assert f"28,000-token prompt of {culprit['id']}, tenant batch" in timeline["explanation"]
        assert "--long-prefill-token-threshold (now off)" in timeline["advice"]
        assert "--max-num-batched-tokens (now 8192)" in timeline["advice"]
    assert long.timeline["delayed_others_s"] == pytest.approx(sum(seconds[4:]))
    assert long.timeline["gpu_seconds"] > 0.85 * seconds[0]
    scraped = server.http.get(
        "/metrics", headers={"accept": "application/openmetrics-text"}
    ).content
    for seen in (scraped, *(stream.received for stream in streams)):
        assert culprit["id"].encode() not in seen
        assert b'"batch"' not in seen
    assert not any(timeline["id"].encode() in long.received for timeline in ended)


@pytest.mark.parametrize("prompt", [20, 2_000])
def test_a_pause_is_not_blamed_on_the_request_that_arrived_then(server, prompt):
    (stream,) = streaming(server, 1)
    Call(server, "batch", prompt, 1).ended()
    server.worker.write("pause_with_prompt", 1.5)
    arrival = Call(server, "batch", prompt, 1).ended()
    timeline = stream.wait_for_tokens(5).leave()
    assert lost(timeline, "engine_pause", request_id=None) >= 1.3
    assert server.timeline(arrival["id"])["delayed_others_s"] < 0.3


def test_a_hang_shows_while_it_lasts_for_a_request_that_the_engine_has_not_yet_taken(server):
    (stream,) = streaming(server, 1)
    with server.worker.frozen():
        wait_until(lambda: lost(stream.timeline, "engine_pause") > 0.7)
        late = Call(server, "chat", output=1)
        wait_until(lambda: lost(late.timeline, "engine_pause") > 0.3)
    assert lost(late.ended(), "engine_pause") > 0.2
    stream.leave()


def test_a_preempted_request_loses_that_time_once_and_its_second_prefill_is_blamed(server):
    room = KV_TOKENS // 2 - 500
    keeper = Call(server, "chat", room, 2_000, priority=0).wait_for_tokens(1)
    loser = Call(server, "batch", room, 2_000, priority=1)
    server.reached(loser.name, "cache_trim")
    keeper.wait_for_tokens(100)
    small = Call(server, "chat", priority=-1).wait_for_tokens(5)
    keeper.leave()
    server.reached(loser.name, "request_resumed")
    timeline, bystander = loser.leave(), small.wait_for_tokens(5).leave()
    phases = [phase["duration_s"] for phase in timeline["phases"] if phase["name"] == "preempted"]
    assert lost(timeline, "preempted") == pytest.approx(sum(phases))
    assert sum(delay["seconds"] for delay in timeline["delays"]) < timeline["duration_s"]
    assert "--gpu-memory-utilization" in timeline["advice"]
    assert lost(bystander, "other_prefill", request_id=timeline["id"]) > 0.3


def test_several_choices_lose_their_time_once_and_are_all_charged(server):
    one, three = streaming(server, 1)[0], streaming(server, 1, n=3)[0]
    long = Call(server, "batch", 28_000, 1)
    long.ended()
    before = [call.timeline["gpu_seconds"] for call in (one, three)]
    one.wait_for_tokens(300)
    timelines = one.leave(), three.leave()
    assert len({round(assert_blamed(found, long, server.worker), 6) for found in timelines}) == 1
    used = [
        found["gpu_seconds"] - seconds for found, seconds in zip(timelines, before, strict=True)
    ]
    assert 2 < used[1] / used[0] < 5


def test_a_scrape_with_the_token_has_exemplars_and_every_series_of_vllms(server):
    def series(families):
        samples = (sample for family in families for sample in family.samples)
        return {(s.name, frozenset(s.labels.items())): s for s in samples}

    timeline = Call(server, "chat", output=3).ended()
    plain = series(parser.text_string_to_metric_families(server.http.get("/metrics").text))
    scrape = server.admin.get("/metrics", headers={"accept": "application/openmetrics-text"})
    private = series(strict_parser.text_string_to_metric_families(scrape.text))
    assert {key for key in plain if key[0].startswith("vllm:")} < private.keys()
    assert timeline["id"] in [
        s.exemplar.labels["request_id"] for s in private.values() if s.exemplar
    ]


def test_every_step_was_logged_and_its_time_charged_to_someone(server):
    Call(server, "chat", output=3).ended()
    usage, steps = server.usage(), server.worker.true_steps()
    logged = server.state()["steps"]
    assert (logged["logged"], logged["losses"]) == (len(steps), 0)
    assert sum(row["gpu_seconds"] for row in usage.values()) == pytest.approx(logged["busy_s"])
    assert logged["busy_s"] >= sum(step.end - step.start for step in steps)
    events = server.admin.get("/pulse/trace").json()["traceEvents"]
    traced = [event["args"] for event in events if event.get("cat") == "step"]
    assert [(one["tokens"], one["sequences"], one["decode_context"]) for one in traced] == [
        (
            sum(new for new, _, _ in step.rows.values()),
            len(step.rows),
            sum(context for _, context, is_prefill in step.rows.values() if not is_prefill),
        )
        for step in steps[-len(traced) :]
    ]
