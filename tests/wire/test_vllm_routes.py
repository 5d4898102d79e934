"""Every inference route of vLLM's is tracked, and its answers are read."""

import ast
import importlib.util
import json
from pathlib import Path

import pytest
from fastapi import FastAPI, Request
from fastapi.responses import PlainTextResponse

from inferpulse.server.wire.routes import RouteTable
from tests.support.frames import ANSWER, DONE, sse
from tests.wire.streams import JSON, SSE
from tests.wire.test_readers import read

# vLLM's POST routes that run no model. A route that it gains belongs here or in a dialect.
NOT_INFERENCE = {
    *("/tokenize", "/detokenize", "/v1/messages/count_tokens", "/ping"),
    *("/v1/chat/completions/render", "/v1/completions/render", "/v1/messages/render"),
    *("/v1/responses/render", "/cohere/v2/chat/render"),
    *("/v1/chat/completions/derender", "/v1/completions/derender"),
    *("/abort_requests", "/inference/v1/abort_requests", "/v1/responses/{response_id}/cancel"),
    *("/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/start_profile", "/stop_profile"),
    *("/reset_prefix_cache", "/reset_mm_cache", "/reset_encoder_cache", "/collective_rpc"),
    *("/sleep", "/wake_up", "/release_kv_cache_memory", "/pause", "/resume"),
    *("/checkpoint/prepare", "/checkpoint/restore", "/v1/fault_tolerance/apply"),
    *("/scale_elastic_ep", "/is_scaling_elastic_ep", "/weight_checker"),
    *("/init_weight_transfer_engine", "/shutdown_weight_transfer_engine", "/update_weights"),
    *("/start_weight_update", "/start_draft_weight_update", "/finish_weight_update"),
    "/update_weight_version",
}


def post_routes(source):
    for call in ast.walk(ast.parse(source)):
        if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute)):
            continue
        options = {keyword.arg: keyword.value for keyword in call.keywords}
        if call.func.attr == "post" or "POST" in ast.unparse(options.get("methods", ast.Pass())):
            path = call.args[0] if call.args else options.get("path")
            if isinstance(path, ast.Constant):
                yield path.value


def test_each_of_vllms_post_routes_is_tracked_or_known_to_run_no_model():
    if (package := importlib.util.find_spec("vllm")) is None:
        pytest.skip("vLLM is not installed")
    sources = map(Path.read_text, Path(package.origin).with_name("entrypoints").rglob("*.py"))
    routes = {
        path for text in sources if ".post(" in text or "POST" in text for path in post_routes(text)
    }
    table = RouteTable([])
    assert {"/v1/chat/completions", "/invocations", "/abort_requests"} <= routes
    assert {path for path in routes if table.match(path) is None} == routes & NOT_INFERENCE


@pytest.mark.parametrize("path", ["/score", "/rerank", "/classify", "/pooling", "/invocations"])
def test_a_generic_name_is_tracked_at_the_root_only(path):
    table = RouteTable([])
    assert table.match(path).operation == "other"
    assert table.match(f"/games{path}") is None


def cohere(kind, **delta):
    return sse({"type": kind, "delta": delta})


COHERE_USAGE = {"tokens": {"input_tokens": 7.0, "output_tokens": 3.0}}
COHERE_OPENING = [
    cohere("message-start", message={"role": "assistant"}),
    cohere("content-start", message={"content": {"type": "text", "text": ""}}),
    *[cohere("content-delta", message={"content": {"text": "a"}})] * 3,
]
COHERE_END = {"finish_reason": "MAX_TOKENS", "usage": COHERE_USAGE}
TOKEN_IDS = sse({"choices": [{"index": 0, "token_ids": [5], "finish_reason": None}]})
TRANSCRIPT = sse({"type": "transcript.text.delta", "delta": "a"})
USAGE = {"input_tokens": 7, "output_tokens": 3}


@pytest.mark.parametrize(
    ("path", "frames"),
    [
        ("/cohere/v2/chat", [*COHERE_OPENING, cohere("message-end", **COHERE_END), DONE]),
        ("/inference/v1/generate", [*[TOKEN_IDS] * 3, *ANSWER[-3:]]),
        ("/invocations", ANSWER),
        ("/v1/audio/translations", ANSWER),
        (
            "/v1/audio/transcriptions",
            [*[TRANSCRIPT] * 3, sse({"type": "transcript.text.done", "text": "", "usage": USAGE})],
        ),
    ],
)
def test_streams_are_read(path, frames):
    answer = read(path, SSE, frames)
    assert (answer.chunks, answer.input_tokens, answer.output_tokens) == (3, 7, 3)
    assert answer.error is answer.unparsed is None
    assert read(path, SSE, frames[:3]).error == "stream_incomplete"


def test_coheres_error_does_not_say_whose_fault_it_is():
    answer = read("/cohere/v2/chat", SSE, [cohere("message-end", error="x", finish_reason="ERROR")])
    assert (answer.error, answer.fault) == ("error_frame", "unknown")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/rerank", {"results": [{"index": 0}], "usage": {"total_tokens": 7}}),
        ("/score", {"object": "list", "data": [{"score": 0.5}], "usage": {"prompt_tokens": 7}}),
        ("/v1/decisions", {"answers": [], "usage": USAGE}),
        ("/v2/embed", {"embeddings": {}, "meta": {"billed_units": {"input_tokens": 7}}}),
        ("/cohere/v2/chat", {"message": {"content": [{"text": "a"}]}, **COHERE_END}),
        ("/v1/audio/transcriptions", {"text": "a", "usage": {"type": "tokens", **USAGE}}),
    ],
)
def test_bodies_are_read(path, body):
    answer = read(path, JSON, [json.dumps(body)])
    assert (answer.input_tokens, answer.error, answer.unparsed) == (7, None, None)


def test_an_upload_of_audio_reaches_the_app_and_its_plain_answer_completes(serve):
    app, path, audio = FastAPI(), "/v1/audio/transcriptions", bytes(range(256)) * 8192

    @app.post(path)
    async def transcribe(request: Request):
        return PlainTextResponse(str(audio in await request.body()))

    node = serve(app, max_concurrent=1)
    response = node.http.post(path, data={"model": "m"}, files={"file": audio})
    assert (response.text, node.ended(response)["outcome"]) == ("True", "completed")


def test_a_ranking_is_known_to_have_generated_nothing():
    body = {"results": [{"index": 0}], "usage": {"prompt_tokens": 7}}
    assert read("/rerank", JSON, [json.dumps(body)]).output_tokens == 0
