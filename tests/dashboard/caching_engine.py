"""An engine with a small prefix cache. Each word is a token, and takes a millisecond."""

import itertools
import zlib

from fastapi import FastAPI, Request

import inferpulse
from tests.support.frames import COMPLETION

CAPACITY = 4096
BLOCK = 16


class CachingEngine:
    def __init__(self, serve, clock, *, kind="lru", **settings):
        self.clock, self._held = clock, {}
        app = FastAPI()
        app.post("/v1/chat/completions")(self._complete)
        self.node = serve(app, clock=clock, tenant_from="header:x-team", **settings)
        self._cache = self.node.pulse.engine.prefix_cache(CAPACITY, BLOCK, kind=kind)

    def ask(self, name, tenant, messages, **body):
        """Returns the timeline."""
        self.clock.advance(1)
        headers = {"x-request-id": name, "x-team": tenant}
        return self.node.ended(self.node.post(request_headers=headers, messages=messages, **body))

    async def _complete(self, http: Request):
        body, request = await http.json(), inferpulse.current_request()
        words = " ".join(message["content"] for message in body["messages"]).split()
        tokens = [zlib.crc32(word.encode()) % 50_000 for word in words]
        blocks = [hash(tuple(tokens[:end])) for end in range(BLOCK, len(tokens) + 1, BLOCK)]
        cached = BLOCK * len(list(itertools.takewhile(self._held.__contains__, blocks)))
        request.queued()
        request.prefill_started(len(tokens), cached_tokens=cached)
        if not body.get("unreported"):
            self._cache.looked_up(request, tokens, cached)
        self._cache.evicted(self._hold(blocks))
        self.clock.advance((len(tokens) - cached) / 1000)
        self.node.pulse.engine.step(batch=[(request, len(tokens) - cached, cached)])
        request.tokens()
        self._cache.released(request, tokens)
        request.finished("length")
        return {**COMPLETION, "usage": {"prompt_tokens": len(tokens), "completion_tokens": 1}}

    def _hold(self, blocks):
        """Returns the tokens that made room. The end of a prompt goes before its start."""
        for block in reversed(blocks):
            self._held[block] = self._held.pop(block, None)
        dropped = list(self._held)[: -CAPACITY // BLOCK]
        for block in dropped:
            del self._held[block]
        return BLOCK * len(dropped)
