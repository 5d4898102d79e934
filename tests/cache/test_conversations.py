"""Which part of a conversation changed, from bodies as clients send them."""

import json

import pytest

from inferpulse.companion.analysis.cache.conversations import Conversations
from inferpulse.server.wire.request_body import RequestBodyReader
from tests.support.prompts import conversation, text

RULES = text(2000, "rules")
TOOLS = [{"name": f"tool{n}", "description": text(300, n)} for n in range(4)]


def read(body):
    (reader := RequestBodyReader(outlines=True)).feed(json.dumps(body).encode(), last=True)
    return reader


def words_of(body):
    """What a template would render, with a word for a token."""
    messages = body.get("messages") or body["input"]
    parts = [body.get("system", ""), body.get("instructions", "")]
    parts += (one["content"] for one in messages if one["role"] == "system")
    parts += (f"{one['name']} {one['description']}" for one in body.get("tools", ()))
    parts += (f"<{one['role']}> {one['content']}" for one in messages if one["role"] != "system")
    return [word for word in " ".join(parts).split() if not word.startswith("unrendered")]


def in_common(one, other):
    pairs = enumerate(zip(one, other, strict=False))
    return next((place for place, (a, b) in pairs if a != b), min(len(one), len(other)))


def last_change(*bodies):
    conversations, prompts = Conversations(), [[]]
    for body in bodies:
        reader, words = read(body), words_of(body)
        seen = max(in_common(words, earlier) for earlier in prompts) // 16 * 16
        change = conversations.follow(None, reader.session(None), reader.outline, len(words), seen)
        prompts.append(words)
    return change


def chat(turns, system=RULES, name="a", edits=(), **more):
    messages = conversation(name, turns, system=system)
    for place, content in dict(edits).items():
        messages[place] = {**messages[place], "content": content}
    return {"messages": messages, **more}


def marked(body):
    """As Anthropic's clients mark the end of what is to be cached."""
    *earlier, last = body["messages"]
    return {**body, "messages": [*earlier, {**last, "cache_control": {"type": "ephemeral"}}]}


def without(body, start, end):
    return {"messages": body["messages"][:start] + body["messages"][end:]}


CHANGES = {
    "a stamp at the start": (chat(2, f"At 9. {RULES}"), chat(3, f"At 10. {RULES}"), "system", 2305),
    "a stamp at the end": (chat(2, f"{RULES} At 8."), chat(3, f"{RULES} At 9."), "system", 303),
    "the same question": (chat(1, f"At 9. {RULES}"), chat(1, f"At 10. {RULES}"), "system", 2101),
    "a new system prompt": (chat(5), chat(6, text(2000, "other")), "system", 909),
    "repetitive text": (chat(1, "A " + "so " * 900), chat(2, "B " + "so " * 900), "system", 1001),
    "a tool added": (chat(5, tools=TOOLS[:3]), chat(6, tools=TOOLS), "tools", 909),
    "a message edited": (chat(5), chat(6, edits={3: "gone"}), "messages[3]", 606),
    "old messages dropped": (chat(9), without(chat(10), 1, 11), "messages[1]", 707),
    "a marker that moves": (
        marked(chat(3, f"1 {RULES}")),
        marked(chat(4, f"2 {RULES}")),
        "system",
        2404,
    ),
    "a line that the server drops": (
        chat(30, "unrendered1 Be brief."),
        chat(31, "unrendered2 Be brief.", edits={41: "gone"}),
        "messages[41]",
        1818,
    ),
    "a branch from far back": (
        chat(20, f"1 {RULES}"),
        chat(3, f"2 {RULES}", edits={5: "Let us try another way."}),
        "system",
        2404,
    ),
    "a session with no message in common": (
        chat(1, f"1 {RULES}", prompt_cache_key="k"),
        chat(1, f"2 {RULES}", "b", prompt_cache_key="k"),
        "system",
        2000,
    ),
}
CHANGES["a system field"] = (
    *({**chat(n, None), "system": f"{n} {RULES}"} for n in (2, 3)),
    *("system", 2303),
)
CHANGES["the Responses API"] = (
    *({"input": conversation("a", n), "instructions": f"{n} {RULES}"} for n in (2, 3)),
    *("system", 2303),
)


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_named_with_the_tokens_that_it_cost(name):
    before, after, part, tokens = CHANGES[name]
    unrelated = [chat(2, name=other) for other in "xyz"]
    change = last_change(before, *unrelated, after)
    assert change.part == part
    assert change.tokens == pytest.approx(tokens, rel=0.04, abs=60)


INSTRUCTION = text(400, "instruction")
SHOTS = conversation("shots", 3)
UNCHANGED = {
    "the next turn": (chat(2), chat(3)),
    "the last message edited": (chat(3), chat(3, edits={5: text(100, "again")})),
    "an earlier turn again": (chat(5), chat(3)),
    "a marker that moves": (marked(chat(3)), marked(chat(4))),
    "another user's stamp": (
        chat(2, f"Ann. {RULES}", tools=TOOLS),
        chat(3, f"Bo. {RULES}", "b", tools=TOOLS),
    ),
    "the same short ending": tuple(
        chat(2, name=n, edits={2: "OK", 3: "continue"}, tools=TOOLS, system=n) for n in "ab"
    ),
    "one instruction for two texts": tuple(
        {"messages": [{"role": "user", "content": one} for one in (text(50, n), INSTRUCTION)]}
        for n in "ab"
    ),
    "examples before two questions": tuple(
        {"messages": [*SHOTS, {"role": "user", "content": text(80, n)}]} for n in "ab"
    ),
    "two sessions": (chat(2, f"1 {RULES}", session_id="a"), chat(3, f"2 {RULES}", session_id="b")),
}


@pytest.mark.parametrize("name", UNCHANGED)
def test_nothing_has_changed(name):
    assert last_change(*UNCHANGED[name]) is None


def test_the_same_messages_with_other_tokens_are_the_templates_doing():
    conversations = Conversations()
    conversations.follow(None, None, read(chat(2)).outline, 2300, 0)
    assert conversations.follow(None, None, read(chat(3)).outline, 2500, 16) == (2284, None)


@pytest.mark.parametrize(
    "body",
    [
        {"messages": "hello"},
        {"messages": [1, None, []], "tools": 7, "system": {}},
        {"messages": [{"role": []}] * 3000},
        {"input": ["a", "b"], "session_id": 7, "session_params": [], "prompt_cache_key": {}},
        {"input": [{}, 5], "vllm_xargs": {"session_id": None}},
    ],
)
def test_a_body_of_any_shape_is_still_read(body):
    reader = read({"model": "tiny", **body})
    assert (reader.model, reader.session(None), reader.session("h")) == ("tiny", None, "h")
    if reader.outline is not None:
        assert Conversations().follow(None, None, reader.outline, 100, 0) is None
