"""OpenAI's Responses API."""

import re

import msgspec

from inferpulse.requests.parsed_response import ParsedResponse
from inferpulse.wire import dialect
from inferpulse.wire.dialect import Ending, Json, Problem, as_object, as_objects
from inferpulse.wire.dialects.openai import OpenAi

_INCOMPLETE: dict[str, Ending] = {
    "max_output_tokens": ("length", None),
    "content_filter": ("content_filter", None),
}
_FINAL_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class Responses(OpenAi):
    paths = {"/v1/responses": "chat"}
    root_paths = {"/responses": "chat"}
    recognition_order = 1
    notable = re.compile(
        rb'"(?:error"|response"\s*:|keepalive"|response\.[a-z_.]+\.(?:done|added)")'
    )

    def recognises(self, message: Json) -> bool:
        kind = message.get("type")
        streamed = isinstance(kind, str) and kind.startswith("response.")
        return streamed or message.get("object") == "response"

    def read(self, message: Json, response: ParsedResponse) -> bool:
        kind = message.get("type")
        if kind == "error":
            dialect.read_error(message.get("error") or message, response)
        elif message.get("object") == "response":
            self._read_response(message, message.get("status"), response)
        elif body := as_object(message.get("response")):
            final = kind in _FINAL_EVENTS
            response.ended |= final
            # vLLM closes a response that was cut short with `completed`; its status is the truth.
            status = body.get("status") or str(kind).removeprefix("response.")
            self._read_response(body, status if final else None, response)
            if kind == "response.failed":
                dialect.read_error(body.get("error"), response)
        return isinstance(kind, str) and kind.endswith(".delta") and bool(message.get("delta"))

    def error_event(self, problem: Problem) -> bytes:
        # The API's error event is flat, but the official client raises only on an `error` key.
        body = self.error_body(problem)
        event = {**body["error"], "type": "error", **body}
        return b"event: error\ndata: " + msgspec.json.encode(event) + b"\n\n"

    def _read_response(self, body: Json, status: object, response: ParsedResponse) -> None:
        dialect.read_identity(body, response)
        if status not in ("completed", "incomplete", "failed", "cancelled"):
            return
        usage = as_object(body.get("usage"))
        cached = as_object(usage.get("input_tokens_details")).get("cached_tokens")
        dialect.read_counts(response, usage.get("input_tokens"), usage.get("output_tokens"), cached)
        if status == "failed":
            dialect.read_error(body.get("error"), response)
        elif status == "cancelled":
            response.error = "engine_abort"
        elif status == "incomplete":
            reason = as_object(body.get("incomplete_details")).get("reason")
            dialect.read_ending(reason or "other", _INCOMPLETE, response)
        elif any(item.get("type") == "function_call" for item in as_objects(body.get("output"))):
            response.finish_reason, response.stop_condition = "tool_calls", "tool_call"
        else:
            response.finish_reason = "stop"


DIALECT = Responses()
