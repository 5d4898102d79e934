"""What the adaptive policy knows when it decides."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import msgspec


class Band(msgspec.Struct, gc=False):
    """The requests of one priority. Released ones count whether or not the engine has seen them."""

    sequences: float = 0.0
    waiting: float = 0.0
    # Prompt tokens that are still to be computed, and how long they would hold up a newcomer.
    prefill_tokens: float = 0.0
    blocking_s: float = 0.0
    # What their output will add to the cache, at its peak.
    kv_growth: float = 0.0
    # The tokens that its decoding sequences read at each step.
    context: float = 0.0
    # Of its recent traffic: the sequences that it has wanted at one time, and their KV tokens.
    demand: float = 0.0
    demand_tokens: float = 0.0

    # The tightest among its recent requests, and among those that are running.
    first_token_target: float = math.inf
    token_time_target: float = math.inf
    # The longest pause that leaves all of its streams within `token_time_target`.
    slack_s: float = math.inf


BAND_FIELDS = len(Band.__struct_fields__)
_ADDED_FIELDS = Band.__struct_fields__.index("first_token_target")


def combine_bands(workers: Sequence[Sequence[Band]]) -> list[Band]:
    combined = []
    for same in zip(*workers, strict=True):
        columns = list(zip(*map(msgspec.structs.astuple, same), strict=True))
        combined.append(
            Band(*map(sum, columns[:_ADDED_FIELDS]), *map(min, columns[_ADDED_FIELDS:]))
        )
    return combined


class Resources(NamedTuple):
    """`None` is a resource that is not known, and so limits nothing."""

    slots: float | None = None
    # Sequences in the engine that did not come through the gate.
    foreign: float = 0.0
    kv_capacity: float | None = None
    kv_usage: float = 0.0
    # The tokens that one step can take.
    step_tokens: float | None = None


class LoadSnapshot(NamedTuple):
    resources: Resources
    bands: Sequence[Band]
    # The best priority that any tenant has, sending or not.
    highest_band: int
    # A prompt may start that is too long to fit within a better priority's first-token target.
    may_overrun: bool = True


class Need(NamedTuple):
    """What one request would add."""

    band: int
    sequences: int
    # Its prompt, and what its output adds to the cache's peak.
    kv_tokens: float
    prefill_s: float = 0.0
    blocking_s: float = 0.0
    # A decoding step's time once it has joined.
    step_s: float = 0.0
    # How long it is expected to hold its room.
    holding_s: float = math.inf
