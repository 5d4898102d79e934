"""What each API dialect provides, and tolerant accessors for JSON of unknown shape."""

import re
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import msgspec

from inferpulse.events.codes import FinishReason, Operation, StopCondition
from inferpulse.events.text import clean_text
from inferpulse.requests.parsed_response import ParsedResponse

Json = dict[str, Any]
Ending = tuple[FinishReason, StopCondition | None]

_CONTEXT_ERRORS = ("context_length_exceeded", "exceed_context_size_error")
_LENGTH_PARAMETERS = ("input_tokens", "input_text")


class Problem(NamedTuple):
    """An error of ours, to be told to a client."""

    status: int
    code: str
    message: str


class Route(NamedTuple):
    dialect: "Dialect"
    operation: Operation
    always_streams: bool = False

    def streams(self, asked: bool | None) -> bool | None:
        """Whether the response will stream, given the request's `stream` field."""
        if self.operation == "embeddings":
            return None
        return self.always_streams or (self.dialect.streams_by_default and asked is None) or asked


class Dialect(ABC):
    # Its POST routes. These are tracked under any prefix, so that mounted apps work.
    paths: ClassVar[dict[str, Operation]] = {}
    # These are words that other routes end in too (`/reports/generate`), so only at the root.
    root_paths: ClassVar[dict[str, Operation]] = {}
    # Those of either kind that stream whatever the request says.
    streaming_paths: ClassVar[tuple[str, ...]] = ()
    # When a response is not in its route's dialect, the others are tried, lowest first.
    recognition_order: ClassVar[int] = 100
    # After the first token, only a frame that matches this is parsed. It must match every frame
    # that holds an ending, usage, an error or a keep-alive; matching more only costs time.
    # Quotes inside JSON strings are escaped, so generated text cannot pose as a key.
    notable: ClassVar[re.Pattern[bytes]]
    streams_by_default: ClassVar[bool] = False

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
        """Copy a frame's or a body's facts into `answer`. Returns whether it held output."""

    @abstractmethod
    def error_body(self, problem: Problem) -> Json: ...

    def error_event(self, problem: Problem) -> bytes:
        """The problem as a server-sent event."""
        return b"data: " + msgspec.json.encode(self.error_body(problem)) + b"\n\n"


def read_error(error: object, response: ParsedResponse) -> None:
    """Note an error object or string. Its text is not kept: it may quote the request."""
    response.error = response.error or "error_frame"
    details = as_object(error)
    code = as_count(details.get("code"))
    response.error_code = code if code is not None and 400 <= code < 600 else None
    response.context_exhausted = (
        details.get("code") in _CONTEXT_ERRORS
        or details.get("type") in _CONTEXT_ERRORS
        or details.get("param") in _LENGTH_PARAMETERS
    )


def read_identity(message: Json, response: ParsedResponse) -> None:
    response.response_id = response.response_id or clean_text(message.get("id"))
    response.model = response.model or clean_text(message.get("model"))


def read_counts(
    response: ParsedResponse,
    input_tokens: object,
    output_tokens: object,
    cached_tokens: object = None,
) -> None:
    """A count that is absent or not a count leaves the earlier one in place."""
    if (count := as_count(input_tokens)) is not None:
        response.input_tokens = count
    if (count := as_count(output_tokens)) is not None:
        response.output_tokens = count
    if (count := as_count(cached_tokens)) is not None:
        response.cached_tokens = count


def read_ending(word: object, endings: dict[str, Ending], response: ParsedResponse) -> None:
    if not isinstance(word, str) or not word:
        return
    if word in ("abort", "error"):
        response.error = response.error or ("engine_abort" if word == "abort" else "engine_error")
    else:
        response.finish_reason, response.stop_condition = endings.get(word, ("other", None))


def as_object(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def as_objects(value: object) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def as_count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 2**48 else None
