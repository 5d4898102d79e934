"""The command, in front of a real llama-server. Counts are checked against the server's own."""

import contextlib
import socket

import httpx
import openai
import pytest

from tests.proxy.sending import PROXY
from tests.proxy.stand_in import read_head
from tests.proxy.tiny_model import END_OF_SEQUENCE, write_model
from tests.support import system_programs
from tests.support.client import CHAT, data_of, ending, in_order, kinds
from tests.support.servers import ProcessServer
from tests.support.waiting import wait_until

pytestmark = pytest.mark.system("llama-server")

CONTEXT = 256
PROMPT = "a b c d e"
MESSAGES = [{"role": "user", "content": PROMPT}]
REQUESTS = {
    "/completion": {"prompt": PROMPT, "n_predict": 6},
    "/infill": {"input_prefix": PROMPT, "input_suffix": "z", "n_predict": 6},
    "/v1/completions": {"prompt": PROMPT, "max_tokens": 6},
    CHAT: {"messages": MESSAGES, "max_tokens": 6},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 6},
    "/v1/responses": {"input": PROMPT, "max_output_tokens": 6},
    "/responses": {"input": PROMPT, "max_output_tokens": 6},
}
# With its context shifting, the server would go on with this for hours.
ENDLESS = {"prompt": PROMPT, "n_predict": 10**9}


@contextlib.contextmanager
def proxied_llama(folder, *flags):
    program = system_programs.program("llama-server")
    command = [program, "--model", write_model(folder / "tiny.gguf"), "--alias", "tiny"]
    command += ["--port", "{port}", "--ctx-size", CONTEXT, "--parallel", 1, "--threads", 1]
    command += ["--temp", 0, "--metrics", "--offline", *flags]
    with (
        ProcessServer(command, folder) as llama,
        ProcessServer([*PROXY, llama.url], folder) as proxy,
    ):
        proxy.llama = llama.wait_until_ready()
        yield proxy.wait_until_ready()
        assert proxy.metric("inferpulse_internal_errors_total") is None


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    flags = "--embeddings", "--pooling", "mean"
    with proxied_llama(tmp_path_factory.mktemp("llama"), *flags) as node:
        yield node


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    with proxied_llama(tmp_path_factory.mktemp("llama"), "--context-shift") as node:
        yield node


def totals(llama):
    """Prompt tokens computed and tokens generated, from the server's own metrics."""
    names = "llamacpp:prompt_tokens_total", "llamacpp:tokens_predicted_total"
    return [llama.metric(name) for name in names]


def counts(timeline):
    return timeline["input_tokens"], timeline["cached_tokens"], timeline["output_tokens"]


def is_working(llama):
    return llama.http.get("/slots").json()[0]["is_processing"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", REQUESTS)
def test_token_counts_equal_the_servers_own_metrics(proxy, path, stream):
    proxy.post("/completion", prompt="z", n_predict=1)  # so that the next prompt is computed
    computed_before, generated_before = totals(proxy.llama)
    timeline = proxy.ended(proxy.post(path, stream=stream, **REQUESTS[path]).raise_for_status())
    computed, generated = totals(proxy.llama)
    prompt, cached, output = counts(timeline)
    assert prompt - cached == computed - computed_before
    assert output == generated - generated_before == 6
    assert (timeline["outcome"], timeline["unparsed"]) == ("completed", None)
    assert (timeline["model"], timeline["stream"]) == ("tiny", stream)
    # llama.cpp's Responses API does not say that it stopped at the limit.
    assert timeline["reason"] == ("stop" if "responses" in path else "length")
    if stream:
        assert timeline["chunks"] == 6
        expected = ["request_received", "first_token_produced", "generation_completed"]
        assert in_order(expected, kinds(timeline))


def test_the_official_clients_get_the_servers_answer_and_the_usage_that_we_record(proxy):
    request = {"model": "tiny", **REQUESTS[CHAT]}
    direct = proxy.llama.openai().chat.completions.create(**request).choices[0].message.content
    *chunks, last = proxy.openai().chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == direct
    usage = last.usage
    expected = usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, 6
    assert counts(proxy.ended(last.id)) == expected

    with proxy.anthropic().messages.stream(**request) as stream:
        message = stream.get_final_message()
    assert message.content[0].text == direct
    cached = message.usage.cache_read_input_tokens
    assert counts(proxy.ended(message.id)) == (message.usage.input_tokens + cached, cached, 6)


def test_embeddings_are_counted_where_the_server_counts_them(proxy):
    response = proxy.post("/v1/embeddings", input=[PROMPT, "a"])
    assert counts(proxy.ended(response)) == (response.json()["usage"]["prompt_tokens"], None, None)
    native = proxy.ended(proxy.post("/embedding", content=PROMPT))
    assert (native["outcome"], *counts(native)) == ("completed", None, None, None)


def test_a_repeated_prompt_is_a_cache_hit(proxy):
    prompt = " ".join("qrstuvwxyz" * 10)
    tokens = len(proxy.post("/tokenize", content=prompt, add_special=True).json()["tokens"])
    responses = [proxy.post("/completion", prompt=prompt, n_predict=1) for _ in range(2)]
    first, second = map(proxy.ended, responses)
    assert first["cached_tokens"] == responses[0].json()["timings"]["cache_n"] < 3
    assert counts(second) == (tokens, tokens - 1, 1)
    assert "prompt_cache_restore_hit" in kinds(second)
    assert "prompt_cache_restore_hit" not in kinds(first)


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_past_the_context_is_rejected_and_harms_no_health(proxy, stream):
    prompt = "a " * CONTEXT
    messages = [{"role": "user", "content": prompt}]
    for path in REQUESTS.keys() - {"/infill"}:
        body = {"prompt": prompt, "input": prompt, "messages": messages, "max_tokens": 1}
        timeline = proxy.ended(proxy.post(path, stream=stream, **body))
        assert (*ending(timeline), timeline["status_code"]) == ("rejected", "context_length", 400)
        assert data_of(timeline, "context_exhausted")["during"] == "prompt"
    assert proxy.health() == (200, "accepting", [])


def test_an_answer_that_fills_the_context_says_so_unless_the_context_shifts(proxy, endless):
    request = {"prompt": PROMPT, "n_predict": 2 * CONTEXT, "stream": True}
    filled = proxy.ended(proxy.post("/completion", **request))
    assert filled["input_tokens"] + filled["output_tokens"] == CONTEXT
    assert data_of(filled, "context_exhausted")["during"] == "generation"
    shifted = endless.ended(endless.post("/completion", **request))
    assert shifted["output_tokens"] == 2 * CONTEXT
    assert "context_exhausted" not in kinds(shifted)


def test_why_an_answer_stopped(proxy):
    def condition(path, **more):
        timeline = proxy.ended(proxy.post(path, stream=True, **REQUESTS[path], **more))
        return data_of(timeline, "stop_condition_reached")["condition"]

    assert condition("/completion", logit_bias=[[END_OF_SEQUENCE, 100]]) == "end_of_sequence"
    assert condition("/completion", stop=[" "]) == "stop_string"
    assert condition("/v1/messages", stop_sequences=[" "]) == "stop_string"


@pytest.mark.parametrize("path", ["/completion", CHAT])
def test_progress_frames_are_not_tokens(proxy, path):
    extras = {"return_progress": True, "timings_per_token": True}
    response = proxy.post(path, stream=True, **REQUESTS[path], **extras)
    assert "prompt_progress" in response.text
    timeline = proxy.ended(response)
    assert timeline["chunks"] == timeline["output_tokens"] == 6


def test_a_stream_with_chosen_response_fields_is_not_a_failure(proxy):
    request = {**REQUESTS["/completion"], "response_fields": ["content"], "stream": True}
    timeline = proxy.ended(proxy.post("/completion", **request))
    assert (*ending(timeline), timeline["output_tokens"]) == ("completed", "other", None)


def test_one_prompts_counts_do_not_pass_for_a_whole_batchs(proxy):
    batch = {"prompt": [PROMPT, "z"], "max_tokens": 3}
    streamed = proxy.ended(proxy.post("/v1/completions", stream=True, **batch))
    assert counts(streamed) == (None, None, 6)
    assert counts(proxy.ended(proxy.post("/v1/completions", **batch))) == (None, None, None)


def test_the_servers_own_series_and_pages_are_still_served(proxy):
    proxy.ended(proxy.post(**REQUESTS[CHAT]))
    assert totals(proxy) == totals(proxy.llama)
    assert proxy.metric("inferpulse_requests_total", outcome="completed") >= 1
    for path in ("/", "/props"):
        assert proxy.http.get(path).content == proxy.llama.http.get(path).content


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_the_servers_work(endless, stream):
    name = f"leaves-{stream}"
    connection = endless.send_raw(name, "/completion", stream=stream, **ENDLESS)
    wait_until(lambda: is_working(endless.llama))
    if stream:
        assert read_head(connection).read(5) == b"data:"
    cancels = endless.llama.log.count("cancel task")
    connection.shutdown(socket.SHUT_RDWR)
    # Without a stream, the server looks for its client only after a second with no other calls.
    wait_until(lambda: endless.llama.log.count("cancel task") > cancels)
    assert wait_until(lambda: not is_working(endless.llama))
    timeline = endless.ended(name)
    assert (*ending(timeline), timeline["output_tokens"]) == (
        "cancelled",
        "client_disconnected",
        None,
    )


def test_a_server_killed_in_mid_answer_fails_the_request_and_readiness(tmp_path):
    with proxied_llama(tmp_path, "--context-shift") as proxy:
        stream = proxy.openai().completions.create(
            model="tiny", prompt=PROMPT, max_tokens=10**9, stream=True
        )
        response_id = next(stream).id
        proxy.llama.process.kill()
        # The kill may fall inside a frame, and then there is only the broken connection.
        with pytest.raises((openai.APIError, httpx.RemoteProtocolError)):
            list(stream)
        assert proxy.ended(response_id)["outcome"] == "failed"
        wait_until(lambda: proxy.health() == (503, "unavailable", ["check_failed"]))
        assert proxy.post(**REQUESTS[CHAT]).status_code == 502
