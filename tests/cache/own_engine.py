"""An engine of a user's own that reports on its prefix cache. Each word is a token."""

import zlib

from fastapi import FastAPI, Request

import inferpulse
from tests.cache.lru import BlockCache
from tests.support.prompts import conversation, text
from tests.support.step_times import card

CAPACITY = 8192
ANSWER = {"choices": [{"index": 0, "message": {"content": "word"}, "finish_reason": "length"}]}


def start(serve, clock, *, logs_steps=True, **settings):
    app, ranks = FastAPI(), {}

    @app.post("/v1/chat/completions")
    async def complete(http: Request):
        body, request = await http.json(), inferpulse.current_request()
        words = " ".join(message["content"] for message in body["messages"]).split()
        tokens, rank = [zlib.crc32(word.encode()) for word in words], body.get("rank", 0)
        if rank not in ranks:
            ranks[rank] = BlockCache(CAPACITY), engine.prefix_cache(CAPACITY, 16, rank=rank)
        blocks, cache = ranks[rank]
        reused, evicted = blocks.serve(tokens)
        request.prefill_started(len(tokens), reused)
        cache.looked_up(request, tokens, reused)
        cache.evicted(16 * len(evicted))
        clock.advance(card([(len(tokens) - reused, reused, True)]))
        if logs_steps:
            engine.step(running=1, rank=rank, batch=[(request, len(tokens) - reused, reused)])
        request.tokens()
        request.finished("length")
        cache.released(request, tokens)
        return ANSWER

    node = serve(app, clock=clock, tenant_from="header:x-team", **settings)
    engine = node.pulse.engine
    ranks[0] = BlockCache(CAPACITY), engine.prefix_cache(CAPACITY, 16)
    return node


def ask(node, clock, tenant, messages, name="any", **body):
    response = node.post(
        request_headers={"x-team": tenant, "x-request-id": name}, messages=messages, **body
    )
    clock.advance(2)
    return node.ended(response)


def turn(number, stamp=""):
    return conversation("agent", number, system=f"{stamp} {text(6400, 'rules')}", each=160)


def evict_and_change(node, clock, session):
    """The agent's second turn is evicted by `batch`, and its third has a changed system prompt."""
    ask(node, clock, "agent", turn(1), "turn-1", session_id=session)
    for name in "ab":
        ask(node, clock, "batch", conversation(name, 1, each=4096))
    evicted = ask(node, clock, "agent", turn(2), "turn-5", session_id=session)
    return evicted, ask(node, clock, "agent", turn(3, "12:00"), "turn-6", session_id=session)
