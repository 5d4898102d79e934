"""`inferpulse serve MODEL` from the built wheel, with a real model and the official clients."""

import re
import subprocess

import openai
import pytest

from tests.support.client import data_of, events_of, in_order, kinds
from tests.support.collector import Collector
from tests.support.engine_server import MODEL
from tests.support.vllm_server import VllmServer
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def server(installed_from_wheel, tmp_path_factory):
    command = [installed_from_wheel, "serve", MODEL, "--enable-prompt-tokens-details"]
    folder, collector = tmp_path_factory.mktemp("real"), Collector("grpc").listen()
    export = {"endpoint": collector.endpoint, "protocol": "grpc", "export_interval": "200ms"}
    settings = {**export, "steps_per_report": 10, "journal_dir": folder / "journal"}
    with VllmServer(command, folder, env={"PYTHONPATH": ""}, **settings) as server:
        server.collector = collector
        yield server.start()
        server.assert_clean()
    collector.close()


def engine_counts(timeline):
    """From the engine's events, which owe nothing to the response's `usage`."""
    generated = events_of(timeline, "generation_completed")
    assert {event["source"] for event in generated} == {"engine"}
    prompt_tokens = data_of(timeline, "tokenization_completed")["prompt_tokens"]
    return prompt_tokens, sum(event["data"]["output_tokens"] for event in generated)


def test_it_says_that_it_fell_back(server):
    server.events.wait_for("cpu_fallback_activated")
    wait_until(lambda: "See where its time went" in server.log)
    assert f"at http://127.0.0.1:{server.port} on the CPU worker" in server.log


@pytest.mark.system("curl")
def test_the_commands_that_it_prints_work(server):
    wait_until(lambda: "See where its time went" in server.log)
    commands = re.search(r"Send a request:(.*)See where its time went:(.*?hello)", server.log, re.S)
    script = f"export INFERPULSE_ADMIN_TOKEN=test-admin-token\n{commands[1]}{commands[2]}"
    printed = subprocess.run(["sh", "-c", script], capture_output=True, text=True, check=True)
    assert '"id":"chatcmpl-hello"' in printed.stdout
    assert "Completed in" in printed.stdout


def test_start_up_is_on_record(server):
    stages = ("backend_initialization", "kv_cache_initialization")
    expected = [f"{stage}_{end}" for stage in stages for end in ("started", "completed")]
    server.events.wait_for("available_model_set_changed", models=[MODEL])
    server.events.wait_for("node_accepting_requests")
    assert in_order(["node_starting", *expected, "node_accepting_requests"], server.events.kinds())
    cache = server.events.of("kv_cache_initialization_completed")[0].data
    assert cache["blocks"] * cache["block_size_tokens"] == cache["capacity_tokens"] > 0
    assert server.events.of("resource_allocation_completed", resource="kv_cache")[0].data[
        "size_bytes"
    ]
    assert not server.events.of("event_schema_incompatibility")


def test_a_stream_gives_its_events_in_order_and_counts_equal_to_usage(server):
    stream = server.chat(
        stream=True, stream_options={"include_usage": True}, max_tokens=2, temperature=0
    )
    *_, last = stream
    timeline = server.ended(last.id)
    assert [kind for kind in kinds(timeline) if "progress" not in kind] == [
        *("request_received", "request_admitted", "prompt_processing_started"),
        *("tokenization_completed", "request_queued", "request_execution_started"),
        *("prefill_started", "cache_lookup_miss", "prompt_cache_restore_miss", "prefill_completed"),
        *(
            "generation_started",
            "first_token_produced",
            "generation_completed",
            "request_completed",
        ),
    ]
    assert engine_counts(timeline) == (last.usage.prompt_tokens, last.usage.completion_tokens)
    server.events.wait_for("request_completed", timeline["id"])
    assert server.events.kinds(timeline["id"]) == kinds(timeline)


def test_a_real_answer_has_a_first_token_and_an_end_without_streaming(server):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    answer = server.chat(messages=question, max_tokens=60, temperature=0)
    assert "Paris" in answer.choices[0].message.content
    timeline = server.ended(answer.id)
    assert 0 < timeline["ttft_s"] < timeline["duration_s"]
    assert data_of(timeline, "stop_condition_reached")["condition"] == "end_of_sequence"
    assert engine_counts(timeline) == (answer.usage.prompt_tokens, answer.usage.completion_tokens)


def test_a_repeated_prompt_is_a_cache_hit(server):
    messages = [{"role": "user", "content": "Tell me about rivers. " * 25}]
    first, again = (server.chat(messages=messages, max_tokens=1) for _ in range(2))
    assert data_of(server.ended(first.id), "cache_record_completed")["tokens"] >= 128
    timeline, cached = server.ended(again.id), again.usage.prompt_tokens_details.cached_tokens
    assert data_of(timeline, "prompt_cache_restore_hit")["cached_tokens"] == cached >= 128
    assert {"cache_lookup_hit", "prefix_restored"} <= set(kinds(timeline))
    assert f"({cached} cached)" in timeline["explanation"]
    longer = [{"role": "user", "content": "Tell me about rivers. " * 25 + "And lakes. " * 30}]
    partial = server.ended(server.chat(messages=longer, max_tokens=1).id)
    assert {"cache_lookup_partial", "prompt_cache_restore_partial"} <= set(kinds(partial))


def test_several_prompts_and_choices_are_one_request_with_the_responses_indexes(server):
    prompts = ["Once upon a time there was", "Hi"]
    answer = server.openai().completions.create(
        model=MODEL, prompt=prompts, n=2, max_tokens=3, extra_body={"return_token_ids": True}
    )
    timeline = server.ended(answer.id)
    started = {
        e["data"]["index"]: e["data"]["prompt_tokens"]
        for e in events_of(timeline, "prefill_started")
    }
    assert started == {choice.index: len(choice.prompt_token_ids) for choice in answer.choices}
    assert kinds(timeline).count("first_token_produced") == 1
    assert engine_counts(timeline) == (answer.usage.prompt_tokens, answer.usage.completion_tokens)


def test_what_the_cpu_worker_cannot_do_is_a_400_and_not_a_crash(server):
    with pytest.raises(openai.BadRequestError, match="does not support logprobs"):
        server.chat(logprobs=True, max_tokens=1)
    assert server.health() == (200, "accepting", [])


def test_metrics_keep_vllms_series_and_agree_with_them(server):
    server.chat(max_tokens=2)
    wait_until(server.is_idle)
    ours = server.metric("inferpulse_tokens_total", type="output", model=MODEL)
    assert ours == server.metric("vllm:generation_tokens_total") > 0
    assert server.metric(
        "gen_ai_server_request_duration_seconds_count", gen_ai_provider_name="vllm"
    )


def test_a_request_is_traced_and_journalled_without_its_content(server):
    messages = [{"role": "user", "content": "Repeat after me: xyzzy xyzzy xyzzy"}]
    ask = {"messages": messages, "stop": ["plugh"], "extra_query": {"key": "xyzzy"}}
    stream = server.chat(**ask, stream=True, max_tokens=12, extra_body={"ignore_eos": True})
    list(stream)
    assert server.collector.trace_of(stream.response).keys() == {
        "request",
        "queue",
        "prefill",
        "decode",
    }
    application = server.collector.spans("application")
    events = dict(event for span in application for event in span.events)
    assert "kv_cache_initialization_completed" in events
    steps = events["engine_steps"]
    assert steps["steps"] >= 10
    assert 0 < steps["min_step_time_s"] <= steps["avg_step_time_s"] <= steps["max_step_time_s"]

    def journal():
        return "".join(path.read_text() for path in (server.folder / "journal").iterdir())

    wait_until(lambda: f'"timeline":{{"id":"{server.ended(stream.response)["id"]}"' in journal())
    assert not re.search("xyzzy|plugh", journal() + repr(server.collector.received))
