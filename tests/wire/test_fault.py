"""Whose fault a failure is, and that only the node's own reach its health."""

import pytest
from fastapi import FastAPI, HTTPException
from fastapi.responses import StreamingResponse

from inferpulse.schema.fault import classify_error, classify_exception, classify_failure
from inferpulse.server.node.fault_conditions import FAILURE_STREAK
from tests.support.client import CHAT, data_of
from tests.support.frames import DONE, TOKEN, chunk, sse
from tests.wire.streams import typed

SPELLINGS = {
    "caller": [
        {"type": "error", "error": {"type": "invalid_request_error"}},
        {"error": {"type": "request_too_large"}},
        {"error": {"type": "authentication_error"}},
        {"error": "too long", "error_type": "validation"},
        {"error": {"code": "400"}},
        {"error": {"status": 422.0}},
        {"error": {"status_code": "404 Not Found"}},
        {"error": "no", "http_status_code": 413},
        {"error": {"status": "INVALID_ARGUMENT"}},
        {"error": {"type": "BadRequestError"}},
        {"error": {"type": "server_error", "code": "context_length_exceeded"}},
        {"type": "error", "code": "invalid_prompt"},
        {"error": {"code": 501}},
        {"detail": {"error": {"code": "model_not_found"}}},
    ],
    "overload": [
        {"error": {"type": "overloaded_error"}},
        {"error": "Model is overloaded", "error_type": "overloaded"},
        {"error": {"code": "rate_limit_exceeded", "type": "invalid_request_error"}},
        {"error": {"code": "503"}},
        {"error": {"statusCode": 529}},
        {"error": {"type": "Service Unavailable"}},
        {"error": {"status": "RESOURCE_EXHAUSTED"}},
        {"error": {"name": "ThrottlingException"}},
    ],
    "node": [
        {"error": {"code": 500}},
        {"error": {"code": "502"}},
        {"error": {"type": "api_error"}},
        {"error": {"type": "InternalServerError"}},
        {"error": {"code": "server_error"}},
        {"error": "failed", "error_type": "generation", "http_status_code": 424},
    ],
    "unknown": [
        {"error": "no"},
        {"error": {"code": 1234, "type": "something_new"}},
        {"error": {"code": True, "type": ["api_error"]}},
        {"error": {"message": "internal_server_error"}},
        {"error": "the field 'internal server error 500' is not allowed"},
    ],
}


@pytest.mark.parametrize(
    ("fault", "error"), [(fault, error) for fault, errors in SPELLINGS.items() for error in errors]
)
def test_an_error_is_classified_however_it_is_spelt(fault, error):
    assert classify_error(error)[0] == fault


@pytest.mark.parametrize(
    ("path", "answer", "fault"),
    [
        ("/v1/messages", {"script": [typed("error", error={"type": "not_found_error"})]}, "caller"),
        (
            "/generate_stream",
            {"script": [sse({"error": "x", "error_type": "validation"})]},
            "caller",
        ),
        (
            "/v1/responses",
            {"script": [typed("response.failed", response={"error": {"code": "invalid_image"}})]},
            "caller",
        ),
        (CHAT, {"json": {"detail": {"code": "invalid_value"}}, "status": 500}, "caller"),
        (CHAT, {"json": {}, "status": 501}, "caller"),
        (CHAT, {"script": [sse({"error": {"code": "429"}})]}, "overload"),
        (CHAT, {"json": {"error": {"type": "server_error"}}, "status": 503}, "overload"),
        (CHAT, {"script": [TOKEN, sse({"error": "no"})]}, "unknown"),
        (CHAT, {"script": [TOKEN, chunk("abort"), DONE]}, "unknown"),
        (CHAT, {"json": {"choices": [{"finish_reason": None}]}}, "unknown"),
        (CHAT, {"json": {"error": "no"}, "status": 500}, "node"),
        (CHAT, {"script": [TOKEN, sse({"error": {"type": "server_error"}})]}, "node"),
        (CHAT, {"script": [TOKEN]}, "node"),
        (CHAT, {"script": []}, "node"),
        (CHAT, {"before": [{"raise": "invalid_request_error"}]}, "node"),
    ],
)
def test_only_the_nodes_own_faults_degrade_it(serve, path, answer, fault):
    node = serve()
    for _ in range(FAILURE_STREAK):
        response = node.post(path, request_headers={"connection": "close"}, **answer)
        assert data_of(node.ended(response), "request_failed")["fault"] == fault
    assert node.health()[1] == ("degraded" if fault == "node" else "accepting")


class VLLMClientError(Exception):
    pass


class VLLMValidationError(VLLMClientError):
    pass


@pytest.mark.parametrize(
    ("cause", "fault"),
    [
        (VLLMValidationError(), "caller"),
        (HTTPException(400), "caller"),
        (HTTPException(503), "overload"),
        (HTTPException(500), "node"),
        (ValueError(), "node"),
    ],
)
def test_a_refusal_raised_after_the_headers_is_not_the_nodes(cause, fault):
    wrapped = RuntimeError("the response has already started")
    wrapped.__cause__ = ExceptionGroup("", [cause])
    assert classify_failure("exception", 200, classify_exception(wrapped), "RuntimeError") == fault


def test_a_stream_that_raises_the_callers_error_leaves_the_node_accepting(serve):
    app = FastAPI()

    @app.post(CHAT)
    async def chat():
        async def frames():
            yield TOKEN
            raise VLLMValidationError

        return StreamingResponse(frames(), media_type="text/event-stream")

    node = serve(app)
    for number in range(FAILURE_STREAK):
        node.send_raw(name := f"refused-{number}")
        assert data_of(node.ended(name), "request_failed")["fault"] == "caller"
    assert node.health()[1] == "accepting"


def test_a_dead_engine_is_the_nodes_whatever_the_response_says():
    assert classify_failure("engine_dead", 503, "caller", None) == "node"
