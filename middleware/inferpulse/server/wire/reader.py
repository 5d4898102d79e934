"""What every response's reader does. None changes a byte, and each holds a bounded number."""

from inferpulse.schema.codes import Unparsed
from inferpulse.schema.text import clean_text
from inferpulse.server.wire.dialect import Dialect, Json, Problem, read_error
from inferpulse.server.wire.dialects import RECOGNISED_ANYWHERE
from inferpulse.server.wire.keep_alive import is_keep_alive_text
from inferpulse.server.wire.parsed import ParsedResponse
from inferpulse.server.wire.whole import fail_unfinished

# A chunk that is larger waits in `backlog`, to be read a slice at a time.
MAX_CHUNK_BYTES = 1024 * 1024
SLICE_BYTES = 256 * 1024
MAX_KEEP_ALIVE_BYTES = 4096

# What stands before and after the text in an ordinary frame, and their joint length.
Template = tuple[bytes, bytes, int]
# Every chunk is too short for it.
NO_TEMPLATE: Template = b"", b"", 2**29
MAX_TEXT_BYTES = 256


class ResponseReader:
    """By itself, the reader of a format that we cannot read."""

    __slots__ = (
        "_has_content",
        "_identified",
        "_model",
        "_needs_answer",
        "backlog",
        "dialect",
        "recognised",
        "response",
        "template",
    )

    def __init__(self, dialect: Dialect, response: ParsedResponse, needs_answer: bool) -> None:
        self.dialect = dialect
        self.response = response
        # While it is set, a chunk that fits it is ordinary, and need not be fed.
        self.template = NO_TEMPLATE
        self.recognised = self._identified = False
        # Whether anything has come that may be an answer in a format that we cannot read.
        self._has_content = False
        self.backlog: memoryview | None = None
        self._needs_answer = needs_answer
        self._model: str | None = None

    @property
    def streams(self) -> bool | None:
        """Whether the response is a stream of frames; `None` until its bytes show that."""
        return False

    def has_whole_answer(self) -> bool:
        """Whether all that can still come is a formality, such as usage or `[DONE]`."""
        return False

    def error_frame(self, problem: Problem) -> bytes | None:
        """What to append to tell the client of a problem, if anything can be appended here."""
        return None

    def feed(self, chunk: bytes, now: float) -> bool:
        """Returns whether more has changed than the count of chunks, or there is a backlog."""
        if len(chunk) > MAX_KEEP_ALIVE_BYTES or not is_keep_alive_text(chunk):
            self.response.other_frames += 1
            self._has_content = True
        elif bytes(chunk).strip():  # a model may answer with just `pong`
            self._has_content = True
        return False

    def read_slice(self, now: float) -> None:
        """Read the next part of the backlog. The caller lets other work run in between."""
        if (backlog := self.backlog) is not None:
            self.backlog = None
            self.feed(bytes(backlog[:SLICE_BYTES]), now)
            self.backlog = backlog[SLICE_BYTES:] or None

    def close(self, now: float) -> None:
        if self._needs_answer and not self._has_content:
            fail_unfinished(self.response, answered=False, broke_off=False)

    def mark_unparsed(self, why: Unparsed) -> None:
        self.response.unparsed = self.response.unparsed or why

    def _defer(self, chunk: bytes, now: float) -> bool:
        self._read_backlog(now)
        self.backlog = memoryview(chunk) or None
        return True

    def _read_backlog(self, now: float) -> None:
        while self.backlog is not None:
            self.read_slice(now)

    def _find_dialect(self, message: Json) -> Dialect | None:
        """The route is only a first guess: `/generate` and users' paths speak many dialects."""
        if self.dialect.recognises(message):
            return self.dialect
        return next((found for found in RECOGNISED_ANYWHERE if found.recognises(message)), None)

    def _read(self, message: Json) -> bool:
        """Takes in a frame or a whole body. Returns whether it held output."""
        response = self.response
        if not self.recognised and (found := self._find_dialect(message)) is not None:
            self.dialect, self.recognised = found, True
        if ((error := message.get("error")) and isinstance(error, str | dict)) or (
            message.get("type") == "error" or message.get("object") == "error"
        ):
            read_error(message, response)
        if not self.recognised:
            return False
        counted = response.output_tokens
        has_output = self.dialect.read(message, response)
        if response.output_tokens != counted:
            response.chunks_counted = response.chunks + has_output
        if response.output_tokens == 0 and (has_output or response.chunks):
            response.output_tokens = None  # the server does not count them
        if not self._identified:
            self._read_identity(message, has_output)
        elif response.model is None and (response.ended or response.finish_reason is not None):
            named = self.dialect.identity(message)  # llama.cpp names it only in its last frame
            response.model = clean_text(named.get("model"))
            response.response_id = response.response_id or clean_text(named.get("id"))
        return has_output

    def _read_identity(self, message: Json, has_output: bool) -> None:
        """A keep-alive may bear a made-up id and model. So both can change until the answer
        itself begins, and the model, which becomes a label, is held back until then."""
        response, named = self.response, self.dialect.identity(message)
        if (response_id := named.get("id")) != response.response_id:
            response.response_id = clean_text(response_id) or response.response_id
        if (model := named.get("model")) != self._model:
            self._model = clean_text(model) or self._model
        self._identified = has_output or response.ended or response.finish_reason is not None
        if self._identified or named is not message:
            response.model = self._model
