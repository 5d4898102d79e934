"""An SGLang scheduler's updates, from the socket to the timelines.

Updates of any shape raise nothing. Those of the right shape, in any order and with any missing,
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

from fuzz.targets import take_header, with_header
from inferpulse import Config, Pulse
from inferpulse.common.channel import Channel, encode
from inferpulse.engines.channel import Hello, Subscription
from inferpulse.engines.engine import Engine
from inferpulse.engines.patching import Patcher
from inferpulse.engines.schedulers import Schedulers
from inferpulse.engines.sglang.ids import request_digest
from inferpulse.engines.sglang.sequences import SequenceTracker
from inferpulse.engines.updates import CoreLoad, Update
from inferpulse.schema.engine import Blocked, TokenKind
from inferpulse.server.handles.served import ServedRequest
from inferpulse.server.requests.lifetime import BACKGROUND_SILENCE_S
from inferpulse.server.requests.verdict import CLIENT_LEFT
from inferpulse.server.runtime import Runtime
from inferpulse.testing import ManualClock
from tests.support.inside import companion_of, server_of

MAX_INPUT_BYTES = 4096
_RIDS = ("first", "second", "third")
_ROUNDING_S = 1e-3
# A death is written as an incident, which must not land among the user's own.
_STATE_DIR = tempfile.TemporaryDirectory(prefix="fuzz-state-")

Count = Annotated[int, msgspec.Meta(ge=0, le=2**31)]
Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=60)]
_STEP_SHAPES: dict[str, tuple[Any, ...]] = {
    "queued": (Count, Seconds, Count, bool),
    "began": (Seconds, list[tuple[Count, Count, Count, TokenKind]], Blocked | None, bool),
    "launched": (Seconds, Seconds),
    "ended": (Seconds,),
    "removed": (Count, Seconds),
    "restart": (list[Count],),
}
_EVENT_SHAPES: dict[str, tuple[Any, ...]] = {
    "named": (None, Seconds, Count, str),
    "scheduled": (Count, Seconds, Count, Count | None, Count | None),
    "prefill_progress": (Count, Seconds, Count),
    "preempted": (Count, Seconds, Share),
    "resumed": (Count, Seconds),
    "token": (None, Seconds),
    "lengths": (None, Seconds, list[Count], list[Count], bool),
    "lost": (None, Seconds),
    "reset": (None, Seconds),
}
_START = """\
{"events": [["named", null, 0.01, 1, "first"]], "steps": [["queued", 1, 0, 20, false]]}
{"events": [["scheduled", 1, 0, 20, 0, 0]]}
{"steps": [["began", 0, [[1, 20, 0, "prefill"]], null, false], ["ended", 0.02]]}
{"events": [["lengths", null, 0, [1], [1], false]]}
{"steps": [["began", 0, [[1, 1, 20, "decode"]], null, false], ["ended", 0.01]]}
{"events": [["lengths", null, 0, [1], [2], true]]}
{"events": [["token", null, 0]], "steps": [["ended", 0.01]]}
{"events": [["token", null, 0]], "steps": [["ended", 0.01]], "load": [1, 0, 0.25]}
"""
_LONG_PROMPT = """\
{"events": [["named", null, 0, 2, "second"]], "steps": [["queued", 2, 0, 9000, false]]}
{"events": [["scheduled", 2, 0, 9000, 0, 0]], "steps": [["queued", 3, 0, 50, false]]}
{"steps": [["began", 0, [[2, 8000, 0, "prefill"]], "token_budget", true]]}
{"steps": [["launched", 0.1, 1.3], ["ended", 0.1]]}
{"events": [["prefill_progress", 2, 0, 8000]]}
{"steps": [["began", 0, [[2, 1000, 8000, "media"]], "kv_full", false], ["ended", 0.4]]}
{"events": [["lengths", null, 0, [1, 2], [6, 1], true]], "steps": [["removed", 2, 0]], "ends": 1}
{"events": [["preempted", 1, 0, 0.99]], "steps": [["began", 0, [[1, 0, 0, "decode"]], null, false]]}
{"events": [["resumed", 1, 0.5]], "steps": [["began", 0, [[1, 26, 0, "prefill"]], "other", false]]}
{"events": [["reset", null, 0]], "steps": [["ended", 0.3], ["removed", 1, 0]], "ends": 0}
"""
_LOSS = """\
{"events": [["lost", null, 0], ["token", null, 0]], "steps": [["ended", 0.7]], "skipped": 1}
{"steps": [["restart", [1]], ["queued", 1, 0, 20, false]]}
{"steps": [["began", 0.2, [[1, 1, 30, "decode"]], null, false], ["ended", 0.01]]}
"""
_FAILURES = """\
{"events": [["broken", null, 0, "run_batch"], ["dead", null, 0, {"cause": "out_of_memory"}, true]]}
"""


class _Line(msgspec.Struct):
    events: list[Any] = []
    steps: list[Any] = []
    # The sequences that run and that wait, and the KV cache's use.
    load: tuple[Count, Count, Share] | None = None
    # Step reports that were lost before it.
    skipped: Count = 0
    # The request that ends after it.
    ends: Count | None = None


def seeds() -> Iterator[bytes]:
    for rest in (_LONG_PROMPT, _LOSS + _LONG_PROMPT, _FAILURES):
        yield from (with_header((_START + rest).encode(), ticks) for ticks in range(2))


def check(data: bytes) -> None:
    header, content = take_header(data)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        asyncio.run(_serve(Channel(ours), Channel(theirs), content, ticks=header[0] % 2 == 1))


async def _serve(ours: Channel, theirs: Channel, content: bytes, ticks: bool) -> None:
    clock = ManualClock()
    pulse = Pulse(Config(history=False, state_dir=_STATE_DIR.name), clock=clock)
    server, companion = server_of(pulse), companion_of(pulse)
    server.link.stay_on_thread()
    theirs.send(Hello(reports_steps=True))
    broken: list[str] = []
    schedulers, sequences = _attach(pulse.engine, Subscription(ours), broken)
    states = [_send_request(server, sequences, rid) for rid in _RIDS]
    records = [companion.requests.get(state.id) for state in states]
    number, is_well_formed = 0, True
    for line in _read_lines(content):
        events = [_prepare(event, _EVENT_SHAPES, clock) for event in line.events]
        steps = [_prepare(report, _STEP_SHAPES, clock) for report in line.steps]
        is_well_formed &= None not in (*events, *steps)
        update = Update(_or_raw(events, line.events), CoreLoad(*line.load) if line.load else None)
        update.steps, update.steps_before = (
            encode(_or_raw(steps, line.steps)),
            number + line.skipped,
        )
        number = update.steps_before + len(steps)
        theirs.send(update)
        schedulers.catch_up()
        if line.ends is not None:
            _end(server, states[line.ends % len(states)])
        if ticks and is_well_formed:
            companion.attribution.tick(clock.monotonic())
    for state in states:
        _end(server, state)
        server.requests.app_returned(state, lambda: None)
    clock.advance(BACKGROUND_SILENCE_S + 1)
    server.requests.tick(clock.monotonic())
    clock.advance(5)
    timelines = companion.attribution.timelines(records, with_events=True, wait=False)
    assert all(timeline.outcome for timeline in timelines)
    if is_well_formed:
        problems = [*server.errors.counts, *companion.errors.counts, *broken]
        assert not problems, problems
        _check_totals(timelines, companion.attribution.ranks.describe()["busy_s"])
    server.close(0)


def _attach(
    engine: Engine, subscription: Subscription, broken: list[str]
) -> tuple[Schedulers, SequenceTracker]:
    engine.set_hooks("scheduler", every_step=True)
    manager = SimpleNamespace(tokenizer_ipc_name=None)
    sequences = SequenceTracker(engine, manager, Patcher(print), priority_sign=0)
    schedulers = Schedulers(engine, [subscription], broken.append, engine.died)
    schedulers.start_reading()
    schedulers.follow(sequences.bindings, sequences.handlers, is_shared=False)
    sequences.start(schedulers.catch_up, None)
    return schedulers, sequences


def _send_request(server: Runtime, sequences: SequenceTracker, rid: str) -> Any:
    state = server.requests.open("/generate", "text_completion", None)
    sampling = SimpleNamespace(stop_token_ids=None)
    tokenized = SimpleNamespace(rid=rid, input_ids=None, sampling_params=sampling, priority=None)
    sequences._bind(ServedRequest(state, server.requests, server.handles), tokenized)
    # The tracker reads the real clock.
    sequences._by_rid[rid].sent_at = server.clock.monotonic()
    return state


def _end(server: Runtime, state: Any) -> None:
    server.requests.close_exchange(state, CLIENT_LEFT)
    server.requests.end_now(state)


def _read_lines(content: bytes) -> Iterator[_Line]:
    """Only those that MessagePack can carry."""
    for text in content.splitlines():
        with suppress(ValueError, OverflowError, RecursionError):
            line = msgspec.json.decode(text, type=_Line)
            msgspec.msgpack.encode([[line.events, line.steps]])
            yield line


def _prepare(report: Any, shapes: dict[str, tuple[Any, ...]], clock: ManualClock) -> Any:
    """As the scheduler would send it now, or `None` if it sends nothing of that shape."""
    try:
        name, *given = report
        shape = shapes[name]
        values = [msgspec.convert(value, kind) for value, kind in zip(given, shape, strict=True)]
    except (TypeError, ValueError, KeyError):
        return None
    if name == "lengths" and len(values[2]) != len(values[3]):
        return None
    if Seconds in shape:
        clock.advance(values[shape.index(Seconds)])
        values[shape.index(Seconds)] = clock.monotonic()
    if name == "launched":
        clock.advance(values[1])
        values[1] = clock.monotonic()
    if name == "named":
        values[3] = request_digest(None, values[3])
    return values[0] if name == "ended" else [name, *values]


def _or_raw(prepared: list[Any], given: list[Any]) -> list[Any]:
    return [raw if new is None else new for new, raw in zip(prepared, given, strict=True)]


def _check_totals(timelines: Any, busy_s: float) -> None:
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
