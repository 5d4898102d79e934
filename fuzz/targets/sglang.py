"""An SGLang scheduler's reports, from the socket to the timelines.

Reports of any shape raise nothing. Those of the right shape, in any order and with any missing,
also count no error, and give delays and GPU time that fit into the time that has passed.

Each line is one message. A time in it is the seconds since the time before it.
"""

import asyncio
import json
import socket
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Annotated, Any

import msgspec
from inferpulse.runtime.process import Runtime

from fuzz.targets import take_header, with_header
from inferpulse import Config
from inferpulse.engines.engine import Engine
from inferpulse.engines.patching import Patcher
from inferpulse.engines.sglang.channel import Hello, Subscription, request_digest
from inferpulse.engines.sglang.schedulers import Schedulers
from inferpulse.engines.sglang.sequences import SequenceTracker
from inferpulse.schema.engine import Blocked, TokenKind
from inferpulse.server.handles.served import ServedRequest
from inferpulse.server.requests.lifetime import BACKGROUND_SILENCE_S
from inferpulse.testing import ManualClock

MAX_INPUT_BYTES = 4096
_RIDS = ("first", "second", "third")
_ROUNDING_S = 1e-3
# A death is written as an incident, which must not land among the user's own.
_STATE_DIR = tempfile.TemporaryDirectory(prefix="fuzz-state-")

Count = Annotated[int, msgspec.Meta(ge=0, le=2**31)]
Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=60)]
_ARRIVAL = Count, str, Seconds, Count, bool, tuple[str | None, str | None, Seconds] | None
_SHAPES: dict[str, tuple[Any, ...]] = {
    "queued": _ARRIVAL,
    "still_queued": _ARRIVAL,
    "began": (Seconds, list[tuple[Count, Count, Count, TokenKind]], Blocked | None, bool),
    "ended": (Seconds,),
    "scheduled": (Count, Seconds, Count, Count | None, Count | None),
    "prefill": (Count, Seconds, Count),
    "preempted": (Count, Seconds, Share),
    "resumed": (Count, Seconds),
    "removed": (Count, Seconds),
    "token": (),
    "lengths": (list[Count], list[Count], bool),
    "sample": (list[Seconds], Count, bool, Count, Count, Share, Count),
    "snapshot": (list[Count],),
    "reset": (),
}
_START = """\
{"reports": [["queued", 1, "first", 0.01, 20, false, null], ["scheduled", 1, 0, 20, 0, 0]]}
{"reports": [["began", 0, [[1, 20, 0, "prefill"]], null, false], ["ended", 0.02]]}
{"reports": [["lengths", [1], [1], false], ["began", 0, [[1, 1, 20, "decode"]], null, false]]}
{"reports": [["ended", 0.01], ["lengths", [1], [2], true]]}
{"reports": [["ended", 0.01], ["token"], ["ended", 0.01], ["token"], ["ended", 0.01], ["token"]]}
{"reports": [["sample", [0.02, 0.01], 3, false, 1, 0, 0.25, 0]]}
"""
_LONG_PROMPT = """\
{"reports": [["queued", 2, "second", 0, 9000, false, null], ["scheduled", 2, 0, 9000, 0, 0]]}
{"reports": [["queued", 3, "peer", 0, 50, false, ["theirs", "batch", 0]]]}
{"reports": [["began", 0, [[2, 8000, 0, "prefill"]], "token_budget", true], ["ended", 1.5]]}
{"reports": [["prefill", 2, 0, 8000], ["began", 0, [[2, 1000, 8000, "media"]], "kv_full", false]]}
{"reports": [["ended", 0.4], ["lengths", [1, 2], [6, 1], true], ["removed", 2, 0]], "ends": 1}
{"reports": [["preempted", 1, 0, 0.99], ["began", 0, [[1, 0, 0, "decode"]], "other", false]]}
{"reports": [["resumed", 1, 0.5], ["began", 0, [[1, 26, 0, "prefill"]], "batch_full", false]]}
{"reports": [["ended", 0.3], ["removed", 1, 0], ["reset"]], "ends": 0}
"""
_LOSS = """\
{"reports": [["ended", 0.7], ["token"]], "skipped": 1}
{"reports": [["snapshot", [1]], ["still_queued", 1, "first", 0, 20, false, null]]}
{"reports": [["began", 0.2, [[1, 1, 30, "decode"]], null, false], ["ended", 0.01]]}
"""
_FAILURES = """\
{"reports": [["broken", "run_batch"], ["dead", {"cause": "out_of_memory"}, true]]}
"""


class _Line(msgspec.Struct):
    reports: list[Any]
    # Messages that were lost before it.
    skipped: Count = 0
    # The request that ends after it.
    ends: Count | None = None


def seeds() -> Iterator[bytes]:
    for rest in (_LONG_PROMPT, _LOSS + _LONG_PROMPT, _FAILURES):
        yield from (with_header((_START + rest).encode(), ticks) for ticks in range(2))


def check(data: bytes) -> None:
    header, content = take_header(data)
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with ours, theirs:
        asyncio.run(_serve(ours, theirs, content, ticks=header[0] % 2 == 1))


async def _serve(ours: socket.socket, theirs: socket.socket, content: bytes, ticks: bool) -> None:
    clock = ManualClock()
    parts = Runtime(Config(history=False, state_dir=_STATE_DIR.name), clock)
    theirs.send(msgspec.msgpack.encode(Hello(reports_steps=True)))
    broken: list[str] = []
    schedulers, sequences = _attach(parts, Subscription(ours), broken)
    records = [_send_request(parts, sequences, rid) for rid in _RIDS]
    number, is_well_formed = 0, True
    for line in _read_lines(content):
        prepared = [_prepare(report, clock) for report in line.reports]
        is_well_formed &= None not in prepared
        reports = [new or raw for new, raw in zip(prepared, line.reports, strict=True)]
        number += line.skipped
        theirs.send(number.to_bytes(8) + msgspec.msgpack.encode(reports))
        number += 1
        schedulers._catch_up()
        if line.ends is not None:
            parts.requests.end(records[line.ends % len(records)])
        if ticks and is_well_formed:
            parts.attribution.tick(clock.monotonic())
    for record in records:
        parts.requests.end(record)
        parts.requests.app_returned(record, on_end=lambda: None)
    clock.advance(BACKGROUND_SILENCE_S + 1)
    parts.requests.tick(clock.monotonic())
    clock.advance(5)
    timelines = parts.attribution.timelines(records, with_events=True, wait=False)
    assert all(timeline["outcome"] for timeline in timelines)
    if is_well_formed:
        assert not parts.errors.counts, parts.errors.counts
        assert not broken, broken
        _check_totals(timelines, parts.attribution.ranks.describe()["busy_s"])


def _attach(
    parts: Runtime, subscription: Subscription, broken: list[str]
) -> tuple[Schedulers, SequenceTracker]:
    engine = Engine(lambda: parts.engine_parts)
    engine.set_hooks("scheduler", every_step=True)
    manager = SimpleNamespace(tokenizer_ipc_name=None)
    sequences = SequenceTracker(engine, manager, Patcher(print), priority_sign=0)
    schedulers = Schedulers(engine, [subscription], broken.append, engine.died)
    schedulers.follow(sequences, is_shared=False)
    return schedulers, sequences


def _send_request(parts: Runtime, sequences: SequenceTracker, rid: str) -> Any:
    record = parts.requests.open("/generate", "text_completion", None)
    sampling = SimpleNamespace(stop_token_ids=None)
    tokenized = SimpleNamespace(rid=rid, input_ids=None, sampling_params=sampling, priority=None)
    sequences._bind(ServedRequest(record, parts.requests, parts.handles), tokenized)
    # The tracker reads the real clock.
    sequences._by_rid[rid].sent_at = parts.clock.monotonic()
    return record


def _read_lines(content: bytes) -> Iterator[_Line]:
    """Only those that MessagePack can carry."""
    for text in content.splitlines():
        with suppress(ValueError, OverflowError, RecursionError):
            line = msgspec.json.decode(text, type=_Line)
            msgspec.msgpack.encode([[line.reports]])
            yield line


def _prepare(report: Any, clock: ManualClock) -> list[Any] | None:
    """As the scheduler would send it now, or `None` if it sends nothing of that shape."""
    try:
        name, *given = report
        shape = _SHAPES[name]
        values = [msgspec.convert(value, kind) for value, kind in zip(given, shape, strict=True)]
    except (TypeError, ValueError, KeyError):
        return None
    if name == "lengths" and len(values[0]) != len(values[1]):
        return None
    if Seconds in shape:
        clock.advance(values[shape.index(Seconds)])
        values[shape.index(Seconds)] = clock.monotonic()
    if shape is _ARRIVAL:
        values[1] = request_digest(None, values[1])
    return [name, *values]


def _check_totals(timelines: list[dict[str, Any]], busy_s: float) -> None:
    timelines = msgspec.to_builtins(timelines)
    said = json.dumps(timelines, allow_nan=False)
    for timeline in timelines:
        delays = timeline["delays"]
        assert all(one["seconds"] > 0 and one["start_s"] >= 0 for one in delays), said
        assert all(one["request_id"] != timeline["id"] for one in delays), said
        assert sum(one["seconds"] for one in delays) <= timeline["duration_s"] + _ROUNDING_S, said
    shares = [timeline["gpu_seconds"] or 0 for timeline in timelines]
    assert min(shares) >= 0, said
    assert sum(shares) <= busy_s + _ROUNDING_S, f"{shares} of {busy_s} s"
