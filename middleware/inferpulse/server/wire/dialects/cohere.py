"""Version 2 of Cohere's chat and embed, on the paths where vLLM serves them."""

import re

import msgspec

from inferpulse.server.wire import dialect
from inferpulse.server.wire.dialect import Dialect, Json, Problem, as_object
from inferpulse.server.wire.parsed import ParsedResponse
from inferpulse.server.wire.usage import read_counts

_EVENT = re.compile(r"(message|content|tool-plan|tool-call|citation)-(start|delta|end)")


class Cohere(Dialect):
    paths = {"/cohere/v2/chat": "chat", "/v2/embed": "embeddings"}
    recognition_order = 6
    text_keys = ("text", "thinking", "tool_plan", "arguments")
    output_mark = b'-delta"'

    def recognises(self, message: Json) -> bool:
        if "embeddings" in message:
            return "meta" in message
        is_chat = "finish_reason" in message and type(message.get("message")) is dict
        return is_chat or self.is_frame(message)

    def is_frame(self, message: Json) -> bool:
        return _EVENT.fullmatch(str(message.get("type"))) is not None

    def read(self, message: Json, response: ParsedResponse) -> bool:
        kind, part = message.get("type"), as_object(message.get("delta")) or message
        _read_usage(as_object(part.get("usage") or part.get("meta")), response)
        if part.get("error"):  # vLLM ends so for the caller's mistakes too
            dialect.read_error(part, response)
        dialect.read_ending(part.get("finish_reason"), response)
        response.ended |= kind == "message-end"
        response.has_no_ending |= "embeddings" in message
        said = as_object(part.get("message"))
        if kind is None or kind == "tool-call-start":
            return any(map(said.get, ("content", "tool_calls")))
        content = as_object(said.get("content"))
        function = as_object(as_object(said.get("tool_calls")).get("function"))
        texts = content.get("text"), content.get("thinking"), function.get("arguments")
        return any(texts) or bool(said.get("tool_plan"))

    def error_body(self, problem: Problem) -> Json:
        return {"message": problem.message}

    def error_event(self, problem: Problem) -> bytes:
        delta = {"finish_reason": "ERROR", "error": problem.message}
        return b"data: " + msgspec.json.encode({"type": "message-end", "delta": delta}) + b"\n\n"


def _read_usage(usage: Json, response: ParsedResponse) -> None:
    counts = as_object(usage.get("tokens") or usage.get("billed_units"))
    values = counts.get("input_tokens"), counts.get("output_tokens"), usage.get("cached_tokens")
    # The API writes its counts as floats.
    read_counts(response, *(int(v) if type(v) is float and v.is_integer() else v for v in values))


DIALECT = Cohere()
