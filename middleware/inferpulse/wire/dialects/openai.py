"""OpenAI chat, completions and embeddings."""

import re

from inferpulse.requests.answer import Answer
from inferpulse.wire import dialect
from inferpulse.wire.dialect import Dialect, Ending, Json, Problem, as_object, as_objects

_OUTPUT_FIELDS = (
    "content",
    "reasoning",
    "reasoning_content",
    "tool_calls",
    "function_call",
    "refusal",
    "audio",
)
_ENDINGS: dict[str, Ending] = {
    "stop": ("stop", None),
    "eos_token": ("stop", "end_of_sequence"),
    "stop_sequence": ("stop", "stop_string"),
    "length": ("length", None),
    "tool_calls": ("tool_calls", "tool_call"),
    "function_call": ("tool_calls", "tool_call"),
    "content_filter": ("content_filter", None),
}


class OpenAi(Dialect):
    notable = re.compile(rb'"(?:error"|finish_reason"\s*:\s*"|usage"\s*:\s*\{|choices"\s*:\s*\[\])')

    def recognises(self, message: Json) -> bool:
        return "choices" in message or message.get("object") == "list"

    def read(self, message: Json, answer: Answer) -> bool:
        dialect.read_identity(message, answer)
        if message.get("object") == "error":  # SGLang, and vLLM before 0.10
            dialect.read_error(message, answer)
        if usage := as_object(message.get("usage")):
            cached = as_object(usage.get("prompt_tokens_details")).get("cached_tokens")
            counts = usage.get("prompt_tokens"), usage.get("completion_tokens"), cached
            dialect.read_counts(answer, *counts)
        has_output = False
        for choice in as_objects(message.get("choices")):
            delta = as_object(choice.get("delta"))
            has_output |= bool(choice.get("text")) or any(map(delta.get, _OUTPUT_FIELDS))
            if ending := choice.get("finish_reason"):
                dialect.read_ending(ending, _ENDINGS, answer)
                # vLLM names the stop string or token that matched.
                matched = choice.get("stop_reason")
                if ending == "stop" and matched is not None:
                    by_string = isinstance(matched, str)
                    answer.stop_condition = "stop_string" if by_string else "stop_token"
        return has_output

    def error_body(self, problem: Problem) -> Json:
        kind = "rate_limit_error" if problem.status == 429 else "server_error"
        error = {"message": problem.message, "type": kind, "param": None, "code": problem.code}
        return {"error": error}
