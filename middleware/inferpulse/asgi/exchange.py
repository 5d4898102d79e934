"""One tracked request, from receipt until the app returns: admission, deadlines and cut-offs."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from starlette.types import ASGIApp, Receive, Scope, Send

from inferpulse.admission.gate import Ticket
from inferpulse.asgi.receive_wrapper import ReceiveWrapper
from inferpulse.asgi.refusals import PROBLEMS, send_problem
from inferpulse.asgi.send_wrapper import CLIENT_LEFT, SendWrapper
from inferpulse.events.clock import Timer, call_on
from inferpulse.events.codes import FailReason, TimeoutReason
from inferpulse.events.text import clean_text
from inferpulse.node.traffic import StreamActivity
from inferpulse.requests import wire_reports
from inferpulse.requests.handle import CURRENT, Request
from inferpulse.requests.outcome import Verdict, judge_failure
from inferpulse.runtime import Runtime
from inferpulse.wire.request_body import read_request
from inferpulse.wire.routes import Route

UPLOAD_TIMEOUT_S = 30.0
# A disconnect stops vLLM and a cancel does not, so the app first gets time to act on that.
CANCEL_AFTER_S = 1.0
_WANTED_HEADERS = {b"x-request-id", b"origin", b"expect", b"endpoint-load-metrics-format"}


class Exchange:
    __slots__ = (
        "_activity",
        "_answering",
        "_cancelled_app",
        "_client_left",
        "_headers",
        "_inbox",
        "_loop",
        "_outbox",
        "_record",
        "_route",
        "_runtime",
        "_scope",
        "_send",
        "_task",
        "_ticket",
        "_timers",
    )

    def __init__(
        self,
        runtime: Runtime,
        route: Route,
        path: str,
        scope: Scope,
        receive: Receive,
        send: Send,
        send_chunk: Send,
    ) -> None:
        self._runtime = runtime
        self._route = route
        self._scope = scope
        self._send = send
        self._loop = loop = asyncio.get_running_loop()
        self._task = asyncio.current_task(loop)
        self._headers: dict[bytes, bytes] = {}
        for name, value in scope.get("headers", ()):
            if name in _WANTED_HEADERS:
                self._headers[name] = value
        self._timers: list[Timer] = []
        self._answering: asyncio.Task[None] | None = None
        self._cancelled_app = self._client_left = False
        self._activity = 0
        self._ticket = Ticket()
        self._inbox = ReceiveWrapper(receive, self, loop)
        named = self._headers.get(b"x-request-id")
        client_id = clean_text(named.decode(errors="replace")) if named else None
        self._record = runtime.requests.open(clean_text(path) or "/", route.operation, client_id)
        if (find_parent := runtime.requests.find_trace_parent) is not None:
            try:
                self._record.trace_parent = find_parent(scope.get("headers", ()))
            except Exception as error:
                runtime.errors.record("tracing", error)
        load_format = self._headers.get(b"endpoint-load-metrics-format")
        self._outbox = SendWrapper(
            send, send_chunk, runtime, self._record, route.dialect, load_format
        )

    async def run(self, app: ASGIApp) -> None:
        runtime, record, store = self._runtime, self._record, self._runtime.requests
        context_token = CURRENT.set(Request(record, store))
        try:
            if self._take_slot_at_once() or await self._get_slot():
                await app(self._scope, self._inbox.receive, self._outbox.send)
                if record.outcome is None:
                    started = self._outbox.started
                    self._settle_failure("stream_incomplete" if started else "no_response")
        except asyncio.CancelledError:
            store.settle(record, Verdict("cancelled", "server_cancelled"))
            if not (self._cancelled_app and self._task and self._task.uncancel() == 0):
                raise
            self._cancelled_app = False
        except BaseException as error:
            with runtime.errors.guard("diagnosis"):
                runtime.failures.app_raised(record, error)
            self._settle_failure("exception")
            raise
        finally:
            CURRENT.reset(context_token)
            self._let_go()
            try:
                if self._answering is not None:
                    await self._answering
            finally:
                runtime.node.close(self, self._ticket, served=record.outcome == "completed")

    @property
    def undecided(self) -> bool:
        return self._record.outcome is None

    def flow(self, elapsed: float) -> StreamActivity:
        record, answer = self._record, self._record.answer
        before = self._activity
        self._activity = answer.chunks + answer.other_pieces + record.progress_updates
        was_blocked, record.client_blocked = record.client_blocked, self._outbox.sending > 0
        if record.outcome is not None or record.handed_at is None:
            return StreamActivity.UNKNOWN
        if self._activity != before:
            return StreamActivity.ADVANCED
        if record.client_blocked:
            record.client_blocked_s += elapsed if was_blocked else 0
            return StreamActivity.UNKNOWN
        return StreamActivity.WAITING if record.stream else StreamActivity.UNKNOWN

    def cut_off(self, reason: TimeoutReason) -> None:
        self._on_loop(partial(self._time_out, reason))

    def reconsider(self) -> None:
        if self._record.handed_at is None:
            self._on_loop(self._inbox.notify)

    def _take_slot_at_once(self) -> bool:
        """With no limit and nothing amiss, there is nothing to wait for."""
        runtime, config = self._runtime, self._runtime.config
        if config.request_timeout or config.first_token_timeout:
            self._arm(config.request_timeout, "request_timeout")
            self._arm(config.first_token_timeout, "first_token_timeout")
        if not runtime.node.open(self, self._ticket):
            return False
        if b"expect" not in self._headers:
            self._inbox.watch()
        runtime.requests.apply(self._record, wire_reports.admitted)
        return True

    async def _get_slot(self) -> bool:
        node, record = self._runtime.node, self._record
        self._ticket.wake = self.reconsider
        refusal = node.refusal()
        # The first read tells such a client to upload, which is the app's decision if not ours.
        asks_first = b"expect" in self._headers
        if asks_first and refusal:
            return self._refuse(Verdict("rejected", refusal, "node"))
        if refusal or node.admission.limited:
            # A slow upload must not hold a slot, and an unread one can reset our refusal.
            self._inbox.read_ahead = True
            self._inbox.take_over()
            await self._wait(lambda: self._inbox.arrived, UPLOAD_TIMEOUT_S, "upload_timeout")
        elif not asks_first:
            self._inbox.watch()
        if record.outcome is not None:
            return False
        turned_away = refusal or node.admit(self._ticket)
        if not turned_away and self._ticket.admitted_at is None:
            await self._wait_in_queue()
            turned_away = "unavailable" if node.health.refuses_work else None
        self._inbox.read_ahead = False
        if turned_away:
            return self._refuse(Verdict("rejected", turned_away, "node"))
        self._runtime.requests.apply(record, wire_reports.admitted)
        return record.outcome is None

    async def _wait_in_queue(self) -> None:
        node, ticket = self._runtime.node, self._ticket
        self._runtime.requests.apply(self._record, wire_reports.queued, ticket.ahead)
        await self._wait(
            lambda: ticket.admitted_at is not None or node.health.refuses_work,
            self._runtime.config.queue_timeout,
            "queue_timeout",
        )

    async def _wait(
        self, until: Callable[[], bool], timeout: float | None, reason: TimeoutReason
    ) -> None:
        timer = self._arm(timeout, reason)
        while not until() and self._record.outcome is None:
            await self._inbox.changed()
        if timer is not None:
            timer.cancel()

    def _arm(self, timeout: float | None, reason: TimeoutReason) -> Timer | None:
        if timeout is None:
            return None
        timer = self._runtime.clock.call_later(timeout, partial(self._time_out, reason))
        self._timers.append(timer)
        return timer

    def _time_out(self, reason: TimeoutReason) -> None:
        outbox = self._outbox
        # What follows a whole response is the app's background work, which is not ours to cut.
        if outbox.muted or (outbox.complete and not outbox.sending):
            return
        if reason == "first_token_timeout" and not self._first_token_is_missing():
            return
        self._refuse(Verdict("timed_out", reason, "node"))
        self._inbox.close()
        self._timers.append(self._runtime.clock.call_later(CANCEL_AFTER_S, self._cancel_app))

    def _first_token_is_missing(self) -> bool:
        """Known to be missing: where a first token cannot be seen, it is never late."""
        record, reader = self._record, self._outbox.reader
        if record.ttft_s is not None or record.operation == "embeddings":
            return False
        if record.handed_at is None:
            return True
        if record.sequences:
            return any(sequence.active for sequence in record.sequences.values())
        unreadable = record.answer.other_pieces and not (reader and reader.recognised)
        return bool(record.engine_bound or record.stream) and not unreadable

    def _refuse(self, verdict: Verdict) -> bool:
        """Take the response over from the app. Returns false, for `_get_slot` to pass on."""
        record, outbox, problem = self._record, self._outbox, PROBLEMS[verdict.reason]
        outbox.muted = True
        if record.outcome is not None:
            return False
        if not outbox.started:
            record.status_code = problem.status
        self._runtime.requests.settle(record, verdict)
        # A send that has not returned may or may not reach the client, so no frame can follow it.
        can_append = not (outbox.sending or outbox.fixed_length)
        frame = outbox.reader.error_frame(problem) if outbox.reader and can_append else None
        if frame is not None or not outbox.started:
            self._answering = asyncio.create_task(self._answer(verdict, frame))
        return False

    async def _answer(self, verdict: Verdict, frame: bytes | None) -> None:
        # The client may have gone, or may not be reading; either way there is nobody to tell.
        with suppress(OSError, TimeoutError):
            async with asyncio.timeout(CANCEL_AFTER_S):
                if frame is not None:
                    await self._send({"type": "http.response.body", "body": frame})
                    return
                await send_problem(
                    self._send,
                    self._route.dialect,
                    PROBLEMS[verdict.reason],
                    self._outbox.our_headers(),
                    retry_after_s=self._runtime.node.admission.retry_after_s(),
                    origin=self._headers.get(b"origin"),
                    can_close=self._scope.get("http_version", "1.1").startswith("1"),
                )

    def _cancel_app(self) -> None:
        if self._task is not None:
            self._cancelled_app = True
            self._task.cancel()

    def _settle_failure(self, reason: FailReason) -> None:
        if self._record.outcome is None:
            verdict = CLIENT_LEFT if self._client_left else judge_failure(self._record, reason)
            self._runtime.requests.settle(self._record, verdict)

    def _let_go(self) -> None:
        self._inbox.close()
        for timer in self._timers:
            timer.cancel()
        if self._cancelled_app and self._task is not None:
            self._task.uncancel()  # the app swallowed our cancel
        self._task = None

    def body_arrived(self, body: bytes | None) -> None:
        record, route = self._record, self._route
        try:
            asked = None if body is None else read_request(body)
        except Exception as error:
            self._runtime.errors.note("wire_reader", error)
            return
        if asked is not None:
            record.requested_model, stream = asked
            if not self._outbox.started and route.operation != "embeddings":
                by_default = route.dialect.streams_by_default and stream is None
                record.stream = route.always_streams or by_default or stream

    def client_left(self) -> None:
        self._client_left = True
        if not (self._outbox.ending and self._outbox.sending):
            self._runtime.requests.settle(self._record, CLIENT_LEFT)

    def _on_loop(self, callback: Callable[[], None]) -> None:
        def run_if_open() -> None:
            if self._task is not None:
                callback()

        call_on(self._loop, run_if_open)
