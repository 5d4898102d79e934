"""Everything known about one request. The state machines beside this file change it."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import asdict

from inferpulse.events.bus import Bus, check_declared
from inferpulse.events.codes import FailReason, Operation, Outcome, Reason, RejectReason, Source
from inferpulse.events.event import Event
from inferpulse.events.kinds.generation import GenerationProgress
from inferpulse.events.kinds.prefill import PrefillProgress
from inferpulse.events.payload import Kind, Payload
from inferpulse.requests.parsed_response import ParsedResponse
from inferpulse.requests.sequence import Phase, Sequence, Stage

MAX_EVENTS = 128
# The ends of phases are kept for longer, since many choices give many of them.
MAX_EVENTS_WITH_ENDINGS = 512
MAX_PROGRESS_EVENTS = 8
MAX_PHASES = 64
MAX_SEQUENCES = 256


@dataclass(slots=True)
class Context:
    """What all of a node's records share."""

    bus: Bus
    progress_interval: float = 1.0
    observe_token_gap: Callable[[float, int], None] = lambda gap, tokens: None
    context_tokens: int | None = None
    block_size: int | None = None
    # An engine has reported on this node, so one is expected to report on the next request.
    engine_seen: bool = False
    # False where the start of prefill is learnt only with the first token.
    sees_scheduling: bool = True
    coalesced: int = 0


@dataclass(slots=True, eq=False)
class Record:
    context: Context
    id: str
    path: str
    operation: Operation
    received_at: float
    answer: ParsedResponse
    events: list[Event]
    phases: list[Phase]
    sequences: dict[int, Sequence]
    client_id: str | None = None
    requested_model: str | None = None
    # Whether the answer streams: what the request asked for, until the response shows it.
    stream: bool | None = None
    status_code: int | None = None
    # OpenTelemetry's span context, which means nothing to the tracker.
    trace_parent: object = None

    admission: Phase | None = None
    admission_ahead: int | None = None
    handed_at: float | None = None
    handle_taken: bool = False
    engine_bound: bool = False
    executing: bool = False
    tokenizing: Phase | None = None
    tokenized_tokens: int | None = None
    engine_tokens: int = 0
    first_token_at: float | None = None
    wire_generating: bool = False
    client_blocked: bool = False
    client_blocked_s: float = 0.0

    # What the engine said went wrong. It decides the reason once the wire shows the end.
    engine_failure: FailReason | None = None
    engine_refusal: RejectReason | None = None
    error_type: str | None = None
    sequences_overflowed: bool = False

    outcome: Outcome | None = None
    reason: Reason | None = None
    ended_at: float | None = None

    latest_at: float = 0.0
    progress_due: float = 0.0
    progress_updates: int = 0
    progress_published: int = 0
    progress_sequence: Sequence | None = None
    progress_kept: int = 0
    omitted_events: int = 0

    def emit(self, payload: Payload, source: Source, at: float) -> None:
        """The caller holds the bus's lock."""
        if at > self.latest_at:
            self.latest_at = at
        bus, kind, data = self.context.bus, payload.kind, asdict(payload)
        if bus.errors.strict:
            check_declared(kind, source, data)
        event = bus.publish_locked(kind, data, source, self.id, self.latest_at)
        if event is not None and kind.delivery != "progress" and len(self.events) < MAX_EVENTS:
            self.events.append(event)
        else:
            self.keep(event, kind)

    def keep(self, event: Event | None, kind: Kind) -> None:
        """Add to the timeline, which has a fixed size however long the request runs."""
        if event is None:
            return
        if kind.delivery == "progress":
            if self.progress_kept < MAX_PROGRESS_EVENTS:
                self.progress_kept += 1
            else:
                self._forget_latest(event.kind)
        elif len(self.events) >= MAX_EVENTS and not _still_kept(kind, len(self.events)):
            self.omitted_events += 1
            return
        self.events.append(event)

    def open_phase(self, name: str, index: int | None, at: float) -> Phase:
        phase = Phase(name, index, at)
        if len(self.phases) < MAX_PHASES:
            self.phases.append(phase)
        return phase

    def enter_phase(self, sequence: Sequence, name: str | None, at: float) -> None:
        """End the sequence's current phase, and begin the named one."""
        if (phase := sequence.phase) is not None:
            phase.ended_at = at = max(at, phase.started_at)
            sequence.spent[phase.name] = sequence.spent.get(phase.name, 0) + at - phase.started_at
        sequence.phase = None if name is None else self.open_phase(name, sequence.index, at)

    def publish_progress(self, at: float) -> None:
        """Publish the newest value, if there is one that has not been published."""
        if not (pending := self._take_pending_progress()):
            return
        self.context.coalesced += pending - 1
        self.progress_due = at + self.context.progress_interval
        sequence = self.progress_sequence
        if not self.engine_bound:
            self.emit(GenerationProgress(None, self.answer.chunks), "wire", at)
        elif sequence is not None and sequence.stage is Stage.PREFILL:
            position = sequence.index, sequence.prompt_tokens, sequence.computed_tokens
            self.emit(PrefillProgress(*position), "engine", at)
        else:
            self.emit(GenerationProgress(self.engine_tokens), "engine", at)

    def drop_progress(self) -> None:
        """The phase has ended, and its last event holds the final value."""
        self.context.coalesced += self._take_pending_progress()

    @property
    def model(self) -> str | None:
        return self.answer.model or self.requested_model

    @property
    def ttft_s(self) -> float | None:
        at = self.answer.first_chunk_at if self.first_token_at is None else self.first_token_at
        return None if at is None else at - self.received_at

    # The response's own `usage` wins over our count: it is what the client was told.

    @property
    def input_tokens(self) -> int | None:
        if self.answer.input_tokens is not None:
            return self.answer.input_tokens
        if self.tokenized_tokens is not None:
            return self.tokenized_tokens
        return self._sum_over_prompts(lambda sequence: sequence.prompt_tokens)

    @property
    def cached_tokens(self) -> int | None:
        if self.answer.cached_tokens is not None:
            return self.answer.cached_tokens
        return self._sum_over_prompts(lambda sequence: sequence.cached_tokens)

    @property
    def output_tokens(self) -> int | None:
        if self.answer.output_tokens is not None:
            return self.answer.output_tokens
        if not self.sequences or self.sequences_overflowed:
            return None
        if self.engine_tokens:
            return self.engine_tokens
        # An engine that never counts tokens has not said that there were none.
        silent = self.answer.chunks or self.outcome == "completed" or self.operation == "embeddings"
        return None if silent else 0

    def _sum_over_prompts(self, count: Callable[[Sequence], int | None]) -> int | None:
        least: dict[int, int] = {}
        for sequence in self.sequences.values():
            if (value := count(sequence)) is not None:
                least[sequence.prompt] = min(value, least.get(sequence.prompt, value))
        return sum(least.values()) if least and not self.sequences_overflowed else None

    def _take_pending_progress(self) -> int:
        if self.engine_bound:
            updates = self.progress_updates
        else:
            updates = self.answer.chunks if self.wire_generating else 0
        pending, self.progress_published = updates - self.progress_published, updates
        return max(pending, 0)

    def _forget_latest(self, kind: str) -> None:
        """Make room for newer progress, but keep the first of its kind."""
        kept = [position for position, event in enumerate(self.events) if event.kind == kind]
        if len(kept) > 1:
            del self.events[kept[-1]]
            self.omitted_events += 1


def _still_kept(kind: Kind, count: int) -> bool:
    if kind.delivery == "terminal":
        return kind.family == "request" or count < MAX_EVENTS_WITH_ENDINGS
    return kind.name == "first_token_produced"
