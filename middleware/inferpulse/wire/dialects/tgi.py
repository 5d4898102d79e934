"""Text Generation Inference's own API."""

import re

from inferpulse.requests.parsed_response import ParsedResponse
from inferpulse.wire import dialect
from inferpulse.wire.dialect import Dialect, Ending, Json, Problem, as_object

_ENDINGS: dict[str, Ending] = {
    "eos_token": ("stop", "end_of_sequence"),
    "stop_sequence": ("stop", "stop_string"),
    "length": ("length", None),
}


class Tgi(Dialect):
    root_paths = {"/generate": "text_completion", "/generate_stream": "text_completion"}
    streaming_paths = ("/generate_stream",)
    recognition_order = 5
    notable = re.compile(rb'"(?:error"|generated_text"\s*:\s*"|details"\s*:\s*\{)')

    def recognises(self, message: Json) -> bool:
        return "generated_text" in message or "text" in as_object(message.get("token"))

    def read(self, message: Json, response: ParsedResponse) -> bool:
        details = as_object(message.get("details"))
        dialect.read_counts(response, details.get("input_length"), details.get("generated_tokens"))
        dialect.read_ending(details.get("finish_reason"), _ENDINGS, response)
        response.ended |= message.get("generated_text") is not None
        return bool(as_object(message.get("token")))

    def error_body(self, problem: Problem) -> Json:
        kind = "overloaded" if problem.status in (429, 503) else "incomplete_generation"
        return {"error": problem.message, "error_type": kind}


DIALECT = Tgi()
