"""Anthropic's Messages API."""

from inferpulse.server.wire import dialect
from inferpulse.server.wire.dialect import Dialect, Json, Problem, as_count, as_object
from inferpulse.server.wire.parsed import ParsedResponse
from inferpulse.server.wire.usage import read_counts

_EVENTS = (
    *("message_start", "message_delta", "message_stop"),
    *("content_block_start", "content_block_delta", "content_block_stop"),
)
_TEXT_FIELDS = ("text", "thinking", "partial_json")
_ERROR_TYPES = {429: "rate_limit_error", 503: "overloaded_error", 504: "timeout_error"}


class Anthropic(Dialect):
    paths = {"/v1/messages": "chat"}
    recognition_order = 2
    text_keys = _TEXT_FIELDS
    output_mark = b'"content_block_delta"'

    def recognises(self, message: Json) -> bool:
        if message.get("type") == "message":
            return "stop_reason" in message or type(message.get("content")) is list
        return self.is_frame(message)

    def is_frame(self, message: Json) -> bool:
        return message.get("type") in _EVENTS

    def identity(self, message: Json) -> Json:
        return as_object(message.get("message")) or message

    def read(self, message: Json, response: ParsedResponse) -> bool:
        kind, delta = message.get("type"), as_object(message.get("delta"))
        if kind == "content_block_delta":
            return any(map(delta.get, _TEXT_FIELDS))
        if kind == "content_block_start":
            # A tool's name is generated output, and its arguments may be empty.
            block = as_object(message.get("content_block"))
            return str(block.get("type")).endswith("tool_use") or any(map(block.get, _TEXT_FIELDS))
        if kind == "message_start":
            usage = as_object(as_object(message.get("message")).get("usage"))
            # Its output count is a placeholder, which would pass for the count of a cut stream.
            self._read_usage({**usage, "output_tokens": None}, response)
        elif kind in ("message", "message_delta"):
            self._read_usage(as_object(message.get("usage")), response)
            ending = (delta or message).get("stop_reason")
            if ending == "end_turn" and (delta or message).get("stop_sequence"):
                ending = "stop_sequence"  # llama.cpp names the string, but not the reason
            dialect.read_ending(ending, response)
            response.context_exhausted |= ending == "model_context_window_exceeded"
        response.ended |= kind == "message_stop"
        return kind == "message" and bool(message.get("content"))

    def error_body(self, problem: Problem) -> Json:
        kind = _ERROR_TYPES.get(problem.status, "api_error")
        return {"type": "error", "error": {"type": kind, "message": problem.message}}

    def error_event(self, problem: Problem) -> bytes:
        return b"event: error\n" + super().error_event(problem)

    def _read_usage(self, usage: Json, response: ParsedResponse) -> None:
        """`input_tokens` leaves out what was read from the cache or written to it. A later event
        revises, up or down, those of the three that it gives."""
        fresh = as_count(usage.get("input_tokens"))
        read = as_count(usage.get("cache_read_input_tokens"))
        written = as_count(usage.get("cache_creation_input_tokens"))
        if fresh or read or written:  # zeros alone only fill the fields
            if fresh is None and response.input_tokens is not None:
                cache = (response.cached_tokens or 0) + response.cache_write_tokens
                fresh = response.input_tokens - cache
            if read is not None:
                response.cached_tokens = read
            if written is not None:
                response.cache_write_tokens = written
            if fresh is not None:
                fresh += (response.cached_tokens or 0) + response.cache_write_tokens
        read_counts(response, fresh, usage.get("output_tokens"), read)


DIALECT = Anthropic()
