"""Watches a response on its way out. The app's messages pass unchanged, but for added headers."""

import sys
from collections.abc import Callable

from starlette.types import Message, Send

from inferpulse.requests import wire_reports
from inferpulse.requests.outcome import Verdict
from inferpulse.requests.record import Record
from inferpulse.runtime import Runtime
from inferpulse.wire.dialect import Dialect
from inferpulse.wire.response import BodyReader, open_reader

Headers = list[tuple[bytes, bytes]]
REQUEST_ID_HEADER = b"x-pulse-request-id"
CLIENT_LEFT = Verdict("cancelled", "client_disconnected")


class Outbox:
    __slots__ = (
        "_dialect",
        "_extra_headers",
        "_now",
        "_record",
        "_runtime",
        "_send",
        "complete",
        "ending",
        "fixed_length",
        "muted",
        "reader",
        "sending",
        "started",
    )

    def __init__(
        self,
        send: Send,
        runtime: Runtime,
        record: Record,
        dialect: Dialect,
        extra_headers: Callable[[], Headers],
    ) -> None:
        self.reader: BodyReader | None = None
        self.started = self.complete = self.fixed_length = False
        # The send in progress carries the end of the answer, so a disconnect is not a cancel.
        self.ending = False
        self.muted = False
        self.sending = 0
        self._send = send
        self._runtime = runtime
        self._record = record
        self._dialect = dialect
        self._extra_headers = extra_headers
        self._now = runtime.clock.monotonic

    async def send(self, message: Message) -> None:
        if self.muted:
            return
        record, reader, ending = self._record, self.reader, False
        try:
            if message["type"] != "http.response.body":
                message, ending = self._watch_other(message)
            elif reader is not None and record.outcome is None:
                now, body = self._now(), message.get("body", b"")
                if (
                    reader.feed(body if type(body) is bytes else bytes(body), now)
                    or now >= record.progress_due
                    or not message.get("more_body")
                ):
                    ending = self._examine(reader, now, last=not message.get("more_body"))
            else:
                ending = self.complete = not message.get("more_body")
        except Exception as error:
            ending = self._stop_reading(message, error)
        self.sending += 1
        self.ending = ending
        try:
            await self._send(message)
        except OSError:  # how a server that follows ASGI 2.4 says that the client has gone
            self._runtime.requests.settle(record, CLIENT_LEFT)
            raise
        finally:
            self.sending -= 1
            self.ending = False
        if ending:
            self._runtime.requests.settle(record)

    def _examine(self, reader: BodyReader, now: float, *, last: bool) -> bool:
        answer = self._record.answer
        if last:
            self.complete = True
            reader.close(now)
        if answer.chunks and not self._record.engine_bound:
            self._runtime.requests.apply(self._record, wire_reports.answer_advanced)
        return last or answer.ended or answer.error is not None

    def _watch_other(self, message: Message) -> tuple[Message, bool]:
        kind = message["type"]
        if kind == "http.response.start" and not self.started:
            self.started = True
            return self._start(message), False
        if kind in ("http.response.pathsend", "http.response.zerocopysend"):
            self._record.answer.unparsed = "unknown_format"
            self.complete = not message.get("more_body")
            return message, self.complete
        return message, False

    def _start(self, message: Message) -> Message:
        record, runtime = self._record, self._runtime
        # The headers may be a generator: the list replaces it before anything can go wrong.
        headers = message["headers"] = list(message.get("headers") or ())
        found = {bytes(name).lower(): bytes(value) for name, value in headers}
        status, content_type = int(message["status"]), found.get(b"content-type", b"")
        self.fixed_length = b"content-length" in found
        if record.outcome is None:
            record.status_code = status
            # Starlette sends its 500 from inside its `except`, and raises only afterwards.
            if status >= 500 and (error := sys.exception()) is not None:
                runtime.failures.app_raised(record, error)
            encoding = found.get(b"content-encoding", b"")
            self.reader = open_reader(self._dialect, record.answer, content_type, encoding)
            if status < 300:
                whole = self.fixed_length or b"json" in content_type or not content_type
                record.stream = self.reader.streams or not whole
                runtime.requests.apply(record, wire_reports.answer_began)
        if REQUEST_ID_HEADER in found:  # from an inferpulse further upstream
            headers = [header for header in headers if header[0].lower() != REQUEST_ID_HEADER]
            del found[REQUEST_ID_HEADER]
        ours = [header for header in self._extra_headers() if header[0] not in found]
        return {**message, "headers": headers + ours}

    def _stop_reading(self, message: Message, error: Exception) -> bool:
        self.reader = None
        self._record.answer.unparsed = "internal_error"
        self._runtime.faults.record("wire_reader", error)
        self.complete = message.get("type") == "http.response.body" and not message.get("more_body")
        return self.complete
