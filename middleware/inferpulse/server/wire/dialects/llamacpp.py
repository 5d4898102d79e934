"""llama.cpp's own completion API. Its OpenAI routes are read as OpenAI's."""

from inferpulse.server.wire import dialect
from inferpulse.server.wire.dialect import Dialect, Json, Problem, as_object
from inferpulse.server.wire.keep_alive import is_keep_alive_message
from inferpulse.server.wire.parsed import ParsedResponse
from inferpulse.server.wire.usage import read_counts
from inferpulse.server.wire.whole import note_choice


class LlamaCpp(Dialect):
    root_paths = {
        "/completion": "text_completion",
        "/completions": "text_completion",
        "/infill": "text_completion",
        "/embedding": "embeddings",
        "/embeddings": "embeddings",
    }
    recognition_order = 4
    text_keys = ("content",)
    output_mark = b'"stop":'
    notable = rb'error"\s*:|prompt_progress"\s*:|stop"\s*+:\s*+[^f]'

    def recognises(self, message: Json) -> bool:
        return "stop" in message and "content" in message

    def is_frame(self, message: Json) -> bool:
        return message.get("stop") is False

    def read(self, message: Json, response: ParsedResponse) -> bool:
        read_counts(response, message.get("tokens_evaluated"), None)
        # The last frame is known by what it lacks: `response_fields` can take `stop` out of it.
        last = (
            message.get("stop") is not False and "error" not in message and not _is_filler(message)
        )
        note_choice(response, message.get("index"), ended=last)
        if last:
            self._read_last(message, response)
        if response.choices_seen.bit_count() > 1:  # each is counted apart
            response.input_tokens = response.output_tokens = response.cached_tokens = None
        return "prompt_progress" not in message and any(map(message.get, ("content", "tokens")))

    def error_body(self, problem: Problem) -> Json:
        return {"error": {"code": problem.status, "message": problem.message, "type": problem.code}}

    def _read_last(self, message: Json, response: ParsedResponse) -> None:
        # `tokens_cached` is the slot's size after the request, not what was reused.
        timings = as_object(message.get("timings"))
        output = message.get("tokens_predicted", timings.get("predicted_n"))
        read_counts(response, None, output, timings.get("cache_n"))
        ending = message.get("stop_type")
        if ending != "none":
            dialect.read_ending(ending, response)
        if message.get("stop") is True:
            response.ended = response.choices_ended in (0, response.choices_seen)
        else:
            response.finish_reason = response.finish_reason or "other"
        # A context that was shifted is `truncated` too, but then the request's own limit is met.
        asked_for = as_object(message.get("generation_settings")).get("n_predict")
        if ending == "limit" and message.get("truncated") is True:
            response.context_exhausted = asked_for not in (None, output)


def _is_filler(message: Json) -> bool:
    """A keep-alive lacks `stop`, as a last frame with chosen fields does."""
    return "content" not in message and "stop" not in message and is_keep_alive_message(message)


DIALECT = LlamaCpp()
