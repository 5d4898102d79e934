"""What the adaptive policy knows when it decides."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from inferpulse.server.admission.adaptive.step_times import PromptTime

# Evidence that a priority is at risk counts for this long, and a miss is recent for that long.
AT_RISK_S, MISSING_S = 60.0, 10.0


class Band(msgspec.Struct, gc=False):
    """The requests of one priority. Workers that feed one engine add up the first fields of their
    bands, and take the least of the rest."""

    # Released sequences, whether or not the engine has seen them, and those requests that it has
    # yet to start.
    sequences: float = 0.0
    unstarted: float = 0.0
    # Held here.
    waiting: float = 0.0
    # Prompt tokens that the next steps must compute, and how long they would hold up a newcomer.
    prefill_tokens: float = 0.0
    blocking_s: float = 0.0
    # KV tokens that the engine has yet to allocate for their prompts, and at the peak for output.
    kv_due: float = 0.0
    kv_growth: float = 0.0
    # The tokens that its sequences read at each step.
    context: float = 0.0
    # The sequences that are expected to end in each of the next seconds.
    ending_rate: float = 0.0
    # The sequences that end in a step, on average.
    turnover: float = 0.0
    # Of its recent traffic: the sequences that come in a second, how many run at one time on
    # average, and their KV tokens.
    arrival_rate: float = 0.0
    demand: float = 0.0
    demand_tokens: float = 0.0

    # How long its recent requests could wait and still meet their first-token target.
    patience_s: float = math.inf
    # How long ago it was seen to need room kept for it, and missed each kind of target.
    at_risk_ago_s: float = math.inf
    missed_ago_s: float = math.inf
    slow_ago_s: float = math.inf
    # The most that a prompt may add to a step in which one of its requests is to start.
    step_slack_s: float = math.inf
    # The tightest among its running requests, and the longest pause that leaves them all within it.
    token_time_target: float = math.inf
    stream_slack_s: float = math.inf

    @property
    def is_at_risk(self) -> bool:
        return self.at_risk_ago_s < AT_RISK_S

    @property
    def is_missing(self) -> bool:
        return self.missed_ago_s < MISSING_S


BAND_FIELDS = len(Band.__struct_fields__)
_ADDED_FIELDS = Band.__struct_fields__.index("patience_s")


def combine_bands(workers: Sequence[Sequence[Band]]) -> list[Band]:
    return [add_up(same) for same in zip(*workers, strict=True)]


def add_up(bands: Sequence[Band]) -> Band:
    if len(bands) == 1:
        return bands[0]
    columns = list(zip(*map(msgspec.structs.astuple, bands), strict=True))
    return Band(*map(sum, columns[:_ADDED_FIELDS]), *map(min, columns[_ADDED_FIELDS:]))


class Resources(NamedTuple):
    """A resource that is not known is infinite, and so limits nothing."""

    slots: float = math.inf
    # Sequences in the engine that did not come through the gate.
    foreign: float = 0.0
    kv_capacity: float = math.inf
    kv_used: float = 0.0
    # The prompt tokens, and the unstarted requests, that keep the engine busy until the next ones
    # have been handed over.
    prefill_tokens: float = math.inf
    unstarted: float = 0.0
    # The engine says that it has no room for those in its queue.
    is_blocked: bool = False


class LoadSnapshot(NamedTuple):
    resources: Resources
    bands: Sequence[Band]
    total: Band

    @property
    def free_slots(self) -> float:
        return self.resources.slots - self.resources.foreign - self.total.sequences

    @property
    def free_tokens(self) -> float:
        return self.resources.kv_capacity - self.resources.kv_used - self.total.kv_due


class Need(NamedTuple):
    """What one request would add."""

    band: int
    sequences: int
    # As expected, and for one sequence with as few tokens for its bytes as any recent prompt.
    kv_tokens: float
    least_kv_tokens: float
    # The most that outputs will add to the cache while it runs, its own among them.
    kv_growth: float = 0.0
    # All 0, if the model has not seen such steps.
    time: PromptTime = PromptTime()
    # The time between a stream's tokens once it has joined.
    token_s: float = 0.0
    # How long it will hold its room, where like requests have shown that.
    holding_s: float = math.inf
