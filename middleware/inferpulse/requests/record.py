"""Everything known about one request. Only `transitions/` changes it; all else reads it."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

from msgspec import Struct, field

from inferpulse.events.bus import Bus
from inferpulse.events.codes import FailReason, Operation, Outcome, Reason, RejectReason
from inferpulse.requests.engine_info import EngineInfo
from inferpulse.requests.event_log import EventLog
from inferpulse.requests.parsed_response import ParsedResponse
from inferpulse.requests.phases import Phases
from inferpulse.requests.sequence import Sequence

MAX_SEQUENCES = 256


class RequestStage(Enum):
    RECEIVED = auto()
    QUEUED = auto()
    ADMITTED = auto()
    EXECUTING = auto()
    ENDED = auto()


@dataclass(slots=True)
class Context:
    """What all of a node's records share."""

    bus: Bus
    engine: EngineInfo
    progress_interval: float
    observe_token_gap: Callable[[float, int], None]
    # Progress updates that were superseded before they were published.
    coalesced: int = 0


# The parts of a record are structs, which are made several times as fast as dataclasses.


class HttpState(Struct, gc=False):
    """What the middleware has seen."""

    requested_model: str | None = None
    # Whether the response streams: what the request asked for, until the response shows it.
    stream: bool | None = None
    status_code: int | None = None
    # The requests before it, if it had to wait for admission.
    ahead: int | None = None
    admitted_at: float | None = None
    # A send is waiting for the client to read.
    client_blocked: bool = False
    client_blocked_s: float = 0.0


class EngineReports(Struct, gc=False):
    """What the engine has said."""

    sequences: dict[int, Sequence] = field(default_factory=dict)
    too_many_sequences: bool = False
    # The app took the request's handle, so reports are likely to come.
    expected: bool = False
    tokenized_tokens: int | None = None
    tokens: int = 0
    # These decide the outcome's reason, once the wire shows the end.
    failure: FailReason | None = None
    refusal: RejectReason | None = None

    @property
    def active(self) -> bool:
        return any(sequence.active for sequence in self.sequences.values())


class Progress(Struct, gc=False):
    """Holds progress events to one for each `progress_interval`."""

    due: float = 0.0
    engine_updates: int = 0
    published: int = 0
    # The one that the latest update was about.
    sequence: Sequence | None = None


class Record(Struct, eq=False):
    context: Context
    id: str
    path: str
    operation: Operation
    client_id: str | None
    received_at: float
    # Turns its times into Unix times. It is fixed at receipt, so a step of the clock moves none.
    unix_offset: float
    # OpenTelemetry's span context, which only the exporter reads.
    trace_parent: object
    phases: Phases

    http: HttpState = field(default_factory=HttpState)
    # The response's reader owns this, and fills it in without the lock: that is paid per chunk.
    response: ParsedResponse = field(default_factory=ParsedResponse)
    engine: EngineReports = field(default_factory=EngineReports)
    progress: Progress = field(default_factory=Progress)
    events: EventLog = field(default_factory=EventLog)

    stage: RequestStage = RequestStage.RECEIVED
    # Who reports prefill and generation: whichever reports first.
    reporter: Literal["wire", "engine"] | None = None
    first_token_at: float | None = None
    error_type: str | None = None
    outcome: Outcome | None = None
    reason: Reason | None = None
    ended_at: float | None = None

    def duration(self, now: float) -> float:
        """So far, for a request in flight."""
        return (now if self.ended_at is None else self.ended_at) - self.received_at

    @property
    def model(self) -> str | None:
        return self.response.model or self.http.requested_model

    @property
    def ttft_s(self) -> float | None:
        at = self.response.first_chunk_at if self.first_token_at is None else self.first_token_at
        return None if at is None else at - self.received_at

    # The response's own `usage` wins over our count: it is what the client was told.

    @property
    def input_tokens(self) -> int | None:
        if self.response.input_tokens is not None:
            return self.response.input_tokens
        if self.engine.tokenized_tokens is not None:
            return self.engine.tokenized_tokens
        return self._sum_over_prompts(lambda sequence: sequence.prompt_tokens)

    @property
    def cached_tokens(self) -> int | None:
        if self.response.cached_tokens is not None:
            return self.response.cached_tokens
        return self._sum_over_prompts(lambda sequence: sequence.cached_tokens)

    @property
    def output_tokens(self) -> int | None:
        if self.response.output_tokens is not None:
            return self.response.output_tokens
        if not self.engine.sequences or self.engine.too_many_sequences:
            return None
        if self.engine.tokens:
            return self.engine.tokens
        # An engine that never counts tokens has not said that there were none.
        silent = (
            self.response.chunks or self.outcome == "completed" or self.operation == "embeddings"
        )
        return None if silent else 0

    def _sum_over_prompts(self, count: Callable[[Sequence], int | None]) -> int | None:
        least: dict[int, int] = {}
        for sequence in self.engine.sequences.values():
            if (value := count(sequence)) is not None:
                least[sequence.prompt] = min(value, least.get(sequence.prompt, value))
        return sum(least.values()) if least and not self.engine.too_many_sequences else None
