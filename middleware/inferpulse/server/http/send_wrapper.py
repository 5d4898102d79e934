"""Watches a response on its way out. The app's messages pass unchanged, but for added headers."""

import asyncio
import math
import sys

from starlette.types import Message, Send

from inferpulse.schema.engine import MAX_SEQUENCES
from inferpulse.schema.facts import ResponseStarted
from inferpulse.schema.intervals import LONG_GAP_S, SLOW_SEND_S
from inferpulse.server.http.refusals import Headers
from inferpulse.server.http.request_services import RequestServices
from inferpulse.server.http.response_state import NEXT, ResponseState
from inferpulse.server.requests.state import RequestState, Verdict
from inferpulse.server.requests.verdict import CLIENT_LEFT
from inferpulse.server.wire.dialect import Dialect, Problem
from inferpulse.server.wire.reader import MAX_TEXT_BYTES, NO_TEMPLATE, ResponseReader
from inferpulse.server.wire.response import open_reader

REQUEST_ID_HEADER = b"x-pulse-request-id"
NODE_HEADER = b"x-pulse-node"
_BODY = "http.response.body"


class SendWrapper:
    __slots__ = (
        "_dialect",
        "_endings_sent",
        "_load_format",
        "_loop_watch",
        "_now",
        "_progress_due",
        "_response",
        "_send",
        "_send_chunk",
        "_services",
        "_state",
        "_stream_unknown",
        "_template",
        "pending_sends",
        "reader",
        "stage",
    )

    def __init__(
        self,
        send: Send,
        send_chunk: Send,
        services: RequestServices,
        state: RequestState,
        dialect: Dialect,
        load_format: bytes | None,
    ) -> None:
        self.stage = ResponseState.NOT_STARTED
        self.reader: ResponseReader | None = None
        # Calls of the server's `send` that have not returned, as when the client does not read.
        self.pending_sends = 0
        self._template = NO_TEMPLATE
        self._send = send
        self._send_chunk = send_chunk
        self._services = services
        self._state = state
        self._response = state.response
        # When the companion is next told of the chunks, if no engine reports the tokens.
        self._progress_due = 0.0
        self._loop_watch = services.loop_watch
        self._dialect = dialect
        self._load_format = load_format
        # The headers left it open whether the response streams.
        self._stream_unknown = False
        # The finish reason and the ended choices, as of the last send that returned.
        self._endings_sent: tuple[str | None, int] = (None, 0)
        self._now = services.clock.monotonic

    @property
    def is_sending_last_message(self) -> bool:
        """A client that leaves now has had the whole answer, so it did not cancel."""
        ended = self.stage in (ResponseState.ENDING, ResponseState.COMPLETE)
        return ended and self.pending_sends > 0

    @property
    def can_be_cut(self) -> bool:
        """What follows a whole response is the app's background work, which is not ours to cut."""
        if self.stage is ResponseState.COMPLETE:
            return self.pending_sends > 0
        return self.stage is not ResponseState.TAKEN_OVER

    def close_early(self, verdict: Verdict) -> None:
        """The client or the server has ended the exchange. An answer that was already whole is
        judged as if the response had ended, and any other gets the verdict."""
        state, reader = self._state, self.reader
        is_whole = False
        if reader is not None and state.answered_at is None and reader.backlog is None:
            with self._services.errors.guard("wire_reader"):
                # The engine knows of choices that have not yet sent a frame.
                ended = self._response.choices_ended.bit_count()
                all_began = not 0 < ended < min(len(state.sequences), MAX_SEQUENCES)
                if is_whole := all_began and reader.has_whole_answer():
                    reader.close(self._now())
        self._services.requests.close_exchange(state, None if is_whole else verdict)

    async def send(self, message: Message) -> None:
        """This runs for every token, so an ordinary chunk calls nothing else."""
        # Copied to locals, since Python is slow to call an attribute that is not a method.
        clock, send, response = self._now, self._send_chunk, self._response
        now, (head, tail, surround), is_plain = clock(), self._template, False
        # Whether the message ends the answer; `None` if it holds nothing notable.
        ends: bool | None = None
        try:
            body = message["body"]
            # With no text, it is a keep-alive.
            if 0 < (size := len(body) - surround) <= MAX_TEXT_BYTES and message["more_body"]:
                text = body.removeprefix(head).removesuffix(tail)
                # Text with no quotation mark, LF or CR cannot end the string or the line it is in.
                is_plain = len(text) == size and not (34 in text or 10 in text or 13 in text)
        except (KeyError, TypeError, AttributeError):  # another message, or a memoryview
            pass
        is_open, is_due = self._state.answered_at is None, now >= self._progress_due
        gap = now - response.last_chunk_at
        if is_plain and is_open and gap < LONG_GAP_S and not is_due:
            if gap > response.longest_gap_s:
                response.longest_gap_s = gap
            response.last_chunk_at = now
            response.chunks += 1
        else:
            reader, more = self.reader, message.get("more_body")
            try:
                if reader is None or message["type"] != _BODY or not is_open:
                    send, (message, ends) = self._send, self._watch_unparsed(message)
                elif reader.feed(message.get("body", b""), now) or is_due or not more:
                    send = send if more else self._send
                    if reader.backlog is None:
                        ends = self._watch_parsed(reader, now, last=not more)
                    else:
                        ends, now = await self._read_backlog(reader, now, last=not more), clock()
            except Exception as error:
                send, ends = self._send, self._stop_reading(message, error)
            if self.stage is ResponseState.TAKEN_OVER:
                return
            self._template = NO_TEMPLATE if self.reader is None else self.reader.template
        self.pending_sends += 1
        response.sending_since, checks = now, self._loop_watch.checks
        try:
            await send(message)
        except OSError:  # how a server that follows ASGI 2.4 says that the client has gone
            self._send_failed(message)
            raise
        finally:
            self.pending_sends -= 1
            # Only a send that let the loop run can have waited. That saves reading the clock.
            if self._loop_watch.checks != checks and self._state.answered_at is None:
                self._note_wait(now)
            response.sending_since = None
        if ends and self._state.outcome is None:
            self._services.requests.close_exchange(self._state)
        elif ends is not None:
            self._endings_sent = response.finish_reason, response.choices_ended

    def take_over(self, problem: Problem) -> bytes | None:
        """Discard what the app sends from now on. Returns the frame that tells the client of
        the problem, if one can be added to what has been sent."""
        before, self.stage = self.stage, NEXT[self.stage, ResponseState.TAKEN_OVER]
        # A send that has not returned may or may not reach the client, so no frame can follow it.
        if before is not ResponseState.OPEN or self.pending_sends or self.reader is None:
            return None
        return self.reader.error_frame(problem)

    def our_headers(self) -> Headers:
        state = self._state
        node_id = self._services.node_id
        headers = [(REQUEST_ID_HEADER, state.id.encode()), (NODE_HEADER, node_id.encode())]
        wanted = self._load_format and self._load_format.strip().lower()
        if wanted in (b"text", b"json") or self._services.config.load_header:
            load = self._services.node.load_header(as_json=wanted == b"json")
            headers.append((b"endpoint-load-metrics", load))
        return headers

    def _send_failed(self, message: Message) -> None:
        """The reader has seen the message, but the client has not."""
        endings = self._response.finish_reason, self._response.choices_ended
        if not message.get("body") or (endings[0] is not None and endings == self._endings_sent):
            self.close_early(CLIENT_LEFT)
        else:
            self._services.requests.close_exchange(self._state, CLIENT_LEFT)

    async def _read_backlog(self, reader: ResponseReader, now: float, *, last: bool) -> bool:
        """Reads a large chunk, and lets the loop run between its slices."""
        self._template = NO_TEMPLATE
        while reader.backlog is not None:
            await asyncio.sleep(0)
            if self._state.answered_at is not None:
                self.reader = None
                if last:
                    self.stage = NEXT[self.stage, ResponseState.COMPLETE]
                return False
            reader.read_slice(now)
        return self._watch_parsed(reader, now, last=last)

    def _watch_parsed(self, reader: ResponseReader, now: float, last: bool) -> bool:
        """Returns whether the message ends the answer."""
        state, response = self._state, self._state.response
        if last:
            self.stage = NEXT[self.stage, ResponseState.COMPLETE]
            reader.close(now)
        if self._stream_unknown and (streams := reader.streams) is not None:
            self._stream_unknown = False
            if streams != state.stream and (status := state.status_code):
                self._note_start(status, streams)
        if response.chunks and now >= self._progress_due:
            self._note_output(now)
        if response.ended or response.error is not None:
            self.stage = NEXT[self.stage, ResponseState.ENDING]
            return True
        return last

    def _watch_unparsed(self, message: Message) -> tuple[Message, bool | None]:
        """For a message that no reader takes. Returns the one to send, and whether it ends."""
        kind = message["type"]
        if kind == "http.response.start" and self.stage is ResponseState.NOT_STARTED:
            return self._start(message), None
        if kind in ("http.response.pathsend", "http.response.zerocopysend"):
            if self.reader is not None and self._state.answered_at is None:
                self.reader.mark_unparsed("unknown_format")
        elif kind != _BODY:
            return message, None
        if message.get("more_body"):
            return message, None
        self.stage = NEXT[self.stage, ResponseState.COMPLETE]
        return message, True

    def _start(self, message: Message) -> Message:
        state, services = self._state, self._services
        try:
            # The headers may be a generator: the list replaces it before anything can go wrong.
            headers = message["headers"] = list(message.get("headers") or ())
            found = {}
            for name, value in headers:
                found[bytes(name).lower()] = value
            if b"content-length" in found:
                self.stage = NEXT[self.stage, ResponseState.OPEN_FIXED_LENGTH]
        finally:
            self.stage = NEXT[self.stage, ResponseState.OPEN]
        if state.answered_at is None:
            status, content_type = int(message["status"]), bytes(found.get(b"content-type", b""))
            # Starlette sends its 500 from inside its `except`, and raises only afterwards.
            if status >= 500 and (error := sys.exception()) is not None:
                services.failures.app_raised(state, error)
            encoding = bytes(found.get(b"content-encoding", b""))
            sized = b"content-length" in found
            reader = open_reader(
                self._dialect, state.response, content_type, encoding, status, sized=sized
            )
            self.reader, streams = reader, reader.streams
            if streams is None:
                self._stream_unknown = True
                streams = not sized and state.stream is True
            elif not streams:
                streams = not (sized or b"json" in content_type or not content_type)
            self._note_start(status, streams)
        for name in (REQUEST_ID_HEADER, NODE_HEADER):
            if found.pop(name, None) is not None:  # from an inferpulse further upstream
                headers = [header for header in headers if header[0].lower() != name]
        ours = self.our_headers()
        if (name := ours[-1][0]) in found:  # the app reports its load by itself
            if services.node.gate.adaptive is None:
                ours.pop()
            else:  # but cannot see the backlog, which is here
                headers = [header for header in headers if header[0].lower() != name]
        return {**message, "headers": headers + ours}

    def _note_start(self, status: int, streams: bool) -> None:
        state = self._state
        state.status_code, state.stream = status, streams if status < 300 else state.stream
        self._response.is_receipt |= status == 202
        self._services.link.record(ResponseStarted(self._now(), state.id, status, streams))

    def _note_output(self, now: float) -> None:
        """The first chunk of output, or progress is due."""
        state = self._state
        if state.reporter is None and state.catch_up is not None:
            state.catch_up()
        if state.reporter == "engine":
            self._progress_due = math.inf
            return
        self._progress_due = now + self._services.config.progress_interval
        is_first, state.reporter = state.reporter is None, "wire"
        state.first_output_at = self._response.first_chunk_at
        self._services.requests.tell_response(state)
        for notify in self._services.requests.reports.on_first_token if is_first else ():
            notify()

    def _note_wait(self, since: float) -> None:
        """A send has let the loop run, so it may have waited for the client."""
        response, now = self._response, self._now()
        if now - since > SLOW_SEND_S:
            response.sending_since = None
            response.note_send(since, now)
            self._services.requests.tell_response(self._state)

    def _stop_reading(self, message: Message, error: Exception) -> bool:
        self.reader = None
        self._response.unparsed = "internal_error"
        self._services.errors.record("wire_reader", error)
        return message.get("type") == _BODY and bool(self._watch_unparsed(message)[1])
