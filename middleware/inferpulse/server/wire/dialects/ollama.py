"""Ollama's generate, chat and embed."""

from inferpulse.server.wire import dialect
from inferpulse.server.wire.dialect import Dialect, Json, Problem, as_object
from inferpulse.server.wire.parsed import ParsedResponse
from inferpulse.server.wire.usage import read_counts

_COUNTS = ("prompt_eval_count", "eval_count", "prompt_eval_cached_count")


class Ollama(Dialect):
    paths = {
        "/api/generate": "text_completion",
        "/api/chat": "chat",
        "/api/embed": "embeddings",
        "/api/embeddings": "embeddings",
    }
    recognition_order = 3
    text_keys = ("response", "content", "thinking")
    output_mark = b'"done":'
    notable = rb'error"\s*:|done"\s*:\s*t'

    def recognises(self, message: Json) -> bool:
        if _has_embeddings(message):
            return True
        return "done" in message and ("response" in message or type(message.get("message")) is dict)

    def is_frame(self, message: Json) -> bool:
        return message.get("done") is False

    def read(self, message: Json, response: ParsedResponse) -> bool:
        read_counts(response, *map(message.get, _COUNTS))
        dialect.read_ending(message.get("done_reason"), response)
        response.ended |= message.get("done") is True
        response.has_no_ending |= _has_embeddings(message)
        chat = as_object(message.get("message"))
        return any(map(message.get, ("response", "thinking"))) or any(
            map(chat.get, ("content", "thinking", "tool_calls"))
        )

    def error_body(self, problem: Problem) -> Json:
        return {"error": problem.message}


def _has_embeddings(message: Json) -> bool:
    return "embeddings" in message or "embedding" in message


DIALECT = Ollama()
