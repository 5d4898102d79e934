"""Text Generation Inference's own API."""

from inferpulse.server.wire import dialect
from inferpulse.server.wire.dialect import Dialect, Json, Problem, as_object
from inferpulse.server.wire.parsed import ParsedResponse
from inferpulse.server.wire.usage import read_counts


class Tgi(Dialect):
    root_paths = {"/generate": "text_completion", "/generate_stream": "text_completion"}
    streaming_paths = ("/generate_stream",)
    recognition_order = 5
    text_keys = ("text",)
    output_mark = b'"token":'
    notable = rb'error"\s*:|generated_text"\s*:\s*"|details"\s*:\s*\{'

    def recognises(self, message: Json) -> bool:
        return "generated_text" in message or "text" in as_object(message.get("token"))

    def is_frame(self, message: Json) -> bool:
        return "token" in message

    def read(self, message: Json, response: ParsedResponse) -> bool:
        details = as_object(message.get("details"))
        read_counts(response, details.get("input_length"), details.get("generated_tokens"))
        dialect.read_ending(details.get("finish_reason"), response)
        response.ended |= message.get("generated_text") is not None
        # A token that is part of a character has no text, but it has an id.
        token = as_object(message.get("token"))
        return bool(token.get("text") or token.get("id"))

    def error_body(self, problem: Problem) -> Json:
        kind = "overloaded" if problem.status in (429, 503) else "incomplete_generation"
        return {"error": problem.message, "error_type": kind}


DIALECT = Tgi()
