"""What every engine reports while it serves. The tests share a server, and the last stops it."""

import concurrent.futures
import itertools

import openai
import pytest

from tests.contract.engines import CONTEXT, ENGINE_SECRET, KV_TOKENS, SLOTS, STEP_TOKENS
from tests.support.client import data_of, ending, events_of, in_order, kinds, lost
from tests.support.engine_server import HELLO, MODEL
from tests.support.interference import Call, assert_blamed, streaming
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("_idle_and_clean_afterwards")
COMPLETIONS = "/v1/completions"
_salts = itertools.count(1000)


@pytest.fixture(scope="module")
def server(engine, tmp_path_factory):
    settings = {"stall_timeout": 3, "progress_interval": 0, "drain_notice": 2, "drain_timeout": 60}
    folder = tmp_path_factory.mktemp(engine.name)
    with engine.launch(folder, tenant_from="header:x-team", **settings) as server:
        yield server.start()


def prompt(length):
    """It shares no prefix with any other."""
    return [next(_salts)] + [100] * (length - 1)


def complete(server, **body):
    return server.post(COMPLETIONS, model=MODEL, **body)


def generated(timeline):
    """From the engine's events, which owe nothing to the response's `usage`."""
    events = events_of(timeline, "generation_completed")
    assert {event["source"] for event in events} == {"engine"}
    return sum(event["data"]["output_tokens"] for event in events)


@pytest.mark.engine_alone
def test_start_up_is_on_record_and_nothing_else_has_happened(engine, server):
    stages = ("backend_initialization", "kv_cache_initialization")
    expected = [f"{stage}_{end}" for stage in stages for end in ("started", "completed")]
    server.events.wait_for("available_model_set_changed", models=[MODEL])
    server.events.wait_for("node_accepting_requests")
    assert in_order(["node_starting", *expected, "node_accepting_requests"], server.events.kinds())
    state = server.state()
    described = {key: state["engine"][key] for key in ("name", "hooks", "batch_slots")}
    assert described == {"name": engine.name, "hooks": "scheduler", "batch_slots": SLOTS}
    assert state["engine"]["kv_capacity_tokens"] == pytest.approx(KV_TOKENS, abs=16)
    assert state["companion"]["placement"] == "process"
    unwanted = {"event_schema_incompatibility", "node_unavailable", "request_received"}
    assert not unwanted & set(server.events.kinds())
    assert not state["node"]["fallbacks"].keys() & {"engine_hooks", "step_log", "signals"}


@pytest.mark.engine_alone
def test_a_run_records_its_flags_and_no_secret(engine, server):
    (run,) = server.admin.get("/pulse/runs").json()["runs"]
    setup = run["setup"]
    assert setup["flags"][engine.slots_flag[2:]] == setup["sizes"]["batch_slots"] == SLOTS
    assert setup["flags"][engine.step_tokens_flag[2:]] == setup["sizes"]["step_tokens"]
    assert setup["versions"][engine.name] == server.state()["engine"]["version"]
    assert setup["flags"]["dtype"].isalnum()
    assert "port" not in setup["flags"]
    saved = b"".join(path.read_bytes() for path in server.state_dir.glob("history/*.sqlite"))
    assert (b"batch_slots" in saved, ENGINE_SECRET.encode() in saved) == (True, False)


@pytest.mark.engine_alone
def test_a_stream_gives_its_events_in_order_and_counts_equal_to_usage(server):
    *_, last = server.chat(stream=True, stream_options={"include_usage": True}, max_tokens=9)
    timeline = server.ended(last.id)
    optional = ("prefill_progress", "generation_progress", "cache_record_completed")
    assert [kind for kind in kinds(timeline) if kind not in optional] == [
        *("request_received", "request_admitted", "prompt_processing_started"),
        *("tokenization_completed", "request_queued", "request_execution_started"),
        *("prefill_started", "cache_lookup_miss", "prompt_cache_restore_miss", "prefill_completed"),
        *("generation_started", "first_token_produced", "generation_completed"),
        "request_completed",
    ]
    assert data_of(timeline, "tokenization_completed")["prompt_tokens"] == last.usage.prompt_tokens
    assert generated(timeline) == last.usage.completion_tokens == 9


@pytest.mark.engine_alone
def test_a_request_that_does_not_stream_has_a_live_first_token(server):
    with server.worker.frozen(after_steps=6):
        server.send_raw("whole", COMPLETIONS, model=MODEL, prompt=prompt(20), max_tokens=120)
        assert server.reached("whole", "first_token_produced")["outcome"] is None
    assert generated(server.ended("whole")) == 120


@pytest.mark.engine_alone
def test_each_prefill_chunk_is_seen_while_the_request_runs(server):
    with server.worker.frozen(after_steps=3):
        server.send_raw("chunked", COMPLETIONS, model=MODEL, prompt=prompt(30_000), max_tokens=2)
        live = server.reached("chunked", "prefill_progress")
        assert (live["outcome"], live["phases"][-1]["name"]) == (None, "prefill")
    chunks = events_of(server.ended("chunked"), "prefill_progress")
    assert [event["data"]["computed_tokens"] / STEP_TOKENS for event in chunks] == [1, 2, 3]


@pytest.mark.engine_alone
def test_a_repeated_prompt_is_a_cache_hit_until_the_cache_is_reset(engine, server):
    ask = {"prompt": prompt(321), "max_tokens": 1}
    _, again = complete(server, **ask), complete(server, **ask)
    timeline = server.ended(again)
    cached = again.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert data_of(timeline, "prompt_cache_restore_hit")["cached_tokens"] == cached == 320
    assert {"cache_lookup_hit", "prefix_restored"} <= set(kinds(timeline))
    longer = complete(server, prompt=ask["prompt"] + [101] * 200, max_tokens=1)
    assert "cache_lookup_partial" in kinds(server.ended(longer))
    wait_until(server.is_idle)
    engine.reset_cache(server).raise_for_status()
    server.events.wait_for("cache_reset")
    assert "cache_lookup_miss" in kinds(server.ended(complete(server, **ask)))


def test_a_stop_string_is_a_success_and_is_not_recorded(server):
    answer = complete(server, prompt="Hi", stop=["seven", "zebra"], max_tokens=30)
    timeline = server.ended(answer)
    assert ending(timeline) == ("completed", "stop")
    assert data_of(timeline, "stop_condition_reached")["condition"] == "stop_string"
    assert timeline["output_tokens"] == answer.json()["usage"]["completion_tokens"]
    assert "seven" not in repr(timeline)


def test_several_prompts_and_choices_are_one_request_that_counts_each_prompt_once(server):
    response = complete(server, prompt=[prompt(40), prompt(70)], n=2, max_tokens=5, stream=True)
    timeline = server.ended(response)
    started = [event["data"] for event in events_of(timeline, "prefill_started")]
    assert sorted((one["index"], one["prompt_tokens"]) for one in started) == [
        *((0, 40), (1, 40), (2, 70), (3, 70))
    ]
    assert kinds(timeline).count("first_token_produced") == 1
    assert (timeline["input_tokens"], generated(timeline)) == (110, 20)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.engine_alone
def test_the_responses_and_anthropic_apis_are_tracked_too(server, stream):
    asks = {
        "/v1/responses": {"input": HELLO, "max_output_tokens": 4},
        "/v1/messages": {"messages": HELLO, "max_tokens": 4},
    }
    for path, ask in asks.items():
        timeline = server.ended(server.post(path, model=MODEL, stream=stream, **ask))
        assert (timeline["outcome"], timeline["unparsed"]) == ("completed", None)
        assert generated(timeline) == timeline["output_tokens"] > 0


@pytest.mark.parametrize("stream", [True, False])
def test_a_prompt_that_does_not_fit_is_the_callers_error(server, stream):
    refused = server.ended(complete(server, prompt=prompt(CONTEXT + 1), stream=stream))
    assert ending(refused) == ("rejected", "context_length")
    assert data_of(refused, "context_exhausted")["during"] == "prompt"
    assert "tokenization_failed" not in kinds(refused)


@pytest.mark.engine_alone
def test_an_answer_that_fills_the_context_says_so(server):
    messages = [{"role": "user", "content": " one" * (CONTEXT - 50)}]
    timeline = server.ended(server.post(model=MODEL, messages=messages))
    assert ending(timeline) == ("completed", "length")
    assert data_of(timeline, "context_exhausted")["during"] == "generation"


@pytest.mark.parametrize(
    ("steps", "stream", "reached", "closing"),
    [
        (0, True, "request_queued", None),
        (3, True, "prefill_progress", "prefill_cancelled"),
        (9, True, "generation_progress", "generation_cancelled"),
        (9, False, "generation_progress", "generation_cancelled"),
    ],
    ids=["in the queue", "in prefill", "in decode", "not streaming"],
)
def test_a_client_that_leaves_is_cancelled_and_the_engine_stops(
    server, steps, stream, reached, closing
):
    name, cancelled = f"leaver-{steps}-{stream}", server.state()["totals"]["cancelled"]
    body = {"model": MODEL, "prompt": prompt(26_000 if steps == 3 else 20), "stream": stream}
    steps_before = server.worker.steps
    with server.worker.frozen(after_steps=steps):
        if not steps:  # an engine that is stuck in another's step leaves this one in its queue
            server.send_raw("blocker", COMPLETIONS, model=MODEL, prompt="Hi", max_tokens=1)
            server.reached("blocker", "prefill_started")
        connection = server.send_raw(name, COMPLETIONS, **body, max_tokens=6000)
        server.reached(name, reached)
        connection.close()
        timeline = server.ended(name)
    assert kinds(timeline)[-2:] == [closing or reached, "request_cancelled"]
    wait_until(server.is_idle)
    assert server.worker.steps - steps_before < 3000
    assert server.state()["totals"]["cancelled"] == cancelled + 1


@pytest.mark.engine_alone
def test_a_request_that_loses_its_cache_is_resumed_and_its_explanation_says_so(server):
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        with server.worker.frozen():
            ask = {"max_tokens": 400, "stream": True}
            jobs = [pool.submit(complete, server, prompt=prompt(16_300), **ask) for _ in range(2)]
            wait_until(lambda: server.state()["in_flight"] == 2)
        timelines = [server.ended(job.result()) for job in jobs]
    assert [(one["outcome"], generated(one)) for one in timelines] == [("completed", 400)] * 2
    victim = max(timelines, key=lambda timeline: timeline["preemptions"])
    assert in_order(["cache_trim", "request_queued", "request_resumed"], kinds(victim))
    assert "at 100% KV use, which cost" in victim["explanation"]
    assert lost(victim, "preempted") > 0.5
    for kind in ("cache_pressure_crossed", "cache_pressure_cleared", "cache_eviction"):
        server.events.wait_for(kind)


@pytest.mark.engine_alone
def test_streams_name_the_long_prompt_that_stalled_them(engine, server):
    streams = streaming(server, 4, output=900)
    long = Call(server, "batch", 28_000, 1)
    culprit = long.ended()
    running = [stream.wait_for_tokens(5).timeline for stream in streams]
    ended = [stream.leave() for stream in streams]
    seconds = [assert_blamed(timeline, long, server.worker) for timeline in running + ended]
    of_tenant = ", tenant batch" * engine.has_tenants
    for timeline in ended:
        assert f"28,000-token prompt of {culprit['id']}{of_tenant}" in timeline["explanation"]
        assert f"{engine.step_tokens_flag} (now {STEP_TOKENS})" in timeline["advice"]
    assert long.timeline["delayed_others_s"] == pytest.approx(sum(seconds[4:]))
    assert long.timeline["gpu_seconds"] > 0.85 * seconds[0]
    assert not any(culprit["id"].encode() in stream.received for stream in streams)


def test_the_tenants_gpu_time_adds_up_to_the_time_that_the_device_worked(server):
    first = len(server.worker.true_steps())
    calls = [Call(server, "short", 20, 300), Call(server, "long", 20_000, 100)]
    short, long = (call.ended()["gpu_seconds"] for call in calls)
    steps = server.worker.true_steps()[first:]
    assert short + long == pytest.approx(steps[-1].end - steps[0].start, rel=0.1)
    assert (
        long > sum(step.end - step.start for step in steps if max(step.rows.values())[0] > 99) / 2
    )
    wait_until(lambda: server.usage()["long"]["gpu_seconds"] == pytest.approx(long, rel=0.05))
    assert server.usage()["short"]["output_tokens"] == 300


@pytest.mark.engine_alone
def test_a_full_batch_names_its_largest_tenant_and_priority_decides_who_was_ahead(engine, server):
    many = "many" if engine.has_tenants else None
    streams = streaming(server, SLOTS - 2, "many") + streaming(server, 2, "few")
    waiting = []
    for priority in (-5, -5, 5):
        waiting.append(Call(server, "chat", output=1, priority=priority * engine.urgent))
        server.reached(waiting[-1].name, "request_queued")
    wait_until(lambda: lost(waiting[-1].timeline, "batch_full", tenant=many) > 0.5)
    state = server.state()
    assert (state["engine"]["running"], state["engine"]["waiting"]) == (SLOTS, 3)
    assert state["capacity"]["headroom"] == 0
    streams.pop().leave()
    first, second, urgent = (call.ended() for call in waiting)
    assert f"behind {SLOTS} requests;" in urgent["explanation"]
    assert f"behind {SLOTS + 1} requests (1 came later, with a higher" in first["explanation"]
    assert f"behind {SLOTS + 2} requests (1 came later" in second["explanation"]
    assert lost(first, "batch_full", tenant=many) > 0.5
    assert lost(first, "kv_full") == 0
    assert f"{engine.slots_flag} (now {SLOTS})" in first["advice"]


@pytest.mark.engine_alone
def test_a_full_cache_names_the_tenant_that_held_most_of_it(engine, server):
    large = "large" if engine.has_tenants else None
    streams = streaming(server, 1, "large", prompt=25_000, output=7_000) + streaming(server, 2)
    late = Call(server, "chat", 12_000, 1)
    wait_until(lambda: lost(late.timeline, "kv_full", tenant=large) > 0.5)
    for stream in streams:
        stream.leave()
    assert lost(late.ended(), "kv_full", tenant=large) > 0.5
    assert lost(late.ended(), "batch_full") == 0


@pytest.mark.engine_alone
def test_a_hang_fails_readiness_once_and_the_next_step_restores_it(server):
    earlier = len(server.events.of("node_unavailable"))
    (stream,) = streaming(server, 1)
    with server.worker.frozen():
        wait_until(lambda: server.health() == (503, "unavailable", ["engine_stalled"]))
        assert server.health("/health/live")[0] == 200
        assert lost(stream.timeline, "engine_pause") > 2
    stream.wait_for_tokens(5)
    wait_until(lambda: server.health() == (200, "accepting", []))
    assert len(server.events.of("node_unavailable")) == earlier + 1


@pytest.mark.engine_alone
def test_a_paused_engine_is_live_and_unready_and_its_aborts_are_failures(engine, server):
    (stream,) = streaming(server, 1)
    engine.abort_all_and_pause(server).raise_for_status()
    assert ending(stream.ended()) == ("failed", "engine_abort")
    wait_until(lambda: server.health() == (503, "unavailable", ["engine_asleep"]))
    assert server.health("/health/live")[0] == 200
    engine.resume(server).raise_for_status()
    wait_until(lambda: server.health() == (200, "accepting", []))


@pytest.mark.without_hooks
def test_sigterm_loses_no_stream_serves_the_notice_and_then_refuses(server):
    client = server.openai()
    ask = {"model": MODEL, "messages": HELLO, "max_tokens": 20, "stream": True}

    def finish_reason():
        return list(client.chat.completions.create(**ask))[-1].choices[0].finish_reason

    started = server.processes()
    with concurrent.futures.ThreadPoolExecutor(11) as pool:
        with server.worker.frozen(after_steps=4):
            streams = [pool.submit(finish_reason) for _ in range(10)]
            wait_until(lambda: server.state()["in_flight"] == 10)
            server.terminate()
            wait_until(lambda: "draining" in server.health()[2])
            assert (server.health()[0], server.health("/health/live")[0]) == (503, 200)
            assert "check_failed" not in server.health()[2]
            streams.append(pool.submit(finish_reason))
            wait_until(lambda: server.state()["in_flight"] == 11)
            wait_until(lambda: server.state()["capacity"]["free_requests"] == 0)
            with pytest.raises(openai.InternalServerError, match="draining"):
                finish_reason()
        assert [stream.result() for stream in streams] == ["length"] * 11
    assert server.process.wait(60) == 0
    assert not server.history.unclean_stops()
    assert server.events.wait_for("node_stopped").data == {"finished": 11, "cut": 0}
    assert not server.events.of("fatal_native_failure")
    server.wait_until_gone(started)
