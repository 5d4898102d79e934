"""The requests: what each asks the app to do, how its client behaves, and how it may end."""

import itertools
import json
import random
from dataclasses import dataclass
from typing import Any, Literal

from tests.support.client import CHAT
from tests.support.frames import ANSWER, COMPLETION, ROLE, TOKEN
from tests.support.scripted_app import PATHS
from tests.wire.streams import STREAMS

UNWRAPPED_APP = "tests.support.scripted_app:create_app"
NOISE = ("\n", "\r", "data: {", "event: error\n", ":", "}\n\n", "data: \ufffd\n\n", "[" * 300)
NEVER = {"gate": "never"}
HOOKS = [
    {"hook": "queued", "ahead": 2},
    {"hook": "prefill_started", "prompt_tokens": 7, "cached_tokens": 0},
    {"hook": "tokens", "n": 1},
    {"hook": "preempted", "kv_usage": 0.99},
    {"hook": "resumed"},
    {"hook": "tokens", "n": 2},
]
_DIALECT_STREAMS = [case for case in STREAMS.values() if case[0] in PATHS]

DisconnectPoint = Literal[
    "during the upload", "after the upload", "after the headers", "in mid-stream"
]


@dataclass(frozen=True, eq=False)
class RequestPlan:
    kind: str
    path: str
    body: bytes
    # If the app gets to answer it whole.
    outcomes: tuple[str, ...] = ()
    disconnects: DisconnectPoint | None = None


def _plan(
    kind: str, outcomes: str = "", path: str = CHAT, disconnects: Any = None, **body: Any
) -> RequestPlan:
    return RequestPlan(kind, path, json.dumps(body).encode(), tuple(outcomes.split()), disconnects)


def _cut_anywhere(text: str, rng: random.Random) -> list[str]:
    cuts = sorted(rng.sample(range(len(text)), rng.randint(0, min(6, len(text)))))
    return [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]


def _in_a_dialect(rng: random.Random) -> RequestPlan:
    path, media_type, pieces, facts = rng.choice(_DIALECT_STREAMS)
    script = rng.choice([pieces, _cut_anywhere("".join(pieces), rng)])
    outcome = "failed" if facts.get("error") else "completed"
    return _plan("dialect", outcome, path, script=script, media_type=media_type.decode())


def _ordinary(rng: random.Random) -> RequestPlan:
    words = [TOKEN.replace("word", f"w{rng.random()}") for _ in range(rng.randint(1, 12))]
    hooks = HOOKS if rng.random() < 0.3 else []
    return _plan("stream", "completed", stream=True, script=[*hooks, ROLE, *words, *ANSWER[1:]])


def _malformed(rng: random.Random) -> RequestPlan:
    pieces = rng.choices([*ANSWER, *NOISE], k=rng.randint(1, 10))
    return _plan("malformed", "completed failed", script=_cut_anywhere("".join(pieces), rng))


def _non_streaming(rng: random.Random) -> RequestPlan:
    status, outcome = rng.choice([(200, "completed")] * 3 + [(400, "rejected"), (500, "failed")])
    return _plan("whole", outcome, json={**COMPLETION, "n": rng.random()}, status=status)


def _raising(rng: random.Random) -> RequestPlan:
    step = rng.choice([{"raise": "boom"}, {"oom": "CUDA out of memory. Tried to allocate 2 GiB."}])
    return _plan("raising", "failed", **rng.choice([{"before": [step]}, {"script": [TOKEN, step]}]))


def _disconnecting(rng: random.Random) -> RequestPlan:
    disconnects = rng.choice(["during the upload", "after the upload", "after the headers"])
    return _plan(
        "leaving", disconnects=disconnects, script=[*HOOKS[: rng.randint(0, 6)], TOKEN, NEVER]
    )


def _endless(rng: random.Random) -> RequestPlan:
    steps = [{"before": [NEVER]}, {"script": [TOKEN, NEVER]}, {"script": [TOKEN[:20], NEVER]}]
    return _plan("endless", stream=True, **rng.choice(steps))


_WEIGHTS = {
    _ordinary: 400,
    _in_a_dialect: 250,
    _non_streaming: 140,
    _malformed: 100,
    _disconnecting: 75,
    _raising: 30,
    _endless: 5,
}


def make_plans(rng: random.Random) -> list[RequestPlan]:
    return [make(rng) for make, count in _WEIGHTS.items() for _ in range(count)]
