"""Conversations to replay, from traces with shared prefixes, with misses put in at known places."""

import itertools
import json
import os
import random
from pathlib import Path
from typing import Any, NamedTuple

from tests.support.prompts import text

# The tests' model has a template that leaves tools out.
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% if loop.first and tools %}{% for tool in tools %}\n{{ tool.function.name }}: "
    "{{ tool.function.description }}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TENANTS = ("red", "red", "red", "green", "green", "blue")
_FLOOD_EVERY, _RESET_EVERY, _STRANGER_EVERY = 150, 350, 10
_CHANGED_SHARE = 0.15
_MOST_MESSAGES = 250


class Traced(NamedTuple):
    """A request of a trace. Each id stands for one message."""

    at: float
    conversation: str
    system: str
    ids: list[str]


class Turn(NamedTuple):
    conversation: str
    tenant: str
    messages: list[dict[str, str]]
    tools: list[dict[str, Any]]
    # The part that was changed since the conversation's last turn.
    changed_at: str | None = None


def agents() -> list[Traced]:
    """At an eighth of their length, all starting within ten minutes."""
    if (folder := os.environ.get("TRACES")) is None:
        return _invent("agent", conversations=40, turns=20, first=40, pause_s=40)
    found, rng = [], random.Random(0)
    for path in sorted(Path(folder, "agent_traces").glob("*.json")):
        trace, start = json.loads(path.read_bytes()), rng.uniform(0, 600)
        skipped = (trace["tool_tokens"] + trace["system_tokens"]) // 64
        for request in trace["requests"]:
            blocks = request["hash_ids"][skipped:]
            ids = [f"{path.stem} {blocks[n : n + 8]}" for n in range(0, len(blocks), 8)]
            found.append(Traced(start + request["t"], path.stem, path.stem, ids or [path.stem]))
    return sorted(found)


def chats() -> list[Traced]:
    """One in twelve of Mooncake's conversations, at an eighth of their length."""
    if (folder := os.environ.get("TRACES")) is None:
        return _invent("chat", conversations=300, turns=3, first=12, pause_s=200)
    lines = Path(folder, "mooncake_conversation_trace.jsonl").read_text().splitlines()
    rows = (row for row in map(json.loads, lines) if len(row["hash_ids"]) > 1)
    return [
        Traced(row["timestamp"] / 1000, str(ids[1]), str(ids[0]), list(map(str, ids[1:])))
        for row in rows
        if random.Random((ids := row["hash_ids"])[1]).random() < 1 / 12
    ]


def with_causes(trace: list[Traced], system_tokens: int, flood_tokens: int) -> list[Turn | None]:
    """`None` is a reset of the cache."""
    rng, turns = random.Random(1), list[Turn | None]()
    # By conversation: its last ids, and the version of each part that has been changed.
    last: dict[str, list[str]] = {}
    versions: dict[str, dict[str, int]] = {}
    for number, one in enumerate(trace, 1):
        ids, changes = one.ids[:_MOST_MESSAGES], versions.setdefault(one.conversation, {})
        pairs = zip(ids, last.get(one.conversation, ()), strict=False)
        kept = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        changed_at = None
        if kept >= 4 and rng.random() < _CHANGED_SHARE:
            changed_at = rng.choice(["system", "tools", f"messages[{rng.randrange(1, kept - 1)}]"])
            changes[changed_at] = number
        last[one.conversation] = ids
        tenant = random.Random(one.conversation).choice(_TENANTS)
        body = _body(one.system, ids, system_tokens, changes)
        turns.append(Turn(one.conversation, tenant, *body, changed_at))
        if number % _STRANGER_EVERY == 0:
            # Another user of the same application, with a stamp of their own and a common message.
            ids = [f"stranger {number} {n}" for n in range(rng.choice([0, 2, 4]))] + ["continue"]
            ids = ids if len(ids) > 1 else [f"stranger {number}"]
            body = _body(one.system, ids, system_tokens, {"system": number + len(trace)})
            turns.append(Turn(f"stranger {number}", tenant, *body))
        if number % _FLOOD_EVERY == 0:
            for n in range(flood_tokens // 4000):
                message = {"role": "user", "content": text(4000, f"flood {number} {n}")}
                turns.append(Turn(f"flood {number} {n}", f"batch-{number % 4}", [message], []))
        if number % _RESET_EVERY == 0:
            turns.append(None)
    return turns


def _body(
    system: str, ids: list[str], system_tokens: int, changes: dict[str, int]
) -> tuple[list[dict[str, str]], list[dict[str, Any]]]:
    stamp = f"The time is {changes['system']}. " if "system" in changes else ""
    messages = [{"role": "system", "content": stamp + text(system_tokens, system)}]
    for place, name in enumerate(ids, 1):
        edit = changes.get(f"messages[{place}]")
        content = text(59, name) if edit is None else f"[Removed at {edit}.]"
        messages.append({"role": "user", "content": content})
    names = [f"tool_{n}" for n in range(4)] + [f"added_{changes.get('tools')}"] * (
        "tools" in changes
    )
    functions = (
        {
            "name": name,
            "description": text(system_tokens // 2, name),
            "parameters": {"type": "object"},
        }
        for name in names
    )
    return messages, [{"type": "function", "function": function} for function in functions]


def _invent(
    name: str, *, conversations: int, turns: int, first: int, pause_s: float
) -> list[Traced]:
    rng, found = random.Random(name), []
    for number in range(conversations):
        own, at, count = (
            f"{name} {number}",
            rng.uniform(0, 1800),
            int(rng.expovariate(1 / first)) + 1,
        )
        for _ in range(rng.randint(1, 2 * turns)):
            system = own if name == "agent" else name
            found.append(Traced(at, own, system, [f"{own} {n}" for n in range(count)]))
            at, count = at + rng.expovariate(1 / pause_s), count + rng.randint(1, 6)
    return sorted(found)
