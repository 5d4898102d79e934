"""OpenAI chat, completions and embeddings."""

import re

from inferpulse.requests.parsed_response import ParsedResponse
from inferpulse.wire import dialect
from inferpulse.wire.dialect import Dialect, Ending, Json, Problem, as_count, as_object, as_objects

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
    paths = {
        "/v1/chat/completions": "chat",
        "/chat/completions": "chat",
        "/v1/completions": "text_completion",
        "/v1/embeddings": "embeddings",
    }
    recognition_order = 0
    notable = re.compile(rb'"(?:error"|finish_reason"\s*:\s*"|usage"\s*:\s*\{|choices"\s*:\s*\[\])')

    def recognises(self, message: Json) -> bool:
        return "choices" in message or message.get("object") == "list"

    def read(self, message: Json, response: ParsedResponse) -> bool:
        if response.response_id is None or response.model is None:
            dialect.read_identity(message, response)
        if message.get("object") == "error":  # SGLang, and vLLM before 0.10
            dialect.read_error(message, response)
        choices, usage = message.get("choices"), message.get("usage")
        if "timings" in message and "predicted_n" in (timings := as_object(message["timings"])):
            _read_llama_cpp_counts(as_objects(choices), as_object(usage), timings, response)
        elif type(usage) is dict:
            _read_usage(usage, response)
        has_output = False
        for choice in choices if type(choices) is list else ():
            if type(choice) is not dict:
                continue
            delta = choice.get("delta")
            if choice.get("text") or (type(delta) is dict and any(map(delta.get, _OUTPUT_FIELDS))):
                has_output = True
            if ending := choice.get("finish_reason"):
                dialect.read_ending(ending, _ENDINGS, response)
                # vLLM names the stop string or token that matched.
                matched = choice.get("stop_reason")
                if ending == "stop" and matched is not None:
                    by_string = isinstance(matched, str)
                    response.stop_condition = "stop_string" if by_string else "stop_token"
        return has_output

    def error_body(self, problem: Problem) -> Json:
        kind = "rate_limit_error" if problem.status == 429 else "server_error"
        error = {"message": problem.message, "type": kind, "param": None, "code": problem.code}
        return {"error": error}


def _read_usage(usage: Json, response: ParsedResponse) -> None:
    cached = as_object(usage.get("prompt_tokens_details")).get("cached_tokens")
    dialect.read_counts(
        response, usage.get("prompt_tokens"), usage.get("completion_tokens"), cached
    )


def _read_llama_cpp_counts(
    choices: list[Json], usage: Json, timings: Json, response: ParsedResponse
) -> None:
    """llama.cpp counts each choice apart, in its last frame, even if no usage was asked for."""
    # A body with several choices has the counts of the first only. Before a choice has finished,
    # they are partial, or left over from the slot's last request.
    if len(choices) > 1 or not all(choice.get("finish_reason") for choice in choices):
        return
    earlier_output = response.output_tokens
    cached, computed = as_count(timings.get("cache_n")), as_count(timings.get("prompt_n"))
    prompt = None if cached is None or computed is None else cached + computed
    dialect.read_counts(response, prompt, timings["predicted_n"], cached)
    _read_usage(usage, response)
    if earlier_output is not None:
        # Nothing says whether the choices share a prompt or each has its own.
        response.input_tokens = response.cached_tokens = None
        response.output_tokens = earlier_output + (as_count(timings["predicted_n"]) or 0)


DIALECT = OpenAi()
