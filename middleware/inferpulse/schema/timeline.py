"""One request's record, as the routes, journals, incidents, history and the commands all have it.

Fields have defaults because files of earlier releases lack some. Numbers are bounded, so that a
damaged value is refused by name and cannot overflow a date or a sum.
"""

from typing import Annotated, Any

from msgspec import UNSET, Meta, Struct, UnsetType

from inferpulse.schema.admission import Refused

MAX_SECONDS = 1e10
Number = Annotated[float, Meta(ge=-1e15, le=1e15)]
Seconds = Annotated[float, Meta(ge=-1, le=MAX_SECONDS)]
UnixTime = Annotated[float, Meta(ge=0, le=1e11)]
Count = Annotated[int, Meta(ge=0, le=2**62)]

# In place of an outcome, in filters and totals: it is running, or its process ended first, or a
# journal or an incident does not say how it ended.
IN_FLIGHT, UNFINISHED, NO_OUTCOME = "in_flight", "unfinished", "no_outcome"


class SavedEvent(Struct, kw_only=True):
    """An event as it is read. A later release may have added kinds and sources."""

    v: int | UnsetType = UNSET
    instance: str
    seq: Count
    time: UnixTime
    kind: str
    family: str
    source: str | UnsetType = UNSET
    request_id: str | None = None
    data: dict[str, Any] = {}


class Phase(Struct, gc=False):
    name: str
    index: Count | None
    start_s: Seconds
    duration_s: Seconds
    open: bool


class Delay(Struct, gc=False):
    cause: str
    seconds: Seconds
    start_s: Seconds
    request_id: str | None = None
    tenant: str | None = None


class MissedSeconds(Struct, gc=False):
    """The time that it took to compute each kind of token."""

    new: Seconds = 0.0
    evicted: Seconds = 0.0
    changed: Seconds = 0.0
    other: Seconds = 0.0


class Cache(Struct, gc=False):
    """What became of a prompt in the prefix cache. The five counts add up to it."""

    reused: Count = 0
    new: Count = 0
    evicted: Count = 0
    changed: Count = 0
    other: Count = 0
    changed_at: str | None = None
    other_reason: str | None = None
    evicted_by: str | None = None
    # How long before the lookup they went.
    evicted_ago_s: Seconds | None = None
    seconds: MissedSeconds | None = None
    capacity_tokens: Count | None = None
    # For each of `schema.cache.SIZES`, as far as that is known.
    reused_by_size: list[Count] | None = None


CACHE_COUNTS = ("reused", *MissedSeconds.__struct_fields__)


class Timeline(Struct, kw_only=True):
    id: str
    client_id: str | None = None
    response_id: str | None = None
    node: str | None = None
    node_id: str | None = None
    tenant: str | None = None
    session: str | None = None
    priority: str | None = None
    received_at: UnixTime | None = None
    path: str | None = None
    operation: str | None = None
    model: str | None = None
    stream: bool | None = None
    status_code: Count | None = None
    outcome: str | None = None
    reason: str | None = None
    ttft_s: Seconds | None = None
    time_per_output_token_s: Seconds | None = None
    predicted_ttft_s: Seconds | None = None
    refusal: Refused | None = None
    met_targets: bool | None = None
    miss_cause: str | None = None
    duration_s: Seconds | None = None
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    cached_tokens: Count | None = None
    cache: Cache | None = None
    chunks: Count | None = None
    preemptions: Count | None = None
    unparsed: str | None = None
    phases: list[Phase] = []
    longest_gap_s: Seconds | None = None
    # Largest first. `None` if it is not known what it lost.
    delays: list[Delay] | None = None
    delayed_others_s: Seconds | None = None
    gpu_seconds: Seconds | None = None
    energy_joules: Number | None = None
    explanation: str | None = None
    advice: str | None = None
    # Lists leave these two out.
    events: list[SavedEvent] | UnsetType = UNSET
    omitted_events: Count | UnsetType = UNSET
    # Its process ended before it did.
    unfinished: bool | UnsetType = UNSET
    # Put together from events, since no timeline was saved.
    rebuilt: bool | UnsetType = UNSET

    def mark_unfinished(self) -> None:
        """For the last record of a request whose process has ended."""
        start = "Its process ended with no record of its outcome. Last seen: "
        self.outcome, self.unfinished = None, True
        self.explanation = start + (self.explanation or "")


def is_uncounted(
    operation: str | None, input_tokens: int | None, output_tokens: int | None
) -> bool:
    """Whether a total lacks some of a request's tokens. Many servers never give a cached count."""
    return input_tokens is None or (output_tokens is None and operation != "embeddings")
