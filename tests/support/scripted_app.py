"""A FastAPI app whose answers follow a script in the request, so that tests set the pace.

`before` runs ahead of the headers and `script` is the stream. A step is text to send, or one of
{"gate": name} (wait for POST /gates/name), {"file": path} (wait for it to exist), {"raise": text},
{"oom": text} (raise as torch does), {"hook": name, ...} (report to the request's handle),
{"repeat": text, "times": n, "pause": s} and {"block": true} (freeze the loop).
"""

import asyncio
import threading
from collections import defaultdict
from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse

import inferpulse
from tests.support.frames import ANSWER
from tests.support.waiting import wait_until

PATHS = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/score",
    "/v1/embeddings",
    "/v1/messages",
    "/api/chat",
    "/generate_stream",
    "/completion",
    "/predict",
)


class OutOfMemoryError(RuntimeError):
    pass


def create_app(**options):
    app = FastAPI(**options)
    gates = defaultdict(asyncio.Event)
    app.state.stopped = []
    app.state.waiting = []

    async def play(steps, handle):
        try:
            for step in steps:
                if isinstance(step, str):
                    yield step
                elif "gate" in step:
                    app.state.waiting.append(step["gate"])
                    await gates[step["gate"]].wait()
                elif "file" in step:
                    await asyncio.to_thread(wait_until, Path(step["file"]).exists, 120)
                elif "hook" in step:
                    getattr(handle, step.pop("hook"))(**step)
                elif "repeat" in step:
                    for _ in range(step["times"]):
                        yield step["repeat"]
                        if "pause" in step:  # stands in for the model's time on a token
                            await asyncio.sleep(step["pause"])
                elif "block" in step:
                    threading.Event().wait()
                elif "oom" in step:
                    raise OutOfMemoryError(step["oom"])
                else:
                    raise RuntimeError(step["raise"])
        except (asyncio.CancelledError, GeneratorExit):
            app.state.stopped.append(handle.id)
            raise

    async def infer(request: Request):
        body = await request.json()
        steps = body.get("before", []) + body.get("script", [])
        hooked = any("hook" in step for step in steps if isinstance(step, dict))
        handle = inferpulse.current_request() if hooked else inferpulse.Request()
        async for _ in play(body.get("before", []), handle):
            pass
        if "json" in body:
            return JSONResponse(body["json"], body.get("status", 200), body.get("headers"))
        media_type = body.get("media_type", "text/event-stream")
        stream = play(body.get("script", ANSWER), handle)
        return StreamingResponse(stream, media_type=media_type, headers=body.get("headers"))

    for path in PATHS:
        app.post(path)(infer)

    @app.post("/gates/{name}")
    async def open_gate(name: str):
        gates[name].set()

    return app


def instrumented_app():
    """For a server in a process of its own; the settings come from the environment."""
    app = create_app()
    inferpulse.instrument(app)
    return app
