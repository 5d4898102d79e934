"""Anthropic's Messages API."""

import re

from inferpulse.requests.parsed_response import ParsedResponse
from inferpulse.wire import dialect
from inferpulse.wire.dialect import Dialect, Ending, Json, Problem, as_count, as_object

_ENDINGS: dict[str, Ending] = {
    "end_turn": ("stop", "end_of_sequence"),
    "stop_sequence": ("stop", "stop_string"),
    "tool_use": ("tool_calls", "tool_call"),
    "max_tokens": ("length", None),
    "model_context_window_exceeded": ("length", None),
    "refusal": ("content_filter", None),
}
_ERROR_TYPES = {429: "rate_limit_error", 503: "overloaded_error", 504: "timeout_error"}


class Anthropic(Dialect):
    paths = {"/v1/messages": "chat"}
    recognition_order = 2
    notable = re.compile(rb'"(?:error"|ping"|message_|content_block_st|signature_delta")')

    def recognises(self, message: Json) -> bool:
        kind = message.get("type")
        return isinstance(kind, str) and kind.startswith(("message", "content_block_"))

    def read(self, message: Json, response: ParsedResponse) -> bool:
        kind, delta = message.get("type"), as_object(message.get("delta"))
        if kind == "content_block_delta":
            return any(map(delta.get, ("text", "thinking", "partial_json")))
        if kind == "content_block_start":
            # A tool's name is generated output, and its arguments may be empty.
            return as_object(message.get("content_block")).get("type") == "tool_use"
        if kind == "message_start":
            started = as_object(message.get("message"))
            dialect.read_identity(started, response)
            # Its output count is a placeholder, which would pass for the count of a cut stream.
            self._read_usage({**as_object(started.get("usage")), "output_tokens": None}, response)
        elif kind in ("message", "message_delta"):
            dialect.read_identity(message, response)
            self._read_usage(as_object(message.get("usage")), response)
            ending = (delta or message).get("stop_reason")
            if ending == "end_turn" and (delta or message).get("stop_sequence"):
                ending = "stop_sequence"  # llama.cpp names the string, but not the reason
            dialect.read_ending(ending, _ENDINGS, response)
            response.context_exhausted |= ending == "model_context_window_exceeded"
        response.ended |= kind == "message_stop"
        return False

    def error_body(self, problem: Problem) -> Json:
        kind = _ERROR_TYPES.get(problem.status, "api_error")
        return {"type": "error", "error": {"type": kind, "message": problem.message}}

    def error_event(self, problem: Problem) -> bytes:
        return b"event: error\n" + super().error_event(problem)

    def _read_usage(self, usage: Json, response: ParsedResponse) -> None:
        # `input_tokens` leaves out what was read from the cache or written to it.
        read = as_count(usage.get("cache_read_input_tokens"))
        written = as_count(usage.get("cache_creation_input_tokens"))
        total = as_count(usage.get("input_tokens"))
        if total is not None:
            total += (read or 0) + (written or 0)
            total = max(total, response.input_tokens or 0)
        dialect.read_counts(response, total, usage.get("output_tokens"), read)


DIALECT = Anthropic()
