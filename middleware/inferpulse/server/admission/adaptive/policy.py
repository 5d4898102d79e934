"""Whether a waiting request may be released to the engine now. Pure: no clock, lock or state."""

import math
from typing import Literal, NamedTuple

from inferpulse.server.admission.adaptive.load_snapshot import LoadSnapshot, Need

Hold = Literal["slots", "kv", "prefill", "long_prompt", "token_time"]

# One step runs while the next is filled, so this many keep the engine busy.
QUEUED_STEPS = 2
# The share of a better priority's first-token target that others' prompts may take up.
BLOCKING_SHARE = 0.6
# Kept free for a better priority that has sent nothing lately, so that its first requests start.
STANDING_SHARE = 1 / 32
# Demand is taken to be Poisson, and is given this many standard deviations above its mean.
_DEVIATIONS = 2.5
# A request that holds its room for this many times `first_token_limit` leaves all of the reserve.
_LONG_HOLDING = 8
# The share of a token-time target that a decoding step may take. The rest is for prompts.
STEP_SHARE = 0.8


class Reserve(NamedTuple):
    slots: float
    kv_tokens: float


def reserve_for(band: int, snapshot: LoadSnapshot) -> Reserve:
    """What a request of that band must leave free for the better ones."""
    slots, capacity = snapshot.resources.slots, snapshot.resources.kv_capacity or 0
    demand = tokens = running = 0.0
    for better in snapshot.bands[:band]:
        demand += better.demand
        tokens += better.demand_tokens
        running += better.sequences
    standing = STANDING_SHARE if snapshot.highest_band < band else 0
    reserve = Reserve((slots or 0) * standing // 1, capacity * standing / 2)
    if not demand:
        return reserve
    free = max(demand + _DEVIATIONS * math.sqrt(demand) - running, 1)
    # Its requests may be larger than their mean, too.
    free_tokens = min((free + 1) * tokens / demand, capacity / 2)
    return Reserve(max(free, reserve.slots), max(free_tokens, reserve.kv_tokens))


def reserve_share(need: Need, snapshot: LoadSnapshot) -> float:
    """How much of the reserve it must leave free. None, if it would give the room back before a
    better request could miss its target for lack of it."""
    limit = first_token_limit(need.band, snapshot)
    if limit == math.inf:
        return 1
    return min(max(need.holding_s / limit - 1, 0) / (_LONG_HOLDING - 1), 1)


def free_room(band: int, snapshot: LoadSnapshot, share: float = 1) -> tuple[float, float]:
    """The slots and the KV tokens that a request of that band may take."""
    slots, foreign, capacity, usage, _ = snapshot.resources
    reserve, sequences, tokens_due, lower = reserve_for(band, snapshot), foreign, 0.0, 0.0
    for number, one in enumerate(snapshot.bands):
        sequences += one.sequences
        tokens_due += one.prefill_tokens + one.kv_growth
        lower += one.sequences if number >= band else 0
    free_slots = math.inf if slots is None else slots - sequences
    free_tokens = math.inf if capacity is None else capacity * (1 - usage) - tokens_due
    # A small engine must still run one, if a slot is left for the better ones.
    kept = reserve.slots if lower else min(reserve.slots, 1)
    return free_slots - share * kept, free_tokens - share * reserve.kv_tokens


def reason_to_hold(need: Need, snapshot: LoadSnapshot) -> Hold | None:
    bands = snapshot.bands
    if not any(one.sequences for one in bands):
        return None  # an idle engine takes anything
    free_slots, free_tokens = free_room(need.band, snapshot, reserve_share(need, snapshot))
    # To the nearest slot. A request with more choices than slots starts when most are free.
    if free_slots + 0.5 < min(need.sequences, max((snapshot.resources.slots or 0) / 2, 1)):
        return "slots"
    if free_tokens < need.kv_tokens:
        return "kv"
    return _hold_for_prefill(need, snapshot) or _hold_for_streams(need, snapshot)


def first_token_limit(band: int, snapshot: LoadSnapshot) -> float:
    """How long prompts of that band may hold up a better request that arrives next."""
    targets = (better.first_token_target for better in snapshot.bands[:band])
    return BLOCKING_SHARE * min(targets, default=math.inf)


def _hold_for_prefill(need: Need, snapshot: LoadSnapshot) -> Hold | None:
    bands, step_tokens = snapshot.bands, snapshot.resources.step_tokens
    # Worse priorities' prompts are ahead of it wherever it waits.
    queued = sum(one.prefill_tokens for one in bands[: need.band + 1])
    if step_tokens is not None and queued >= QUEUED_STEPS * step_tokens:
        return "prefill"
    limit, blocking_s = first_token_limit(need.band, snapshot), sum(one.blocking_s for one in bands)
    if need.blocking_s > limit and not snapshot.may_overrun:
        return "long_prompt"
    own_blocking_s = sum(one.blocking_s for one in bands[need.band :])
    return "prefill" if own_blocking_s and blocking_s + need.blocking_s > limit else None


def _hold_for_streams(need: Need, snapshot: LoadSnapshot) -> Hold | None:
    """Within its own priority only the batch's size counts: it is owed its first token as much as
    the others are owed their next."""
    pause_s = need.prefill_s + sum(one.blocking_s for one in snapshot.bands)
    for number, one in enumerate(snapshot.bands[: need.band + 1]):
        is_too_slow = need.step_s > STEP_SHARE * one.token_time_target
        if is_too_slow or (number < need.band and pause_s > one.slack_s):
            return "token_time"
    return None
