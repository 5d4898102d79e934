"""llama.cpp's own completion API. Its OpenAI routes are read as OpenAI's."""

import re

from inferpulse.requests.answer import Answer
from inferpulse.wire import dialect
from inferpulse.wire.dialect import Dialect, Ending, Json, Problem, as_object

_ENDINGS: dict[str, Ending] = {
    "eos": ("stop", "end_of_sequence"),
    "word": ("stop", "stop_string"),
    "limit": ("length", None),
}


class LlamaCpp(Dialect):
    notable = re.compile(rb'"(?:error"|stop"\s*:\s*t|prompt_progress")')

    def recognises(self, message: Json) -> bool:
        return "stop" in message and "content" in message

    def read(self, message: Json, answer: Answer) -> bool:
        dialect.read_identity(message, answer)
        if message.get("stop") is True:
            answer.ended = True
            # `tokens_cached` is the slot's size after the request, not what was reused.
            timings = as_object(message.get("timings"))
            output = message.get("tokens_predicted", timings.get("predicted_n"))
            counts = message.get("tokens_evaluated"), output, timings.get("cache_n")
            dialect.read_counts(answer, *counts)
            if message.get("stop_type") != "none":
                dialect.read_ending(message.get("stop_type"), _ENDINGS, answer)
        return "prompt_progress" not in message and any(map(message.get, ("content", "tokens")))

    def error_body(self, problem: Problem) -> Json:
        return {"error": {"code": problem.status, "message": problem.message, "type": problem.code}}
