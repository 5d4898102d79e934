"""One plain sentence on where a request's time went. It says only what was observed."""

import math
from collections.abc import Iterator

from inferpulse.companion.analysis.requests.costs import NOTABLE_DELAY_S, Delay
from inferpulse.companion.analysis.requests.record import Record
from inferpulse.companion.analysis.requests.sequence import Sequence, Stage
from inferpulse.companion.analysis.requests.targets import cause_of_miss
from inferpulse.schema.admission import Refused, describe_rule
from inferpulse.schema.codes import DelayCause, Reason
from inferpulse.schema.timeline import MissedSeconds

# A wait or a pause is mentioned if it is at least this long, and this share of the whole.
NOTABLE_S = 0.005
NOTABLE_SHARE = 0.05
NOTABLE_GAP_S = 1.0

_REASONS: dict[Reason, str] = {
    "server_error": "the app answered with a server error",
    "exception": "the app raised",
    "error_frame": "the answer held an error",
    "stream_incomplete": "the answer broke off",
    "no_response": "the app returned no response",
    "engine_abort": "the engine aborted it",
    "engine_error": "the engine reported an error",
    "engine_dead": "the engine died",
    "out_of_memory": "out of memory",
    "worker_died": "its worker process died",
    "client_disconnected": "the client left",
    "server_cancelled": "the server cancelled its handler",
    "work_cancelled": "its background work was cancelled",
    "aborted": "the front end aborted it, at a stop string or because the client left",
    "upload_timeout": "its body did not arrive in time",
    "queue_timeout": "no slot came free in time",
    "first_token_timeout": "no first token in time",
    "request_timeout": "the request deadline passed",
    "drain_timeout": "the drain deadline passed",
    "bad_request": "the app found the request invalid",
    "unauthorized": "not authorized",
    "not_found": "no such route or model",
    "redirected": "the app redirected it",
    "context_length": "the prompt does not fit the context window",
    "overloaded": "no room for more requests",
    "kv_pressure": "the KV cache was too full",
    "draining": "the node was draining",
    "unavailable": "the node was unavailable",
}

# Each follows "lost 1.1 s". The waits for admission and after preemption have clauses of their own.
_LOST_TO: dict[DelayCause, str] = {
    "other_prefill": "to other requests' prompts",
    "batch_full": "to a full batch",
    "kv_full": "to a full KV cache",
    "cache_evicted": "to the recomputing of evicted prompts",
    "engine_pause": "to a pause in the engine",
    "server_busy": "to a blocked event loop in the server",
    "gpu_throttled": "to the GPU's clocks being held down",
    "slow_client": "because the client read slowly",
    "unexplained": "for a reason that is not known",
}
_PARTS = {"system": "the system prompt", "tools": "the tools"}
_OTHER_MISSES = {
    "partial_block": "only whole blocks are reused",
    "reset": "it had been reset",
    "being_computed": "another request was still computing them",
    "bypassed": "the request did not allow their reuse",
    "template": "the same messages were rendered differently",
    "hybrid_cache": "a hybrid cache did not have all their state",
    "offload": "none of its tiers had them",
}
# Nearly every prompt ends in a part of a block.
_FEW = 64


def explain(record: Record, now: float) -> str:
    total = record.duration(now)
    # With several choices, the one that ended last is the one that the client waited for.
    last = max(record.engine.sequences.values(), key=lambda s: s.ended_at or math.inf, default=None)
    spent = record.phases.times(None, now) | (record.phases.times(last.index, now) if last else {})
    clauses = [
        *_waiting(record, last, spent, total),
        *_computing(record, last, spent, now),
        *_cache_misses(record),
        *_interruptions(record, last, spent, total),
        *_costs(record),
        *_missed_target(record),
    ]
    start = opening(record, total)
    return f"{start}: {'; '.join(clauses)}." if clauses else f"{start}."


def format_seconds(duration: float) -> str:
    if duration < 0.0995:
        return f"{duration * 1000:.0f} ms" if duration >= 0.001 else "under 1 ms"
    return f"{duration:.{2 if duration < 0.995 else 1 if duration < 99.95 else 0}f} s"


def opening(record: Record, total: float) -> str:
    if record.outcome is None:
        return f"In flight for {format_seconds(total)}"
    if record.outcome == "completed":
        return f"Completed in {format_seconds(total)}"
    why = _REASONS[record.reason] if record.reason else "cause unknown"
    if record.error_type and record.outcome == "failed":
        why += f" {record.error_type}" if record.reason == "exception" else f", {record.error_type}"
    return f"{record.outcome.replace('_', ' ').capitalize()} after {format_seconds(total)} ({why})"


def _waiting(
    record: Record, last: Sequence | None, spent: dict[str, float], total: float
) -> Iterator[str]:
    if record.http.admitted_at is not None:
        upload = record.http.admitted_at - spent.get("admission", 0) - record.received_at
        if _notable(upload, total):
            yield f"uploaded for {format_seconds(upload)}"
    if "admission" in spent:
        behind = _behind(record.http.ahead)
        yield f"waited {format_seconds(spent['admission'])} for admission{behind}"
    if isinstance(rule := record.http.rule, Refused):
        yield f"refused by {rule.rule}: {describe_rule(rule)}"
    elif rule is not None and _notable(spent.get("admission", 0), total):
        yield f"held by {rule.rule}"
    if _notable(spent.get("tokenize", 0), total):
        yield f"tokenized for {format_seconds(spent['tokenize'])}"
    if last is not None and "queue" in spent:
        never_left = len(spent.keys() - {"admission", "tokenize", "queue"}) == 0
        if never_left or _notable(spent["queue"], total):
            behind = _behind(last.ahead, last.overtaken_by) or " in the engine's queue"
            yield f"waited {format_seconds(spent['queue'])}{behind}"


def _computing(
    record: Record, last: Sequence | None, spent: dict[str, float], now: float
) -> Iterator[str]:
    if last is not None and "prefill" in spent:
        done, cached, _, whole = record.counts
        size = "the prompt" if whole is None else _count(whole, "token")
        if whole is not None and done != whole:
            size = f"{done} of {size}" if done else f"part of {size}"
        # The last choice to end may only have reused what another one computed.
        times = (record.phases.time_in("prefill", index, now) for index in record.engine.sequences)
        took = format_seconds(max(seconds or 0 for seconds in times))
        yield f"prefilled {size}{f' ({cached} cached)' if cached else ''} in {took}"
    elif "wait" in spent and "decode" in spent:
        yield f"waited {format_seconds(spent['wait'])} for the first token"
    elif "wait" in spent:
        readable = record.http.stream and record.response.unparsed is None
        yield "no first token" if readable else "the app's time is not broken down"
    if "decode" in spent:
        yield f"generated {_output(record)} in {format_seconds(spent['decode'])}"


def _cache_misses(record: Record) -> Iterator[str]:
    if (cache := record.cache_counts) is None:
        return
    least = NOTABLE_SHARE * (record.counts.prompt_size or 0)
    seconds = cache.seconds or MissedSeconds()
    if cache.evicted and (cache.evicted >= least or seconds.evicted >= NOTABLE_DELAY_S):
        how = (
            "had been evicted"
            if cache.evicted_by is None
            else f"tenant {cache.evicted_by} pushed out"
        )
        ago = "" if cache.evicted_ago_s is None else f" {_age(cache.evicted_ago_s)} earlier"
        cost = f", which cost {format_seconds(seconds.evicted)}" if seconds.evicted else ""
        yield f"recomputed {cache.evicted:,} tokens that {how}{ago}{cost}"
    if cache.changed and (cache.changed >= least or seconds.changed >= NOTABLE_DELAY_S):
        part = _PARTS.get(cache.changed_at or "", cache.changed_at)
        cost = f" and {format_seconds(seconds.changed)}" if seconds.changed else ""
        yield f"{part} changed, which cost {cache.changed:,} tokens{cost}"
    if (why := _OTHER_MISSES.get(cache.other_reason or "")) and cache.other >= max(least, _FEW):
        yield f"{cache.other:,} tokens missed the cache because {why}"


def _age(seconds: float) -> str:
    if seconds >= 120:
        return f"{seconds / 60:.0f} min"
    return f"{seconds:.0f} s" if seconds >= 10 else format_seconds(seconds)


def _interruptions(
    record: Record, last: Sequence | None, spent: dict[str, float], total: float
) -> Iterator[str]:
    preempted = [sequence for sequence in record.engine.sequences.values() if sequence.preemptions]
    if preempted:
        count = sum(sequence.preemptions for sequence in preempted)
        times = {1: "once", 2: "twice"}.get(count, f"{count} times")
        usage = max(sequence.preempted_at_kv_usage or 0 for sequence in preempted)
        pressure = f" at {usage:.0%} KV use" if usage else ""
        cost = f", which cost {format_seconds(spent['preempted'])}" if "preempted" in spent else ""
        yield f"preempted {times}{pressure}{cost}"
    elif _largest_loss(record) is None:
        gap = last.longest_gap_s if last else record.response.longest_gap_s
        if gap >= NOTABLE_GAP_S and _notable(gap, total):
            yield f"the longest pause was {format_seconds(gap)}"
    if last is not None and last.stage is Stage.DONE and last.ended_at and record.ended_at:
        tail = record.ended_at - last.ended_at
        if tail >= NOTABLE_GAP_S:
            yield f"the answer ended {format_seconds(tail)} after the engine was done"


def _costs(record: Record) -> Iterator[str]:
    if (delay := _largest_loss(record)) is not None:
        yield f"lost {format_seconds(delay.seconds)} {_lost_to(delay)}"
    if (others_s := record.costs.delayed_others_s or 0) >= NOTABLE_DELAY_S:
        yield f"its prompt delayed other requests by {format_seconds(others_s)} in all"


def _missed_target(record: Record) -> Iterator[str]:
    """With no answer, the outcome has said why."""
    if record.miss in ("first_token", "token_time"):
        target = record.targets[record.miss == "token_time"] or 0
        cause = cause_of_miss(record)
        why = "with no delay" if cause == "own_work" else f"mostly by {cause}"
        yield f"missed its {format_seconds(target)} {record.miss.replace('_', '-')} target, {why}"


def _largest_loss(record: Record) -> Delay | None:
    """Without a step log, nothing can be added to what the phases and the longest pause say."""
    for delay in record.costs.delays:
        is_news = delay.cause != "unexplained" or record.account is not None
        if delay.cause == "cache_evicted" and record.cache is not None:  # its own has a clause
            is_news = delay.seconds - record.cache.seconds.get("evicted", 0) >= NOTABLE_DELAY_S
        if delay.seconds >= NOTABLE_DELAY_S and delay.cause in _LOST_TO and is_news:
            return delay
    return None


def _lost_to(delay: Delay) -> str:
    if delay.request_id is not None:
        size = "" if delay.prompt_tokens is None else f"{delay.prompt_tokens:,}-token "
        tenant = "" if delay.tenant is None else f", tenant {delay.tenant}"
        return f"to the {size}prompt of {delay.request_id}{tenant}"
    if delay.tenant is not None:
        held = {"other_prefill": "", "cache_evicted": "pushed out by "}.get(
            delay.cause, "held most by "
        )
        return f"{_LOST_TO[delay.cause]}, {held}tenant {delay.tenant}"
    if delay.is_garbage_collection:
        return "to garbage collection in the server"
    return _LOST_TO[delay.cause]


def _output(record: Record) -> str:
    if record.output_tokens is None:
        return _count(record.response.chunks, "chunk")
    several = (
        f" for {len(record.engine.sequences)} sequences" if len(record.engine.sequences) > 1 else ""
    )
    return _count(record.output_tokens, "token") + several


def _notable(duration: float, total: float) -> bool:
    return duration >= NOTABLE_S and duration >= total * NOTABLE_SHARE


def _behind(ahead: int | None, overtaken_by: int = 0) -> str:
    if ahead is None or not ahead + overtaken_by:
        return ""
    later = f" ({overtaken_by} came later, with a higher priority)" if overtaken_by else ""
    return f" behind {_count(ahead + overtaken_by, 'request')}{later}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
