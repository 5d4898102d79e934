"""Watches a response on its way out. The app's messages pass unchanged, but for added headers."""

import sys

from starlette.types import Message, Send

from inferpulse.node.load_reports import orca_header
from inferpulse.requests import wire_reports
from inferpulse.requests.outcome import Verdict
from inferpulse.requests.record import Record
from inferpulse.runtime import Runtime
from inferpulse.wire.dialect import Dialect
from inferpulse.wire.response import BodyReader, open_reader

Headers = list[tuple[bytes, bytes]]
REQUEST_ID_HEADER = b"x-pulse-request-id"
CLIENT_LEFT = Verdict("cancelled", "client_disconnected")


class SendWrapper:
    __slots__ = (
        "_dialect",
        "_load_format",
        "_now",
        "_record",
        "_runtime",
        "_send",
        "_send_chunk",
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
        send_chunk: Send,
        runtime: Runtime,
        record: Record,
        dialect: Dialect,
        load_format: bytes | None,
    ) -> None:
        self.reader: BodyReader | None = None
        self.started = self.complete = self.fixed_length = False
        # The last send carries the end of the answer, so a disconnect during it is not a cancel.
        self.ending = False
        # Set with the outcome, when we take the response over.
        self.muted = False
        self.sending = 0
        self._send = send
        self._send_chunk = send_chunk
        self._runtime = runtime
        self._record = record
        self._dialect = dialect
        self._load_format = load_format
        self._now = runtime.clock.monotonic

    async def send(self, message: Message) -> None:
        record, ending = self._record, False
        # Loaded first, since Python is slow to call an attribute that is not a method.
        reader, clock, send = self.reader, self._now, self._send_chunk
        try:
            if reader is None or record.outcome or message["type"] != "http.response.body":
                if self.muted:
                    return
                send = self._send
                message, ending = self._watch_unread(message)
            elif (
                reader.feed(message.get("body", b""), now := clock())
                or now >= record.progress_due
                or not message.get("more_body")
            ):
                last = not message.get("more_body")
                send = self._send if last else send
                ending = self._examine(reader, now, last)
        except Exception as error:
            send = self._send
            ending = self._stop_reading(message, error)
        self.sending += 1
        try:
            await send(message)
        except OSError:  # how a server that follows ASGI 2.4 says that the client has gone
            self._runtime.requests.settle(record, CLIENT_LEFT)
            raise
        finally:
            self.sending -= 1
        if ending:
            self._runtime.requests.settle(record)

    def our_headers(self) -> Headers:
        headers = [(REQUEST_ID_HEADER, self._record.id.encode())]
        wanted = self._load_format and self._load_format.strip().lower()
        if wanted in (b"text", b"json") or self._runtime.config.load_header:
            node = self._runtime.node
            rates = node.requests_per_s, node.errors_per_s
            load = orca_header(node.capacity(), node.load(), *rates, as_json=wanted == b"json")
            headers.append((b"endpoint-load-metrics", load))
        return headers

    def _examine(self, reader: BodyReader, now: float, last: bool) -> bool:
        record, answer = self._record, self._record.answer
        if last:
            self.complete = True
            reader.close(now)
        is_news = not record.wire_generating or now >= record.progress_due
        if is_news and answer.chunks and not record.engine_bound:
            self._runtime.requests.apply(record, wire_reports.answer_advanced)
        self.ending = last or answer.ended or answer.error is not None
        return self.ending

    def _watch_unread(self, message: Message) -> tuple[Message, bool]:
        """A message that no reader takes, and whether it ends the response."""
        kind = message["type"]
        if kind == "http.response.start" and not self.started:
            self.started = True
            return self._start(message), False
        if kind in ("http.response.pathsend", "http.response.zerocopysend"):
            self._record.answer.unparsed = "unknown_format"
        elif kind != "http.response.body":
            return message, False
        self.complete = self.ending = not message.get("more_body")
        return message, self.complete

    def _start(self, message: Message) -> Message:
        record, runtime = self._record, self._runtime
        # The headers may be a generator: the list replaces it before anything can go wrong.
        headers = message["headers"] = list(message.get("headers") or ())
        found = {}
        for name, value in headers:
            found[bytes(name).lower()] = value
        status, content_type = int(message["status"]), bytes(found.get(b"content-type", b""))
        self.fixed_length = b"content-length" in found
        if record.outcome is None:
            record.status_code = status
            # Starlette sends its 500 from inside its `except`, and raises only afterwards.
            if status >= 500 and (error := sys.exception()) is not None:
                runtime.failures.app_raised(record, error)
            encoding = bytes(found.get(b"content-encoding", b""))
            self.reader = open_reader(self._dialect, record.answer, content_type, encoding)
            if status < 300:
                whole = self.fixed_length or b"json" in content_type or not content_type
                record.stream = self.reader.streams or not whole
                runtime.requests.apply(record, wire_reports.answer_began)
        if REQUEST_ID_HEADER in found:  # from an inferpulse further upstream
            headers = [header for header in headers if header[0].lower() != REQUEST_ID_HEADER]
            del found[REQUEST_ID_HEADER]
        ours = self.our_headers()
        if ours[-1][0] in found:  # the app reports its load by itself
            ours.pop()
        return {**message, "headers": headers + ours}

    def _stop_reading(self, message: Message, error: Exception) -> bool:
        self.reader = None
        self._record.answer.unparsed = "internal_error"
        self._runtime.errors.record("wire_reader", error)
        is_body = message.get("type") == "http.response.body"
        self.complete = self.ending = is_body and not message.get("more_body")
        return self.complete
