"""OpenAI's Responses API."""

import msgspec

from inferpulse.server.wire import dialect
from inferpulse.server.wire.dialect import Json, Problem, as_object, as_objects
from inferpulse.server.wire.dialects.openai import OpenAi
from inferpulse.server.wire.parsed import ParsedResponse
from inferpulse.server.wire.usage import read_usage

# Calls that the client has to run, unless the answer holds their output as well.
_CLIENT_CALLS = (
    *("function_call", "custom_tool_call", "computer_call"),
    *("shell_call", "local_shell_call", "apply_patch_call"),
)
_FINAL_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class Responses(OpenAi):
    paths = {"/v1/responses": "chat"}
    root_paths = {"/responses": "chat"}
    recognition_order = 1
    ends_with_done = False
    text_keys = ("delta",)
    output_mark = b'.delta"'
    notable = rb'error"\s*:|response"\s*:'

    def recognises(self, message: Json) -> bool:
        return self.is_frame(message) or message.get("object") == "response"

    def is_frame(self, message: Json) -> bool:
        kind = message.get("type")
        return isinstance(kind, str) and kind.startswith("response.")

    def is_partial(self, document: Json) -> bool:
        return self.is_frame(document) or document.get("status") in ("queued", "in_progress")

    def identity(self, message: Json) -> Json:
        return as_object(message.get("response")) or message

    def read(self, message: Json, response: ParsedResponse) -> bool:
        kind = message.get("type")
        if message.get("object") == "response":
            status = message.get("status")
            self._read_response(message, status, response)
            is_background = message.get("background") is True
            if status == "queued" or (is_background and status == "in_progress"):
                response.ended = response.is_receipt = True
            return bool(message.get("output"))
        if kind in _FINAL_EVENTS:
            body = as_object(message.get("response"))
            response.ended = True
            # vLLM closes a response that was cut short with `completed`; its status is the truth.
            status = body.get("status") or str(kind).removeprefix("response.")
            self._read_response(body, "failed" if kind == "response.failed" else status, response)
        if not isinstance(kind, str):
            return False
        return kind.endswith(".partial_image") or (
            kind.endswith(".delta") and bool(message.get("delta"))
        )

    def error_event(self, problem: Problem) -> bytes:
        # The API's error event is flat, but the official client raises only on an `error` key.
        body = self.error_body(problem)
        event = {**body["error"], "type": "error", **body}
        return b"event: error\ndata: " + msgspec.json.encode(event) + b"\n\n"

    def _read_response(self, body: Json, status: object, response: ParsedResponse) -> None:
        if status not in ("completed", "incomplete", "failed", "cancelled"):
            return
        read_usage(as_object(body.get("usage")), response)
        if status == "failed":
            dialect.read_error(body.get("error"), response)
        elif status == "cancelled":
            response.error = "engine_abort"
        elif status == "incomplete":
            reason = as_object(body.get("incomplete_details")).get("reason")
            dialect.read_ending(reason if reason and isinstance(reason, str) else "other", response)
        elif _waits_for_client(as_objects(body.get("output"))):
            response.finish_reason, response.stop_condition = "tool_calls", "tool_call"
        else:
            response.finish_reason = "stop"


def _waits_for_client(items: list[Json]) -> bool:
    answered = {
        call_id
        for item in items
        if str(item.get("type")).endswith("_output") and type(call_id := item.get("call_id")) is str
    }
    return any(
        (item.get("type") in _CLIENT_CALLS or item.get("execution") == "client")
        and str(item.get("call_id")) not in answered
        for item in items
    )


DIALECT = Responses()
