"""All that the server keeps of an open request: what its decisions need, and nothing else."""

import asyncio
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from inferpulse.schema.codes import (
    FailReason,
    FinishReason,
    Operation,
    Outcome,
    Reason,
    RejectReason,
    Source,
)
from inferpulse.schema.engine import EngineInfo
from inferpulse.server.admission.ticket import Prompt
from inferpulse.server.wire.parsed import ParsedResponse

# How far a sequence has come.
QUEUED, PREFILLING, DECODING, DONE = range(4)


class Verdict(NamedTuple):
    outcome: Outcome
    reason: Reason | None
    source: Source = "wire"
    # Of the response that we send in the app's place.
    status_code: int | None = None


class RequestState(Struct, eq=False, gc=False):
    """It is also admission's `Progress`."""

    id: str
    operation: Operation
    received_at: float
    tenant: str | None
    engine: EngineInfo
    response: ParsedResponse

    # The HTTP exchange.
    admitted_at: float | None = None
    # What the request asked for, until the response shows it.
    stream: bool | None = None
    status_code: int | None = None
    # A send is waiting for the client to read.
    client_blocked: bool = False
    app_returned: bool = False
    # Who tells of prefill and generation: whichever does first.
    reporter: Literal["wire", "engine"] | None = None
    first_output_at: float | None = None
    # The response's chunks, as last told to the companion.
    chunks_told: int = 0

    # The engine's reports.
    # The app took the request's handle, so reports are likely to come.
    expects_reports: bool = False
    # By index, how far each has come.
    sequences: dict[int, int] = {}
    open_sequences: int = 0
    tokens: int = 0
    prefill_updates: int = 0
    handed_over_at: float | None = None
    prefill_at: float | None = None
    finish_reason: FinishReason | None = None
    # For admission. `prompts` has each one's size and cached tokens.
    tokenized_tokens: int | None = None
    prompts: dict[int, tuple[int, int | None]] = {}
    computed_tokens: int | None = None
    # These decide the outcome's reason, once the wire shows the end.
    failure: FailReason | None = None
    refusal: RejectReason | None = None
    error_type: str | None = None
    # The app has said that it failed.
    raised: bool = False

    # Work that outlasts the exchange: see `lifetime`.
    # If the handle is in another process: applies the reports that have arrived, and returns
    # whether that process still holds others.
    catch_up: Callable[[], bool] | None = None
    awaits_reports: bool = False
    # Called as the exchange ends, with its verdict, for what only the response can settle.
    on_answer: Callable[[Verdict], None] | None = None
    # When the exchange ended, or the latest report after that.
    heard_at: float = -math.inf
    # The request's own background tasks that still run. Then whether any has ended, and how.
    tasks: tuple[asyncio.Future[Any], ...] = ()
    task_ended: bool = False
    task_cancelled: bool = False
    # The work is the answer, and the HTTP response only a way to start it or to watch it.
    in_background: bool = False
    # When the exchange ended, and how.
    answered_at: float | None = None
    verdict: Verdict | None = None
    # Nobody waits for more output.
    abandoned: bool = False
    on_end: Callable[[], None] | None = None
    outcome: Outcome | None = None

    @property
    def is_executing(self) -> bool:
        return self.prefill_at is not None or self.first_output_at is not None

    def is_accepted(self) -> bool | None:
        """An engine can still reject a stream after its 200."""
        if self.sequences or self.first_output_at is not None or self.outcome == "completed":
            return True
        if self.status_code in (401, 403):
            return False
        has_begun = 200 <= (self.status_code or 0) < 300 and self.outcome != "rejected"
        return True if has_begun and not self.engine.reports_requests else None

    def queued_at(self) -> float | None:
        return self.handed_over_at

    def sequences_left(self) -> int | None:
        return self.open_sequences if self.sequences else None

    def prompt(self) -> Prompt:
        known = list(self.prompts.values())
        size = max(sum(size for size, _ in known), self.tokenized_tokens or 0)
        reused = [cached for _, cached in known if cached is not None]
        cached = sum(reused) if reused else self.response.cached_tokens
        return Prompt(size or self.response.input_tokens, cached, self.computed_tokens)

    def scheduled_at(self) -> float | None:
        return self.prefill_at

    def first_token_at(self) -> float | None:
        return self.first_output_at

    def outputs(self) -> int:
        return self.tokens or self.response.output_tokens or self.response.chunks

    def is_done(self) -> bool:
        return self.outcome is not None or bool(self.sequences and not self.open_sequences)
