"""Everything known about one request. Only `transitions/` changes it; all else reads it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, NamedTuple

from msgspec import Struct, field

from inferpulse.companion.analysis.requests.costs import NO_COSTS, Costs
from inferpulse.companion.analysis.requests.counts import TokenCounts, count_tokens
from inferpulse.companion.analysis.requests.event_log import EventLog
from inferpulse.companion.analysis.requests.phases import Phases
from inferpulse.companion.analysis.requests.prompt_cache import PromptCache
from inferpulse.companion.analysis.requests.sequence import Sequence, Stage
from inferpulse.companion.analysis.requests.targets import Miss
from inferpulse.companion.events.bus import Bus
from inferpulse.companion.events.identity import NodeIdentity
from inferpulse.schema.admission import Rule
from inferpulse.schema.cache import Outline
from inferpulse.schema.codes import Operation, Outcome, Reason
from inferpulse.schema.engine import EngineInfo
from inferpulse.schema.intervals import Intervals
from inferpulse.schema.response import SeenResponse
from inferpulse.schema.telemetry import SpanId
from inferpulse.schema.tenants import NO_TARGETS, Targets
from inferpulse.schema.timeline import Cache


class RequestStage(Enum):
    RECEIVED = auto()
    QUEUED = auto()
    ADMITTED = auto()
    EXECUTING = auto()
    ENDED = auto()


@dataclass(slots=True)
class Context:
    """What all of one worker's records share."""

    worker: str
    bus: Bus
    node: NodeIdentity
    engine: EngineInfo
    progress_interval: float
    # Takes a gap, the tokens that came after it, and the number of sequences that had the same.
    observe_token_gap: Callable[[float, int, int], None]
    # Takes the id of a request whose gap could be an exemplar, and its time for each token.
    note_long_token_gap: Callable[[str, float], None]
    # Takes a number of progress updates that were superseded before they were published.
    count_coalesced: Callable[[int], None]
    # The same for all workers that feed one engine.
    engine_id: str


class OutputTimes(NamedTuple):
    outputs: int
    first_at: float
    last_at: float
    long_gaps: Intervals


# The parts of a record are structs, which are made several times as fast as dataclasses.


class HttpState(Struct, gc=False):
    """What the middleware has seen."""

    requested_model: str | None = None
    max_tokens: int | None = None
    body_bytes: int | None = None
    # Whether the response streams: what the request asked for, until the response shows it.
    stream: bool | None = None
    status_code: int | None = None
    # The requests before it, if it had to wait for admission.
    ahead: int | None = None
    # What it waited for last, or the `Refused` that turned it away.
    rule: Rule | None = None
    admitted_at: float | None = None
    # Until its prompt has been looked up in the cache.
    outline: Outline | None = None


class EngineReports(Struct, gc=False):
    """What the engine has said."""

    sequences: dict[int, Sequence] = field(default_factory=dict)
    # Those past `MAX_SEQUENCES`, until the request ends.
    unlisted: dict[int, Sequence] | None = None
    # Of both kinds, the number that have not ended.
    open_sequences: int = 0
    # Some reports were dropped, so the counts are short.
    reports_lost: bool = False
    # The app took the request's handle, so reports are likely to come.
    expected: bool = False
    tokenized_tokens: int | None = None
    tokens: int = 0
    # The first time that a sequence was queued, and that one was scheduled.
    queued_at: float = math.inf
    prefill_at: float = math.inf
    is_too_long: bool = False

    @property
    def active(self) -> bool:
        return self.open_sequences > 0

    def all_sequences(self) -> list[Sequence]:
        """With the unlisted ones. Any thread may ask."""
        return [*self.sequences.values(), *(self.unlisted or {}).copy().values()]

    @property
    def ended_at(self) -> float:
        """Infinite until every sequence has ended. Any thread may ask."""
        ends = [sequence.ended_at for sequence in list(self.sequences.values())]
        return max((math.inf if end is None else end for end in ends), default=math.inf)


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
    path: str | None
    operation: Operation
    client_id: str | None
    received_at: float
    # Turns its times into Unix times. It is fixed at receipt, so a step of the clock moves none.
    unix_offset: float
    trace_parent: SpanId | None
    phases: Phases

    http: HttpState = field(default_factory=HttpState)
    response: SeenResponse = field(default_factory=SeenResponse)
    engine: EngineReports = field(default_factory=EngineReports)
    progress: Progress = field(default_factory=Progress)
    events: EventLog = field(default_factory=EventLog)

    tenant: str | None = None
    session: str | None = None
    priority: str | None = None
    targets: Targets = NO_TARGETS
    predicted_ttft_s: float | None = None
    met_targets: bool | None = None
    miss: Miss | None = None
    stage: RequestStage = RequestStage.RECEIVED
    # Who reports prefill and generation: whichever reports first.
    reporter: Literal["wire", "engine"] | None = None
    first_token_at: float | None = None
    error_type: str | None = None
    # When the HTTP exchange ended. The request's work may have gone on.
    answered_at: float | None = None
    outcome: Outcome | None = None
    reason: Reason | None = None
    # With no outcome, its worker was lost then.
    ended_at: float | None = None
    final_counts: TokenCounts | None = None

    # `steps/` owns these, and brings `costs` up to date for whoever is about to read it.
    costs: Costs = NO_COSTS
    account: object = None
    cache: PromptCache | None = None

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

    @property
    def time_per_output_token_s(self) -> float | None:
        """Known from the engine's reports, or else once the response is whole."""
        if not self.engine.tokens:
            is_whole = self.outcome == "completed" and self.ended_at is not None
            return self.wire_time_per_output_token(self.ended_at or 0) if is_whole else None
        # Choices decode side by side, so each one's time is set against its own tokens.
        decoded = [one for one in self.engine.sequences.values() if one.output_tokens > 1]
        gaps = sum(one.output_tokens - 1 for one in decoded)
        return sum(s.last_token_at - s.first_token_at for s in decoded) / gaps if gaps else None

    def wire_time_per_output_token(self, ended_at: float) -> float | None:
        """OpenTelemetry's definition: the time after the first token, over the further tokens."""
        first_at, count = self.response.first_chunk_at, self.counts.output
        if first_at is None or count is None or count < 2:
            return None
        return (ended_at - first_at) / (count - 1)

    def set_costs(self, costs: Costs) -> None:
        self.costs = costs

    def set_account(self, account: object) -> None:
        self.account = account

    def take_outline(self) -> Outline | None:
        outline, self.http.outline = self.http.outline, None
        return outline

    def open_cache(self) -> PromptCache:
        self.cache = self.cache or PromptCache()
        return self.cache

    @property
    def changed_s(self) -> float:
        """The time that it took to compute the tokens that a change in its prompt had cost."""
        return 0.0 if self.cache is None else self.cache.seconds.get("changed", 0.0)

    @property
    def cache_counts(self) -> Cache | None:
        """Bring `costs` up to date first."""
        if self.cache is None:
            return None
        is_timed = self.costs.gpu_seconds is not None
        return self.cache.for_timeline(self.counts.prompt_size, is_timed=is_timed)

    def output_times(self) -> OutputTimes | None:
        """Of the longest sequence, or else of the chunks. Any thread may ask."""
        sequences, response = list(self.engine.sequences.values()), self.response
        one = max(sequences, key=lambda sequence: sequence.output_tokens, default=None)
        if one is not None and one.output_tokens:
            times = one.first_token_at, one.last_token_at
            return OutputTimes(one.output_tokens, *times, one.long_gaps)
        if response.first_chunk_at is None:
            return None
        times = response.first_chunk_at, response.last_chunk_at
        return OutputTimes(response.chunks, *times, response.long_gaps)

    def silent_since(self) -> float | None:
        """The time of the latest output, if more is due or never came. Any thread may ask."""
        if self.outcome == "completed":
            return None
        if not self.engine.tokens:
            return None if self.response.first_chunk_at is None else self.response.last_chunk_at
        sequences = list(self.engine.sequences.values())
        cut = (s for s in sequences if s.stage is Stage.DECODE or s.finish_reason is None)
        return max((s.last_token_at for s in cut if s.output_tokens), default=None)

    def longest_gap_s(self, now: float) -> float | None:
        """Between outputs, in the engine or on the wire. One that is still open counts."""
        gaps = [s.longest_gap_s for s in self.engine.sequences.values() if s.output_tokens > 1]
        if self.response.chunks > 1:
            gaps.append(self.response.longest_gap_s)
        if (since := self.silent_since()) is not None:
            gaps.append(min(self.received_at + self.duration(now), self.engine.ended_at) - since)
        return max(gaps, default=None)

    @property
    def counts(self) -> TokenCounts:
        return self.final_counts or count_tokens(self)

    @property
    def input_tokens(self) -> int | None:
        """As `counts.input`. But in flight, and if it was rejected, the size of its prompts."""
        counts = self.counts
        return counts.prompt_size if self.outcome in (None, "rejected") else counts.input

    @property
    def cached_tokens(self) -> int | None:
        return self.counts.cached

    @property
    def output_tokens(self) -> int | None:
        return self.counts.output
