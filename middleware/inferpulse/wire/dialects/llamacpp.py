"""llama.cpp's own completion API. Its OpenAI routes are read as OpenAI's."""

import re

from inferpulse.requests.parsed_response import ParsedResponse
from inferpulse.wire import dialect
from inferpulse.wire.dialect import Dialect, Ending, Json, Problem, as_object

_ENDINGS: dict[str, Ending] = {
    "eos": ("stop", "end_of_sequence"),
    "word": ("stop", "stop_string"),
    "limit": ("length", None),
}


class LlamaCpp(Dialect):
    root_paths = {
        "/completion": "text_completion",
        "/completions": "text_completion",
        "/infill": "text_completion",
        "/embedding": "embeddings",
        "/embeddings": "embeddings",
    }
    recognition_order = 4
    # The last frame is known by what it lacks, since `response_fields` can take `stop` out of it.
    notable = re.compile(rb'"(?:error|prompt_progress)"|\A(?!.*"stop"\s*:\s*f)', re.DOTALL)

    def recognises(self, message: Json) -> bool:
        return "stop" in message and "content" in message

    def read(self, message: Json, response: ParsedResponse) -> bool:
        dialect.read_identity(message, response)
        dialect.read_counts(response, message.get("tokens_evaluated"), None)
        if message.get("stop") is not False and "error" not in message:
            self._read_last(message, response)
        return "prompt_progress" not in message and any(map(message.get, ("content", "tokens")))

    def error_body(self, problem: Problem) -> Json:
        return {"error": {"code": problem.status, "message": problem.message, "type": problem.code}}

    def _read_last(self, message: Json, response: ParsedResponse) -> None:
        # `tokens_cached` is the slot's size after the request, not what was reused.
        timings = as_object(message.get("timings"))
        output = message.get("tokens_predicted", timings.get("predicted_n"))
        dialect.read_counts(response, None, output, timings.get("cache_n"))
        ending = message.get("stop_type")
        if ending != "none":
            dialect.read_ending(ending, _ENDINGS, response)
        if message.get("stop") is True:
            response.ended = True
        else:
            response.finish_reason = response.finish_reason or "other"
        # A context that was shifted is `truncated` too, but then the request's own limit is met.
        asked_for = as_object(message.get("generation_settings")).get("n_predict")
        if ending == "limit" and message.get("truncated") is True:
            response.context_exhausted = asked_for not in (None, output)


DIALECT = LlamaCpp()
