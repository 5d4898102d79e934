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

Leaves = Literal["during the upload", "after the upload", "after the headers"]


@dataclass(frozen=True, eq=False)
class Plan:
    kind: str
    path: str
    body: bytes
    # If the app gets to answer it whole.
    outcomes: tuple[str, ...] = ()
    leaves: Leaves | None = None


def _plan(kind: str, outcomes: str = "", path: str = CHAT, leaves: Any = None, **body: Any) -> Plan:
    return Plan(kind, path, json.dumps(body).encode(), tuple(outcomes.split()), leaves)


def _cut_anywhere(text: str, chance: random.Random) -> list[str]:
    cuts = sorted(chance.sample(range(len(text)), chance.randint(0, min(6, len(text)))))
    return [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]


def _in_a_dialect(chance: random.Random) -> Plan:
    path, media_type, pieces, facts = chance.choice(_DIALECT_STREAMS)
    script = chance.choice([pieces, _cut_anywhere("".join(pieces), chance)])
    outcome = "failed" if facts.get("error") else "completed"
    return _plan("dialect", outcome, path, script=script, media_type=media_type.decode())


def _ordinary(chance: random.Random) -> Plan:
    words = [TOKEN.replace("word", f"w{chance.random()}") for _ in range(chance.randint(1, 12))]
    hooks = HOOKS if chance.random() < 0.3 else []
    return _plan("stream", "completed", stream=True, script=[*hooks, ROLE, *words, *ANSWER[1:]])


def _malformed(chance: random.Random) -> Plan:
    pieces = chance.choices([*ANSWER, *NOISE], k=chance.randint(1, 10))
    return _plan("malformed", "completed failed", script=_cut_anywhere("".join(pieces), chance))


def _whole(chance: random.Random) -> Plan:
    status, outcome = chance.choice([(200, "completed")] * 3 + [(400, "rejected"), (500, "failed")])
    return _plan("whole", outcome, json={**COMPLETION, "n": chance.random()}, status=status)


def _raising(chance: random.Random) -> Plan:
    step = {"raise": chance.choice(["boom", "CUDA out of memory. Tried to allocate 2.00 GiB."])}
    return _plan(
        "raising", "failed", **chance.choice([{"before": [step]}, {"script": [TOKEN, step]}])
    )


def _leaving(chance: random.Random) -> Plan:
    leaves = chance.choice(["during the upload", "after the upload", "after the headers"])
    return _plan("leaving", leaves=leaves, script=[*HOOKS[: chance.randint(0, 6)], TOKEN, NEVER])


def _endless(chance: random.Random) -> Plan:
    steps = [{"before": [NEVER]}, {"script": [TOKEN, NEVER]}, {"script": [TOKEN[:20], NEVER]}]
    return _plan("endless", stream=True, **chance.choice(steps))


_SHARES = {
    _ordinary: 400,
    _in_a_dialect: 250,
    _whole: 140,
    _malformed: 100,
    _leaving: 75,
    _raising: 30,
    _endless: 5,
}


def make_plans(chance: random.Random) -> list[Plan]:
    return [make(chance) for make, count in _SHARES.items() for _ in range(count)]
