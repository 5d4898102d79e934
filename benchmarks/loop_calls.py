"""Calls of our Python functions on vLLM's event loop. Unlike CPU time, this count has no noise."""

import asyncio
import os
import sys
from collections import Counter
from contextlib import ExitStack
from types import FrameType
from typing import Any

from starlette.responses import JSONResponse

import inferpulse

SECONDS = 15
_PACKAGE = os.path.dirname(inferpulse.__file__) + os.sep
_REQUESTS, _CHUNKS = "requests", "chunks"


class CountCalls:
    """The outermost middleware. `/calls` starts a count, and gives the one before it."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._calls: Counter[str] = Counter()

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        async def count_chunk(message: Any) -> None:
            self._calls[_CHUNKS] += bool(message.get("body"))
            await send(message)

        if scope.get("path") == "/calls":
            calls, self._calls = self._calls, Counter()
            sys.setprofile(self._count)
            return await JSONResponse(calls)(scope, receive, send)
        self._calls[_REQUESTS] += 1
        return await self._app(scope, receive, count_chunk)

    def _count(self, frame: FrameType, event: str, argument: object) -> None:
        code = frame.f_code
        # A coroutine that is resumed is not called again. Its instruction says which this is.
        if event == "call" and code.co_filename.startswith(_PACKAGE):
            name = f"{code.co_filename.removeprefix(_PACKAGE)} {code.co_qualname}"
            self._calls[name] += code.co_code[frame.f_lasti + 1] & 3 == 0


def run() -> None:
    from benchmarks.report import row, target
    from benchmarks.streaming_load import apply_load
    from benchmarks.vllm_load import HOOKED, start

    async def count() -> Counter[str]:
        load = asyncio.create_task(apply_load(server, SECONDS + 3, 0))
        for seconds in (3, SECONDS):
            await asyncio.sleep(seconds)
            calls = await asyncio.to_thread(server.http.get, "/calls")
        await load
        return Counter(calls.json())

    with ExitStack() as stack:
        server = start(stack, *HOOKED, "--middleware", f"{__name__}.CountCalls", engine_hooks=1)
        server.wait_until_ready()
        calls = asyncio.run(count())
    requests, chunks = calls.pop(_REQUESTS), calls.pop(_CHUNKS)
    for name, number in calls.most_common(int(os.environ.get("SHOWN", "5"))):
        row(name, f"{number / requests:.1f}")
    target("for a request, besides one for each chunk", (calls.total() - chunks) / requests, 150)
