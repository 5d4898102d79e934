"""Whether a waiting request may be released to the engine now. Pure: no clock, lock or state.

A request is held for one of two reasons. The engine could not start it anyway, which costs nothing.
Or it would make another request miss its target, which costs throughput, and so needs evidence.
"""

import math
from typing import NamedTuple

from inferpulse.schema.admission import Rule
from inferpulse.server.admission.adaptive.load_snapshot import (
    AT_RISK_S,
    Band,
    LoadSnapshot,
    Need,
    add_up,
)

# Room is kept so that about this share of a better priority's requests find none in time.
_MISS_CHANCE = 0.003
_DEVIATIONS = 2.5
_KV_MARGIN = 0.02
_LONG_HOLDING = 7
# The share of a better priority's patience that others' prompts may take, and that it may spend
# waiting for room.
PROMPT_SHARE, _ROOM_SHARE = 0.6, 0.4
# The share of a token-time target that decoding may take. The rest is for prompts.
STEP_SHARE = 0.85


class Reserve(NamedTuple):
    slots: float = 0.0
    kv_tokens: float = 0.0


def engine_is_full(need: Need, snapshot: LoadSnapshot) -> Rule | None:
    resources, total = snapshot.resources, snapshot.total
    if not total.sequences:
        return None
    if total.unstarted >= resources.unstarted:
        if snapshot.free_slots < 1:
            return Rule("slots", resources.slots - snapshot.free_slots, resources.slots)
        # Preemption wastes work, which only matters once targets are being missed.
        growth = need.kv_growth * total.is_missing
        if snapshot.free_tokens - growth < need.least_kv_tokens:
            return Rule("kv_room", need.kv_tokens, max(snapshot.free_tokens - growth, 0))
        if resources.is_blocked and total.unstarted:
            return Rule("engine_queue", total.unstarted, resources.unstarted)
    # Worse priorities' prompts are ahead of it wherever it waits.
    queued = sum(one.prefill_tokens for one in snapshot.bands[: need.band + 1])
    if queued >= resources.prefill_tokens:
        return Rule("prompt_backlog", queued, resources.prefill_tokens)
    return None


def takes_kept_room(need: Need, snapshot: LoadSnapshot) -> Rule | None:
    slots, tokens = reserve_for(need.band, snapshot)
    if not snapshot.total.sequences or not (slots or tokens):
        return None
    # It may borrow what it gives back before a better request could miss its target, and less the
    # longer it runs.
    excess = min(need.holding_s / prompt_time_limit(need.band, snapshot) - 1, _LONG_HOLDING)
    slots, tokens = (kept * max(excess, 0) / _LONG_HOLDING for kept in (slots, tokens))
    # However much is kept, a worse priority runs one request if that leaves a slot.
    if not any(one.sequences for one in snapshot.bands[need.band :]):
        slots, tokens, need = min(slots, 1), 0, need._replace(sequences=1, kv_growth=0)
    # One with more choices than that would wait until all others had ended.
    sequences = min(need.sequences, max(snapshot.resources.slots / 4, 1))
    if snapshot.free_slots - sequences < round(slots):
        return Rule("kept_slots", max(snapshot.free_slots, 0), round(slots))
    growth = need.kv_growth if tokens else 0
    left = snapshot.free_tokens - growth - need.kv_tokens
    return Rule("kept_kv_room", max(left, 0), tokens) if left < tokens else None


def delays_others(need: Need, snapshot: LoadSnapshot, *, may_overrun: bool) -> Rule | None:
    """`may_overrun` lets a prompt start that is longer than a better priority can wait."""
    if not snapshot.total.sequences:
        return None
    return _delays_first_tokens(need, snapshot, may_overrun) or _slows_streams(need, snapshot)


def reserve_for(band: int, snapshot: LoadSnapshot) -> Reserve:
    """What a request of that band must leave free for the better ones."""
    better, capacity = snapshot.bands[:band], snapshot.resources.kv_capacity
    ending_rate = sum(one.ending_rate for one in snapshot.bands[band:])
    if not (at_risk := [one for one in better if one.is_at_risk and one.demand]):
        # Evidence would come too late, once all slots were taken for a long time.
        expected = (one.patience_s for one in better if one.arrival_rate * AT_RISK_S >= 1)
        patience_s = min(expected, default=math.inf)
        return Reserve(patience_s < math.inf and snapshot.total.ending_rate * patience_s < 1)
    both = add_up(at_risk)
    slots = _spare_places(both, ending_rate)
    # Its requests may be larger than their mean, and the others' than their estimates.
    tokens = (slots + 1) * both.demand_tokens / both.demand + _KV_MARGIN * capacity
    return Reserve(slots, min(tokens, capacity / 2) if capacity < math.inf else 0)


def prompt_time_limit(band: int, snapshot: LoadSnapshot) -> float:
    """How long prompts of that band may hold up a better request that arrives next."""
    return PROMPT_SHARE * min((one.patience_s for one in snapshot.bands[:band]), default=math.inf)


def _spare_places(better: Band, ending_rate: float) -> float:
    """The lesser of two bounds. Its requests are Poisson, so few more than their mean run at once.
    And each place that a worse request frees is theirs first, as in an M/M/1 queue."""
    most = max(better.demand + _DEVIATIONS * math.sqrt(better.demand) - better.sequences, 1)
    if not ending_rate:
        return most
    unmet = -math.log(_MISS_CHANCE) - ending_rate * _ROOM_SHARE * better.patience_s
    return min(most, max(unmet, 0) / math.log1p(ending_rate / better.arrival_rate))


def _delays_first_tokens(need: Need, snapshot: LoadSnapshot, may_overrun: bool) -> Rule | None:
    bands, limit = snapshot.bands, prompt_time_limit(need.band, snapshot)
    if need.time.blocking_s > limit / PROMPT_SHARE and not may_overrun:
        return Rule("long_prompt", need.time.blocking_s, limit / PROMPT_SHARE)
    # Under overload its own priority's backlog waits here too, where the cheapest can be chosen.
    if (own := bands[need.band]).is_missing:
        limit = min(limit, PROMPT_SHARE * own.patience_s)
    # One prompt may always be in the engine.
    total_s = snapshot.total.blocking_s + need.time.blocking_s
    if total_s > limit and any(one.blocking_s for one in bands[need.band :]):
        return Rule("kept_prompt_time", total_s, limit)
    # A first token comes only when its whole step has ended.
    slack_s = min(one.step_slack_s for one in bands[: need.band + 1])
    if need.time.first_step_s > slack_s:
        return Rule("kept_prompt_time", need.time.first_step_s, slack_s)
    return None


def _slows_streams(need: Need, snapshot: LoadSnapshot) -> Rule | None:
    """Within its own priority only the batch's size counts: it is owed its first token as much as
    the others are owed their next."""
    pause_s = need.time.prefill_s + snapshot.total.blocking_s
    for number, one in enumerate(snapshot.bands[: need.band + 1]):
        if one.slow_ago_s >= AT_RISK_S:
            continue
        if need.token_s > STEP_SHARE * one.token_time_target:
            return Rule("kept_token_time", need.token_s, STEP_SHARE * one.token_time_target)
        if number < need.band and pause_s > one.stream_slack_s:
            return Rule("kept_token_time", pause_s, max(one.stream_slack_s, 0))
    return None
