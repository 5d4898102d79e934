"""OpenAI chat, completions and embeddings."""

from typing import ClassVar

from inferpulse.server.wire import dialect
from inferpulse.server.wire.dialect import Dialect, Json, Problem, as_count, as_object, as_objects
from inferpulse.server.wire.parsed import ParsedResponse
from inferpulse.server.wire.usage import read_choice_usage, read_counts, read_usage
from inferpulse.server.wire.whole import MAX_CHOICES, note_choice

_TEXT_FIELDS = ("content", "reasoning", "reasoning_content", "refusal")
_OUTPUT_FIELDS = frozenset((*_TEXT_FIELDS, "reasoning_details", "thinking", "audio", "images"))


class OpenAi(Dialect):
    paths = {
        "/v1/chat/completions": "chat",
        "/chat/completions": "chat",
        "/v1/completions": "text_completion",
        "/v1/embeddings": "embeddings",
    }
    recognition_order: ClassVar[int | None] = 0
    ends_with_done = True
    text_keys: ClassVar[tuple[str, ...]] = (*_TEXT_FIELDS, "text", "arguments")
    output_mark = b'"choices":'
    notable = rb'error"\s*:|finish_reason"\s*+:\s*+"[^"]|usage"\s*+:\s*+\{'

    def recognises(self, message: Json) -> bool:
        return "choices" in message or message.get("object") == "list"

    def is_frame(self, message: Json) -> bool:
        # A text completion's frames look like its whole answer, but for a null reason.
        return self.is_partial(message) or any(
            "message" not in choice and choice.get("finish_reason", "") is None
            for choice in as_objects(None if message.get("usage") else message.get("choices"))
        )

    def is_partial(self, document: Json) -> bool:
        return str(document.get("object")).endswith(".chunk") or any(
            "message" not in choice and "delta" in choice
            for choice in as_objects(document.get("choices"))
        )

    def answers_every_choice(self, document: Json) -> bool:
        choices = as_objects(document.get("choices"))
        return all(choice.get("finish_reason") or _holds_output(choice) for choice in choices)

    def read(self, message: Json, response: ParsedResponse) -> bool:
        choices, usage = message.get("choices"), message.get("usage")
        if "x_groq" in message:
            extra = as_object(message["x_groq"])
            usage = usage or extra.get("usage")
            if extra.get("error"):
                dialect.read_error(extra, response)
        is_list = choices is None and message.get("object") == "list"
        if "timings" in message and "predicted_n" in (timings := as_object(message["timings"])):
            _read_llama_cpp_counts(as_objects(choices), as_object(usage), timings, response)
        elif type(usage) is dict:
            only_choice = choices[0] if type(choices) is list and len(choices) == 1 else None
            if not (type(only_choice) is dict and _read_own_usage(usage, only_choice, 0, response)):
                read_usage(usage, response, generates=not is_list)
        if type(choices) is not list:
            response.has_no_ending |= is_list or bool(choices)
            return False
        has_output = False
        for position, choice in enumerate(choices):
            if type(choice) is dict:
                has_output |= _read_choice(choice, position, response)
        return has_output

    def error_body(self, problem: Problem) -> Json:
        kind = "rate_limit_error" if problem.status == 429 else "server_error"
        error = {"message": problem.message, "type": kind, "param": None, "code": problem.code}
        return {"error": error}


def _read_choice(choice: Json, position: int, response: ParsedResponse) -> bool:
    """Returns whether it held output."""
    ending = choice.get("finish_reason")
    # In a body, some servers give every choice the same index.
    index = position if "message" in choice and "delta" not in choice else choice.get("index")
    if ending and "usage" in choice:  # Moonshot
        _read_own_usage(as_object(choice["usage"]), choice, position, response)
    note_choice(response, position if index is None else index, ended=bool(ending))
    if choice.get("error"):
        dialect.read_error(choice, response)
    if ending:
        dialect.read_ending(ending, response)
        # vLLM names the stop string or token that matched.
        if ending == "stop" and (matched := choice.get("stop_reason")) is not None:
            response.stop_condition = "stop_string" if isinstance(matched, str) else "stop_token"
    return _holds_output(choice)


def _read_own_usage(usage: Json, choice: Json, position: int, response: ParsedResponse) -> bool:
    """Returns false if the usage is the whole response's: it comes after the choice has ended."""
    index = choice.get("index", position)
    if type(index) is not int or not 0 <= index < MAX_CHOICES:
        return False
    if response.choices_ended >> index & 1:
        return False
    # A chat has one prompt. A completion numbers each prompt's choices together.
    prompt = index // response.choices_requested if "text" in choice else 0
    read_choice_usage(usage, index, prompt, response)
    return True


def _holds_output(choice: Json) -> bool:
    delta = choice.get("delta", choice.get("message"))
    if type(delta) is dict:
        for name, value in delta.items():
            if value and (name in _OUTPUT_FIELDS or (name != "role" and _is_call(name, value))):
                return True
        delta = None
    return bool(delta or choice.get("text") or choice.get("token_ids"))


def _is_call(name: str, value: object) -> bool:
    """Whether a field of a delta starts a tool call or adds to one."""
    if name == "function_call":
        return any(as_object(value).values())
    if name != "tool_calls" or type(value) is not list:
        return False
    return any(
        "function" not in call or call.get("id") or any(as_object(call["function"]).values())
        for call in map(as_object, value)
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
    read_counts(response, prompt, timings["predicted_n"], cached)
    read_usage(usage, response)
    if earlier_output is not None:
        # Nothing says whether the choices share a prompt or each has its own.
        response.input_tokens = response.cached_tokens = None
        response.output_tokens = earlier_output + (as_count(timings["predicted_n"]) or 0)


DIALECT = OpenAi()
