"""Ollama's generate, chat and embed."""

import re

from inferpulse.requests.parsed_response import ParsedResponse
from inferpulse.wire import dialect
from inferpulse.wire.dialect import Dialect, Ending, Json, Problem, as_object

_ENDINGS: dict[str, Ending] = {"stop": ("stop", None), "length": ("length", None)}


class Ollama(Dialect):
    paths = {
        "/api/generate": "text_completion",
        "/api/chat": "chat",
        "/api/embed": "embeddings",
        "/api/embeddings": "embeddings",
    }
    recognition_order = 3
    notable = re.compile(rb'"(?:error"|done"\s*:\s*t)')
    streams_by_default = True

    def recognises(self, message: Json) -> bool:
        if "embeddings" in message or "embedding" in message:
            return True
        return "done" in message and ("response" in message or "message" in message)

    def read(self, message: Json, response: ParsedResponse) -> bool:
        dialect.read_identity(message, response)
        dialect.read_counts(response, message.get("prompt_eval_count"), message.get("eval_count"))
        dialect.read_ending(message.get("done_reason"), _ENDINGS, response)
        response.ended |= message.get("done") is True
        chat = as_object(message.get("message"))
        return any(map(message.get, ("response", "thinking"))) or any(
            map(chat.get, ("content", "thinking", "tool_calls"))
        )

    def error_body(self, problem: Problem) -> Json:
        return {"error": problem.message}


DIALECT = Ollama()
