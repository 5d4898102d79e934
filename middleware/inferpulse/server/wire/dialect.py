"""What each API dialect provides, and tolerant accessors for JSON of unknown shape."""

import re
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import msgspec

from inferpulse.schema.codes import FailReason, FinishReason, Operation, StopCondition
from inferpulse.schema.fault import classify_error
from inferpulse.server.wire.parsed import ParsedResponse

Json = dict[str, Any]
Ending = tuple[FinishReason, StopCondition | None]

# No request has this many tokens. A server's marker for "none" often has, such as 2**31 - 1.
MAX_COUNT = 10**9

_CONTEXT_ERRORS = ("context_length_exceeded", "exceed_context_size_error")
_LENGTH_PARAMETERS = ("input_tokens", "input_text")
# Servers borrow one another's words, so every dialect takes them all, in either case.
_WORDS_BY_ENDING: dict[Ending, str] = {
    ("stop", None): "stop complete",
    ("stop", "end_of_sequence"): "eos eos_token end_turn",
    ("stop", "stop_string"): "stop_sequence word",
    ("length", None): (
        "length limit max_tokens max_output_tokens model_length model_context_window_exceeded"
    ),
    ("tool_calls", "tool_call"): "tool_calls tool_call tool_use function_call",
    ("content_filter", None): "content_filter content_filtered refusal safety sensitive",
}
_ENDINGS = {word: ending for ending, words in _WORDS_BY_ENDING.items() for word in words.split()}
_FAILURES: dict[str, FailReason] = {
    "abort": "engine_abort",
    "aborted": "engine_abort",
    "cancelled": "engine_abort",
    "error": "engine_error",
    "insufficient_system_resource": "engine_abort",
    "network_error": "engine_error",
}


class Problem(NamedTuple):
    """An error of ours, to be told to a client."""

    status: int
    code: str
    message: str


class Route(NamedTuple):
    dialect: "Dialect"
    operation: Operation
    always_streams: bool = False

    @property
    def has_first_token(self) -> bool:
        return self.dialect.generates and self.operation != "embeddings"

    def streams(self, asked: bool | None) -> bool | None:
        """Whether the response will stream, given the request's `stream` field."""
        if self.operation == "embeddings":
            return None
        return self.always_streams or (self.dialect.streams_by_default and asked is None) or asked


class Dialect(ABC):
    # Its routes. These are tracked under any prefix, so that mounted apps work.
    paths: ClassVar[dict[str, Operation]] = {}
    # These are words that other routes end in too (`/reports/generate`), so only at the root.
    root_paths: ClassVar[dict[str, Operation]] = {}
    # Those of either kind that stream whatever the request says.
    streaming_paths: ClassVar[tuple[str, ...]] = ()
    # When a response is not in its route's dialect, the others are tried, lowest first. With
    # `None` it is tried only on its own routes.
    recognition_order: ClassVar[int | None] = 100
    # Whether its answers are made token by token.
    generates: ClassVar[bool] = True
    # Whether a 200 with nothing in it is a failure on its routes.
    needs_answer: ClassVar[bool] = True
    # Whether it answers a batch with a JSON list of its usual answers.
    batches_are_lists: ClassVar[bool] = False
    # Whether `data: [DONE]` is its sign of an ending.
    ends_with_done: ClassVar[bool] = False
    # After the first token, a frame is taken for output without being parsed if it has a string
    # under one of `text_keys`, has `output_mark`, and has no quotation mark that is followed by
    # `notable`. That must match every frame with text that also holds an ending, usage or an
    # error; matching more only costs time. Each of its alternatives is a key and its colon.
    # Quotes inside JSON strings are escaped, so generated text cannot pose as a key.
    text_keys: ClassVar[tuple[str, ...]]
    output_mark: ClassVar[bytes]
    notable: ClassVar[bytes] = rb'error"\s*:'
    streams_by_default: ClassVar[bool] = False

    def __init__(self) -> None:
        keys = [key.encode() for key in self.text_keys]
        self.find_text = re.compile(rb'"(?:%b)": ?"([^"]++)"[,}]' % b"|".join(keys)).search
        self.text_starts = frozenset(
            b'"%b":%b"' % (key, gap) for key in keys for gap in (b"", b" ")
        )
        # One flat list of choices, each of which starts with a letter, is the fastest to search.
        wanted = b"|".join((*(key + b'": ?"(?!")' for key in keys), self.notable))
        # These find each start of a text, and all that is notable. The second is for a stream that
        # has had only its first choice, in which another's index is notable.
        self.scan = re.compile(b'"(?:%b)' % wanted).findall
        self.scan_one_choice = re.compile(b'"(?:%b|index": ?[1-9])' % wanted).findall

    def routes(self, paths: dict[str, Operation]) -> dict[str, Route]:
        return {
            path: Route(self, operation, path in self.streaming_paths)
            for path, operation in paths.items()
        }

    @abstractmethod
    def recognises(self, message: Json) -> bool:
        """Whether a frame or a whole body is in this dialect."""

    @abstractmethod
    def read(self, message: Json, response: ParsedResponse) -> bool:
        """Copy a frame's or a body's facts into `response`. Returns whether it held output."""

    @abstractmethod
    def is_frame(self, message: Json) -> bool:
        """Whether a message in this dialect can only be part of a stream."""

    def is_partial(self, document: Json) -> bool:
        """Whether a whole JSON body says of itself that more was to come."""
        return self.is_frame(document)

    def answers_every_choice(self, document: Json) -> bool:
        """Whether each choice of a whole JSON body has output or an ending."""
        return True

    def identity(self, message: Json) -> Json:
        """The part of the message that has the response's `id` and `model`."""
        return message

    @abstractmethod
    def error_body(self, problem: Problem) -> Json: ...

    def error_event(self, problem: Problem) -> bytes:
        """The problem as a server-sent event."""
        return b"data: " + msgspec.json.encode(self.error_body(problem)) + b"\n\n"


def read_error(error: object, response: ParsedResponse) -> None:
    """Note an error, or the message that holds one. Its text is not kept: it may quote the
    request."""
    response.error = response.error or "error_frame"
    fault, status = classify_error(error)
    if response.fault in (None, "unknown"):
        response.fault = fault
    response.error_code = response.error_code or status
    details = as_object(as_object(error).get("error")) or as_object(error)
    response.context_exhausted |= (
        details.get("code") in _CONTEXT_ERRORS
        or details.get("type") in _CONTEXT_ERRORS
        or details.get("param") in _LENGTH_PARAMETERS
    )


def read_ending(word: object, response: ParsedResponse) -> None:
    if not isinstance(word, str) or not word:
        return
    if (word := word.lower()) in _FAILURES:
        response.error = response.error or _FAILURES[word]
    else:
        response.finish_reason, response.stop_condition = _ENDINGS.get(word, ("other", None))


def as_object(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def as_objects(value: object) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def as_count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < MAX_COUNT else None
