"""The interface through which an engine reports on a request."""

import asyncio
import operator
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

from inferpulse.schema.catalogue import check_emitted
from inferpulse.schema.codes import Source
from inferpulse.schema.facts import ReportName
from inferpulse.schema.payload import Kind
from inferpulse.schema.text import clean_text
from inferpulse.server.requests import lifetime, reports
from inferpulse.server.requests.open_requests import OpenRequests
from inferpulse.server.requests.reports import Mark
from inferpulse.server.requests.state import RequestState

_MAX_COUNT = 2**48


class Request:
    """An engine's handle on one HTTP request. Get it from `current_request()`.

    Reports are thread-safe, do not block, and are stamped at the call unless `at` gives an
    earlier `time.monotonic()`. `index` tells apart the choices or prompts of one request. A
    report that is out of order or has a bad value is ignored and gives
    `invariant_protocol_violation`. After the outcome, and outside a request, reports do nothing.

    It can be pickled, and then works in any process of the same user on this host.
    """

    __slots__ = ("__weakref__", "_requests", "_state")

    def __init__(self) -> None:
        self._state: RequestState | None = None
        self._requests: OpenRequests | None = None

    @property
    def id(self) -> str | None:
        """The value of `x-pulse-request-id`; `None` outside a request."""
        return None if self._state is None else self._state.id

    @property
    def tenant(self) -> str | None:
        """Who it is for, by the `tenant_from` setting."""
        return None if self._state is None else self._state.tenant

    @property
    def cancelled(self) -> bool:
        """Nobody waits for more output: the client left, or the request was cut or failed."""
        return self._state is not None and self._state.abandoned

    def tokenization_started(self) -> None:
        """Templating and tokenizing begin."""
        self._report("tokenization_started")

    def tokenization_completed(self, prompt_tokens: int | None = None) -> None:
        """The prompts are tokenized. Pass the sum of their lengths."""
        self._report_counts("tokenization_completed", None, prompt_tokens)

    def tokenization_failed(self, error: BaseException | None = None) -> None:
        """That step raised. Only the error's class name is kept."""
        name = None if error is None else clean_text(type(error).__name__)
        self._report("tokenization_failed", name)

    def prompt_too_long(self, prompt_tokens: int | None = None) -> None:
        """The prompt does not fit the context window, and the request will be refused."""
        self._report_counts("prompt_too_long", None, prompt_tokens)

    def overloaded(self) -> None:
        """The engine has no room. The error that follows counts as `rejected`, not `failed`."""
        self._mark("overloaded")

    def unavailable(self) -> None:
        """As `overloaded`, for an engine that is paused."""
        self._mark("unavailable")

    def queued(self, ahead: int | None = None, *, index: int = 0, at: float | None = None) -> None:
        """The request waits in the engine, behind `ahead` unfinished ones."""
        self._report_counts("queued", at, index or 0, ahead)

    def overtaken(self, n: int = 1, *, index: int = 0) -> None:
        """`n` more requests that came later went before it, by their priority."""
        self._report_counts("overtaken", None, index or 0, n or 0)

    def prefill_started(
        self,
        prompt_tokens: int | None = None,
        cached_tokens: int | None = None,
        *,
        external_tokens: int | None = None,
        prompt_index: int | None = None,
        index: int = 0,
        at: float | None = None,
    ) -> None:
        """The prompt is scheduled. `external_tokens` of the `cached_tokens` came from another
        tier. Choices of one prompt pass the same `prompt_index`, so that it counts once."""
        counts = prompt_tokens, cached_tokens, external_tokens, prompt_index
        self._report_counts("prefill_started", at, index or 0, *counts)

    def prompt_counted(
        self,
        prompt_tokens: int | None = None,
        cached_tokens: int | None = None,
        *,
        external_tokens: int | None = None,
        prompt_index: int | None = None,
        index: int = 0,
    ) -> None:
        """In place of `prefill_started`, for a queued sequence whose start is not known."""
        counts = prompt_tokens, cached_tokens, external_tokens, prompt_index
        self._report_counts("prompt_counted", None, index or 0, *counts)

    def media_started(self, items: int = 1, *, index: int = 0, at: float | None = None) -> None:
        """Images or audio of the prompt are scheduled for encoding."""
        self._report_counts("media_started", at, index or 0, items or 0)

    def media_completed(self, *, index: int = 0, at: float | None = None) -> None:
        """They are encoded."""
        self._report_counts("media_completed", at, index or 0)

    def prefill_progress(
        self, computed_tokens: int, *, index: int = 0, at: float | None = None
    ) -> None:
        """This many prompt tokens are done in all, cached ones included."""
        self._report_counts("prefill_progress", at, index or 0, computed_tokens)

    def preempted(
        self, kv_usage: float | None = None, *, index: int = 0, at: float | None = None
    ) -> None:
        """The sequence lost its KV blocks and waits again. `kv_usage` is from 0 to 1."""
        valid = isinstance(kv_usage, int | float) and 0 <= kv_usage <= 1
        usage = float(kv_usage) if valid and kv_usage is not None else None
        self._report_counts("preempted", at, index or 0, extra=(usage,))

    def resumed(self, *, index: int = 0, at: float | None = None) -> None:
        """A preempted sequence is scheduled again."""
        self._report_counts("resumed", at, index or 0)

    def tokens(self, n: int = 1, *, index: int = 0, at: float | None = None) -> None:
        """The sequence produced `n` more tokens."""
        is_plain = type(n) is int and type(index) is int and (at is None or type(at) is float)
        if is_plain and 0 < n < _MAX_COUNT and 0 <= index < _MAX_COUNT:
            self._report("tokens", index, n, at=at)
        elif n is not None and n != 0:
            self._report_counts("tokens", at, index or 0, n)

    def finished(
        self, reason: str | None = None, *, index: int = 0, at: float | None = None
    ) -> None:
        """The sequence ended: `stop`, `eos`, `stop_string`, `stop_token`, `tool_calls`, `length`
        or `content_filter`. `abort` and `error` fail the request. Any other text is `other`."""
        word = None if reason is None else clean_text(str(reason).lower())
        self._report_counts("finished", at, index or 0, extra=(word,))

    def failed(self, error: BaseException) -> None:
        """An exception from where the middleware cannot see it, such as another thread. The
        request fails, however its response ends, and an OOM is reported as one."""

    def continues_in(self, task: asyncio.Future[Any]) -> None:
        """The work goes on in `task`, whatever becomes of the HTTP exchange. The request stays in
        flight until the task ends, and takes its outcome from it. A deadline cancels the task."""
        if (state := self._state) is not None:
            if state.outcome is None:
                state.tasks += (task,)
                lifetime.note_task(state)
            task.add_done_callback(self._task_ended)

    def _task_ended(self, task: asyncio.Future[Any]) -> None:
        if not task.cancelled() and (error := task.exception()) is not None:
            self.failed(error)
            # asyncio logs an error only if nobody has asked for it, and we just have.
            message = "A request's background task raised"
            task.get_loop().call_exception_handler({"message": message, "exception": error})
        if self._state is not None and self._requests is not None:
            self._requests.task_ended(self._state, task)

    def emit(self, kind: str, /, **data: Any) -> None:
        """As `Pulse.emit`, but the event belongs to this request and joins its timeline."""
        self._emit(*check_emitted(kind, data), "hook")

    def _emit(
        self, kind: Kind, data: dict[str, Any], source: Source, at: float | None = None
    ) -> None:
        """Only a request that is being served has anywhere to publish it."""

    def _mark(self, mark: Mark) -> None:
        if self._state is not None:
            reports.mark(self._state, mark)

    def _report(self, name: ReportName, *values: Any, at: float | None = None) -> None:
        if self._state is not None and self._requests is not None:
            self._requests.reports.apply(self._state, name, values, at)

    def _report_counts(
        self, name: ReportName, at: float | None, *counts: Any, extra: tuple[object, ...] = ()
    ) -> None:
        try:
            for count in counts:
                if count is not None and not (type(count) is int and 0 <= count < _MAX_COUNT):
                    counts = tuple(None if one is None else _as_count(one) for one in counts)
                    break
            at = at if at is None or type(at) is float else as_time(at)
        except (TypeError, ValueError, OverflowError):
            self._report("violation", None, "bad_value", name)
        else:
            self._report(name, *counts, *extra, at=at)


def report_tokens(requests: OpenRequests, counts: Iterable[tuple[Request, int, int]]) -> None:
    """Each is (request, index, tokens)."""
    plain = []
    for request, index, n in counts:
        state = request._state
        is_valid = type(n) is int and type(index) is int and 0 < n < _MAX_COUNT
        if is_valid and 0 <= index < _MAX_COUNT and state and request._requests is requests:
            plain.append((state, index, n))
        else:
            request.tokens(n, index=index)
    requests.reports.add_tokens(plain)


def as_time(at: float | None) -> float | None:
    """A NumPy scalar cannot be encoded. The addition refuses text, which `float` would parse."""
    return None if at is None else float(at + 0.0)


def _as_count(value: int) -> int:
    count = operator.index(value)
    if not 0 <= count < _MAX_COUNT:
        raise ValueError("not a count")
    return int(count)


CURRENT: ContextVar[Request] = ContextVar("inferpulse_request")
OUTSIDE = Request()


def current_request() -> Request:
    """The handle of the request being served. Take it in the handler and pass it on: a context
    variable does not follow work into an executor, a batching task or another process."""
    request = CURRENT.get(OUTSIDE)
    if (state := request._state) is None:
        return request
    if state.outcome is not None and state.app_returned:
        return OUTSIDE  # a task that the request once started now works for others
    if not state.expects_reports:
        state.expects_reports = True
        if not state.engine.reports_requests:
            request._report("expect_reports")
    return request


def leave_ended_exchange() -> None:
    """A server can start a connection's next request in the context of its last one."""
    if (state := CURRENT.get(OUTSIDE)._state) is not None and state.answered_at is not None:
        CURRENT.set(OUTSIDE)
