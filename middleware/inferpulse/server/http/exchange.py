"""One tracked request, from receipt until it ends: admission, deadlines and cut-offs."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from starlette.types import ASGIApp, Receive, Scope, Send

from inferpulse.common.clock import Timer, call_on
from inferpulse.schema.admission import Refused
from inferpulse.schema.codes import FailReason, Outcome, Reason, TimeoutReason
from inferpulse.schema.facts import Admitted, BodyRead, Held, Predicted, Queued, TurnedAway
from inferpulse.schema.text import clean_name, clean_text, decode_header
from inferpulse.server.admission.gateway import dropped_reason
from inferpulse.server.admission.ticket import RequestDescription, Ticket
from inferpulse.server.handles.served import ServedRequest
from inferpulse.server.http.caller import Caller
from inferpulse.server.http.own_response import break_response, send_last
from inferpulse.server.http.receive_wrapper import ReceiveWrapper
from inferpulse.server.http.refusals import problem_for, send_problem
from inferpulse.server.http.request_services import RequestServices
from inferpulse.server.http.response_state import ResponseState
from inferpulse.server.http.send_wrapper import SendWrapper
from inferpulse.server.node.admission import queue_timeout_s
from inferpulse.server.node.progress import stream_activity
from inferpulse.server.node.traffic import StreamActivity
from inferpulse.server.requests.handle import CURRENT
from inferpulse.server.requests.state import Verdict
from inferpulse.server.requests.verdict import CLIENT_LEFT, SERVER_CANCELLED, verdict_for_failure
from inferpulse.server.wire.dialect import Problem, Route
from inferpulse.server.wire.request_body import RequestBodyReader

# Under a limit, an upload has this long for each further part of this size.
UPLOAD_TIMEOUT_S = 30.0
UPLOAD_STEP_BYTES = 1024 * 1024
# A disconnect stops vLLM and a cancel does not, so the app first gets time to act on that.
CANCEL_AFTER_S = 1.0
_WANTED_HEADERS = {
    b"x-request-id",
    b"x-session-id",
    b"origin",
    b"expect",
    b"endpoint-load-metrics-format",
}


class Exchange:
    __slots__ = (
        "_body",
        "_caller",
        "_cancelled_app",
        "_client_left",
        "_headers",
        "_loop",
        "_outputs",
        "_own_response",
        "_read_body",
        "_receiver",
        "_route",
        "_scope",
        "_send",
        "_sender",
        "_services",
        "_session",
        "_state",
        "_task",
        "_ticket",
        "_timers",
        "_upload_timer",
    )

    def __init__(
        self,
        services: RequestServices,
        route: Route,
        path: str,
        scope: Scope,
        receive: Receive,
        send: Send,
        send_chunk: Send,
    ) -> None:
        self._services = services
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
        self._upload_timer: Timer | None = None
        self._own_response: asyncio.Task[None] | None = None
        self._cancelled_app = self._client_left = False
        self._outputs = 0
        self._body: RequestBodyReader | None = RequestBodyReader(
            services.body_fields, outlines=services.node.engine.reports_cache
        )
        # The parsed body, kept for admission.
        self._read_body: RequestBodyReader | None = self._body
        self._ticket: Ticket | None = None
        self._receiver = ReceiveWrapper(receive, self, loop)
        named, trace_parent = self._headers.get(b"x-request-id"), None
        client_id = clean_text(decode_header(named)) if named else None
        session = self._headers.get(b"x-session-id")
        self._session = clean_name(decode_header(session)) if session else None
        if services.tracing is not None:
            try:
                trace_parent = services.tracing.find_parent(scope.get("headers", ()))
            except Exception as error:
                services.errors.record("tracing", error)
        self._caller = caller = Caller(services, scope) if services.has_policy else None
        tenant = None if caller is None else caller.tenant
        self._state = state = services.requests.open(
            clean_text(path) or "/", route.operation, client_id, trace_parent, tenant, self._session
        )
        if caller is not None:
            caller.note_policy(state)
        services.loop_watch.watch(loop)
        load_format = self._headers.get(b"endpoint-load-metrics-format")
        self._sender = SendWrapper(send, send_chunk, services, state, route.dialect, load_format)

    async def run(self, app: ASGIApp) -> None:
        services, state = self._services, self._state
        context_token = CURRENT.set(ServedRequest(state, services.requests, services.handles))
        try:
            services.node.add_request(self)
            if services.config.request_timeout or services.config.first_token_timeout:
                self._start_timer(services.config.request_timeout, "request_timeout")
                self._start_timer(services.config.first_token_timeout, "first_token_timeout")
            self._ticket = services.node.gate.enter_freely(
                RequestDescription(state.received_at, state.operation)
            )
            if self._ticket is not None:
                self._read_body = None
                if b"expect" not in self._headers:
                    self._receiver.watch()
                self._note_admitted()
            if self._ticket is not None or await self._wait_for_admission():
                await app(self._scope, self._receiver.receive, self._sender.send)
                if state.answered_at is None:
                    started = self._sender.stage is not ResponseState.NOT_STARTED
                    self._end_as_failed("stream_incomplete" if started else "no_response")
        except asyncio.CancelledError:
            self._sender.close_early(SERVER_CANCELLED)
            if not (self._cancelled_app and self._task and self._task.uncancel() == 0):
                raise
            self._cancelled_app = False
        except BaseException as error:
            with services.errors.guard("diagnosis"):
                services.failures.app_raised(state, error)
            self._end_as_failed("exception")
            raise
        finally:
            CURRENT.reset(context_token)
            self._clean_up()
            try:
                if self._own_response is not None:
                    await self._own_response
                if state.outcome is None:
                    await asyncio.sleep(0)  # a task that the app has just made can now report
            finally:
                if services.requests.app_returned(state, self._release_later):
                    self._release()

    # What the node asks, from any thread.

    def poll_activity(self) -> StreamActivity:
        state, response = self._state, self._state.response
        from_engine = state.reporter == "engine"
        outputs = state.tokens + state.prefill_updates or response.chunks + response.other_frames
        before, self._outputs = self._outputs, outputs
        blocked = state.client_blocked = self._sender.pending_sends > 0
        if state.outcome is not None or state.admitted_at is None:
            return StreamActivity.UNKNOWN
        if (progress := stream_activity(before, outputs, from_engine=from_engine)) is not None:
            return progress
        waiting = state.stream and not blocked and state.answered_at is None
        return StreamActivity.WAITING if waiting else StreamActivity.UNKNOWN

    def cut_off(self, reason: TimeoutReason) -> None:
        call_on(self._loop, partial(self._time_out, reason))

    # What the receiver reports.

    @property
    def in_flight(self) -> bool:
        return self._state.answered_at is None

    def body_part_arrived(self, part: bytes, *, last: bool) -> None:
        if self._upload_timer is not None:
            size = self._receiver.size
            if last or size % UPLOAD_STEP_BYTES < len(part):
                self._time_upload(is_done=last)
        if (body := self._body) is None:
            return
        try:
            body.feed(part, last=last)
        except Exception as error:
            self._body = None
            self._services.errors.note("wire_reader", error)
            return
        if body.done:
            self._body = None
        if body.done and body.is_json_object:
            services, state, streams = self._services, self._state, self._route.streams(body.stream)
            state.response.choices_requested = body.choices or 1
            state.response.prompts_requested = body.prompts
            if state.status_code is None:
                state.stream = streams
            now = services.clock.monotonic()
            found = body.model, streams, body.session(self._session), body.outline
            services.link.record(BodyRead(now, state.id, *found, body.max_tokens, body.size))
            if self._caller is not None:
                self._caller.read_body(state, body)

    def upload_evicted(self) -> None:
        if self._ticket is None or self._ticket.state != "admitted":
            most = self._services.config.max_queued_bytes
            self._refuse(
                "overloaded", Refused("max_queued_bytes", most, most, self._retry_after_s())
            )

    def client_left(self) -> None:
        self._client_left = self._client_left or self._state.answered_at is None
        if self._state.outcome is None and not self._sender.is_sending_last_message:
            self._sender.close_early(CLIENT_LEFT)

    def server_gave_up(self) -> None:
        if not self._sender.is_sending_last_message:
            self._sender.close_early(SERVER_CANCELLED)

    async def _wait_for_admission(self) -> bool:
        """Returns whether the app gets the request."""
        services, state, receiver = self._services, self._state, self._receiver
        gate = services.node.gate
        # The first read sends `100 Continue`. Refusing before it saves the client the upload.
        expects_continue = b"expect" in self._headers
        if gate.wants_body(state.received_at, can_refuse_early=expects_continue):
            receiver.read_ahead(services.upload_budget)
            self._time_upload()
            await self._wait(lambda: receiver.arrived)
            if state.answered_at is not None:
                return False
        elif not expects_continue:
            receiver.watch()
        self._ticket = ticket = gate.enter(self._describe(), self._wake)
        note, now = services.link.record, services.clock.monotonic
        if ticket.predicted_ttft_s is not None:
            note(Predicted(now(), state.id, ticket.predicted_ttft_s))
        if ticket.state == "waiting" and not receiver.is_over_budget:
            note(Queued(now(), state.id, ticket.ahead))
            timer = self._start_timer(queue_timeout_s(services.config), "queue_timeout")
            await self._wait(lambda: ticket.state != "waiting" or receiver.is_over_budget)
            if timer is not None:
                timer.cancel()
            if ticket.refused is None and (rule := ticket.held_by or gate.held_by(ticket)):
                note(Held(now(), state.id, rule))
        if ticket.state == "admitted":
            receiver.stop_reading_ahead()
            if state.outcome is None:
                state.on_end = self._free_slot_if_engine_is_done
                self._note_admitted()
        elif ticket.state == "waiting":
            self.upload_evicted()
        elif ticket.state != "left":
            self._refuse(ticket.state, ticket.refused)
        return state.answered_at is None

    def _refuse(
        self, reason: Reason, refused: Refused | None, outcome: Outcome = "rejected"
    ) -> None:
        if refused is not None and self.in_flight:
            self._services.link.record(
                TurnedAway(self._services.clock.monotonic(), self._state.id, refused)
            )
        self._send_own_response(outcome, reason, refused)

    def _retry_after_s(self) -> int:
        return self._services.node.gate.retry_after_s()

    def _note_admitted(self) -> None:
        self._state.admitted_at = at = self._services.clock.monotonic()
        self._services.link.record(Admitted(at, self._state.id))

    def _describe(self) -> RequestDescription:
        services, state = self._services, self._state
        body, self._read_body = self._read_body, None
        if body is not None and services.node.gate.has_limit:
            with services.errors.guard("admission"):
                caller = self._caller or Caller(services, self._scope)
                return caller.describe(state, body, self._receiver.size)
        return RequestDescription(state.received_at, state.operation)

    def _wake(self) -> None:
        call_on(self._loop, self._receiver.notify)

    async def _wait(self, until: Callable[[], bool]) -> None:
        while not until() and self._state.answered_at is None:
            await self._receiver.changed()

    def _time_upload(self, *, is_done: bool = False) -> None:
        """Starts the upload's deadline afresh. It holds after admission too."""
        if self._upload_timer is not None:
            self._upload_timer.cancel()
        start = self._services.clock.call_later
        self._upload_timer = None if is_done else start(UPLOAD_TIMEOUT_S, self._check_upload)

    def _check_upload(self) -> None:
        if self._receiver.waits_for_client:
            self._time_out("upload_timeout")
        else:
            self._time_upload()

    def _start_timer(self, timeout: float | None, reason: TimeoutReason) -> Timer | None:
        if timeout is None:
            return None
        timer = self._services.clock.call_later(timeout, partial(self._time_out, reason))
        self._timers.append(timer)
        return timer

    def _time_out(self, reason: TimeoutReason) -> None:
        requests, state = self._services.requests, self._state
        if reason == "first_token_timeout" and not self._first_token_is_missing():
            return
        if self._task is not None and self._sender.can_be_cut:
            self._refuse(
                reason, self._waited_too_long() if reason == "queue_timeout" else None, "timed_out"
            )
            self._receiver.close()
            self._timers.append(self._services.clock.call_later(CANCEL_AFTER_S, self._cancel_app))
        requests.close_exchange(state, Verdict("timed_out", reason, "node"))  # background work
        if reason == "drain_timeout":
            requests.end_now(state)

    def _waited_too_long(self) -> Refused:
        seconds, ticket = queue_timeout_s(self._services.config) or 0, self._ticket
        held_by = None if ticket is None else self._services.node.gate.held_by(ticket)
        return Refused("queue_timeout", seconds, seconds, None, held_by)

    def _first_token_is_missing(self) -> bool:
        """Known to be missing: where a first token cannot be seen, it is never late."""
        state, reader = self._state, self._sender.reader
        has_output = state.first_output_at is not None or state.response.chunks
        if has_output or not self._route.has_first_token:
            return False
        if state.admitted_at is None:
            return True
        if state.sequences:
            return state.open_sequences > 0
        unreadable = state.response.other_frames and not (reader and reader.recognised)
        return bool(state.reporter == "engine" or state.stream) and not unreadable

    def _send_own_response(self, outcome: Outcome, reason: Reason, refused: Refused | None) -> None:
        problem = problem_for(reason, refused)
        whole_response = self._sender.stage is ResponseState.NOT_STARTED
        frame = self._sender.take_over(problem)
        if self._state.answered_at is not None:
            return
        status = problem.status if whole_response else None
        self._services.requests.close_exchange(
            self._state, Verdict(outcome, reason, "node", status)
        )
        self._receiver.close()
        sending: Awaitable[None]
        shares_connection = whole_response and self._scope.get("http_version") in ("2", "2.0")
        if whole_response:
            sending = self._send_problem(problem, refused, more_body=shares_connection)
        elif frame is not None:
            sending = self._send({"type": "http.response.body", "body": frame})
        else:
            sending = break_response(self._send)
        is_coming = shares_connection and b"expect" not in self._headers
        discard = partial(self._receiver.discard_rest, is_coming=is_coming)
        end_with = self._send if shares_connection else None
        self._own_response = asyncio.create_task(send_last(sending, discard, end_with))

    async def _send_problem(
        self, problem: Problem, refused: Refused | None, *, more_body: bool
    ) -> None:
        headers = self._sender.our_headers()
        if self._services.config.gateway is not None:
            headers += dropped_reason(problem.code)
        await send_problem(
            self._send,
            self._route.dialect,
            problem,
            headers,
            retry_after_s=(refused and refused.retry_after_s) or self._retry_after_s(),
            origin=self._headers.get(b"origin"),
            can_close=self._scope.get("http_version", "1.1").startswith("1"),
            more_body=more_body,
        )

    def _cancel_app(self) -> None:
        if self._task is not None:
            self._cancelled_app = True
            self._task.cancel()

    def _end_as_failed(self, reason: FailReason) -> None:
        if self._state.outcome is None:
            verdict = CLIENT_LEFT if self._client_left else verdict_for_failure(self._state, reason)
            self._services.requests.close_exchange(self._state, verdict)

    def _clean_up(self) -> None:
        self._receiver.close()
        self._body = self._read_body = None
        if self._upload_timer is not None:
            self._time_upload(is_done=True)
        if self._cancelled_app and self._task is not None:
            self._task.uncancel()  # the app swallowed our cancel
        self._task = None

    def _free_slot_if_engine_is_done(self) -> None:
        """From any thread, before the app has returned. SGLang's sleeps for 2 s after a stream."""
        state, ticket = self._state, self._ticket
        is_hooked = state.engine.facts.hooks is not None
        if is_hooked and ticket is not None and state.sequences and not state.open_sequences:
            served = state.outcome == "completed"
            call_on(self._loop, partial(self._services.node.gate.leave, ticket, served=served))

    def _release(self) -> None:
        """The app has returned and the request has ended, so its slot is free."""
        node = self._services.node
        for timer in self._timers:
            timer.cancel()
        if self._ticket is not None:
            node.gate.leave(self._ticket, served=self._state.outcome == "completed")
            self._ticket = None  # it refers back to us, and a cycle waits for the collector
        if self._caller is not None:
            self._caller.ended(self._state)
        node.remove_request(self)

    def _release_later(self) -> None:
        """From any thread. A test client's loop ends with its request."""
        if self._loop.is_running():
            call_on(self._loop, self._release)
        else:
            self._release()
