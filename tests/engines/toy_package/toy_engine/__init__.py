"""An engine and its server, which know nothing of inferpulse."""

import json

from fastapi import FastAPI
from fastapi.responses import StreamingResponse


class ToyEngine:
    """Echoes a prompt's words. It loses its KV blocks at the word `preempt`."""

    context_tokens = 64

    def __init__(self):
        self.on_event = lambda name, **facts: None

    async def generate(self, prompt):
        words = prompt.split()
        self.on_event("added", tokens=len(words))
        self.on_event("scheduled", tokens=len(words))
        for word in words:
            if word == "preempt":
                self.on_event("preempted")
                self.on_event("rescheduled")
            if word == "crash":
                self.on_event("crashed", error=MemoryError())
                return
            self.on_event("token")
            yield word
        self.on_event("done")


def create_app():
    app = FastAPI()
    app.state.toy = engine = ToyEngine()

    @app.post("/v1/completions")
    async def complete(body: dict):
        def frame(**choice):
            return f"data: {json.dumps({'choices': [choice]})}\n\n"

        async def stream():
            async for word in engine.generate(body["prompt"]):
                yield frame(text=word)
            yield frame(text="", finish_reason="stop")
            yield "data: [DONE]\n\n"

        return StreamingResponse(stream(), media_type="text/event-stream")

    return app
