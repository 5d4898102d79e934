"""Recent steps and requests in Chrome's trace format, which Perfetto opens."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec

from inferpulse.companion.analysis.steps.history import LoggedStep
from inferpulse.schema.timeline import Timeline

TraceEvent = dict[str, Any]

_REQUESTS_PROCESS = 1
_FIRST_ENGINE_PROCESS = 2
# Perfetto wants a thread's number to be unique among all processes.
_FIRST_REQUEST_THREAD = 10_000_000
_REQUEST_ARGUMENTS = (
    *("id", "client_id", "tenant", "outcome", "input_tokens", "output_tokens"),
    *("gpu_seconds", "delayed_others_s", "explanation"),
)


def step_events(
    ranks: Sequence[tuple[str, int, Sequence[LoggedStep]]], unix_offset: float, since: float
) -> Iterator[TraceEvent]:
    """A process for each engine, with a track for each rank. `since` is a Unix time."""
    engines = list(dict.fromkeys(engine for engine, _, _ in ranks))
    for pid in range(_FIRST_ENGINE_PROCESS, _FIRST_ENGINE_PROCESS + len(engines)):
        yield _name("process", pid, 0, "engine")
    for number, (engine, rank, logged) in enumerate(ranks):
        pid = _FIRST_ENGINE_PROCESS + engines.index(engine)
        tid = pid * 1000 + number
        yield _name("thread", pid, tid, f"steps of rank {rank}")
        sequences = None
        for step in logged:
            if unix_offset + step.end < since:
                continue
            name = "prefill" if step.prefills else "decode"
            times = unix_offset + step.start, unix_offset + step.end
            yield _slice(name, "step", pid, tid, *times, _step_arguments(step))
            if step.sequences != sequences:
                sequences = step.sequences
                counter = {"ph": "C", "name": f"batch of rank {rank}", "pid": pid}
                yield {**counter, "ts": _microseconds(times[0]), "args": {"sequences": sequences}}


def request_events(requests: Iterable[Timeline], since: float) -> Iterator[TraceEvent]:
    """A track for each request."""
    yield _name("process", _REQUESTS_PROCESS, 0, "requests")
    recent = (one for one in requests if (one.received_at or 0) + (one.duration_s or 0) >= since)
    for number, one in enumerate(sorted(recent, key=lambda one: one.received_at or 0)):
        yield from _one_request(one, _FIRST_REQUEST_THREAD + number)


def _one_request(timeline: Timeline, tid: int) -> Iterator[TraceEvent]:
    pid, start, tenant = _REQUESTS_PROCESS, timeline.received_at or 0, timeline.tenant
    end = start + (timeline.duration_s or 0)
    yield _name("thread", pid, tid, timeline.id + (f" {tenant}" if tenant else ""))
    arguments = _known(timeline, _REQUEST_ARGUMENTS)
    yield _slice(timeline.path or "", "request", pid, tid, start, end, arguments)
    # Slices on one track must not cross, so the first sequence stands for all.
    at = start
    for phase in timeline.phases:
        begin = start + phase.start_s
        if phase.index in (None, 0) and (until := min(begin + phase.duration_s, end)) > at:
            yield _slice(phase.name, "phase", pid, tid, max(begin, at), until, {})
            at = until
    for delay in timeline.delays or ():
        instant = {"ph": "i", "s": "t", "name": delay.cause, "cat": "delay", "pid": pid}
        known = _known(delay, delay.__struct_fields__)
        yield {**instant, "tid": tid, "ts": _microseconds(start + delay.start_s), "args": known}


def _known(struct: msgspec.Struct, names: Iterable[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(struct, name)) is not None}


def _step_arguments(step: LoggedStep) -> dict[str, Any]:
    arguments: dict[str, Any] = {
        "tokens": step.tokens,
        "sequences": step.sequences,
        "decode_context": step.decode_context,
    }
    if step.expected_s is not None:
        arguments["expected_ms"] = round(step.expected_s * 1000, 3)
    if step.blocked is not None:
        arguments["blocked"] = step.blocked
    if step.changes:
        arguments["changes"] = [msgspec.structs.asdict(change) for change in step.changes]
    return arguments


def _slice(
    name: str, category: str, pid: int, tid: int, start: float, end: float, args: dict[str, Any]
) -> TraceEvent:
    ts = _microseconds(start)
    where = {"pid": pid, "tid": tid, "ts": ts, "dur": _microseconds(end) - ts}
    return {"ph": "X", "name": name, "cat": category, **where, "args": args}


def _name(of: str, pid: int, tid: int, name: str) -> TraceEvent:
    return {"ph": "M", "name": f"{of}_name", "pid": pid, "tid": tid, "args": {"name": name}}


def _microseconds(seconds: float) -> int:
    return round(seconds * 1e6)
