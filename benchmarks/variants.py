"""One app, instrumented in each of the ways that are compared, and a call with no sockets."""

import asyncio
import itertools
import json
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse

PATH = "/v1/chat/completions"
Flush = Callable[[], object]


def frame(choices: list[dict[str, Any]], **extra: Any) -> bytes:
    """As vLLM writes them."""
    head = {"id": "chatcmpl-9c1e0f3b7a2d4e58", "object": "chat.completion.chunk"}
    body = {**head, "created": 1800000000, "model": "org/model-8b", "choices": choices, **extra}
    return b"data: %b\n\n" % json.dumps(body, separators=(",", ":")).encode()


def choice(finish: str | None = None, **delta: str) -> list[dict[str, Any]]:
    return [
        {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish, "token_ids": None}
    ]


OPENING = frame(choice(role="assistant", content=""))
# One in ten has an escape in it, as a line break or a quotation mark does.
WORDS = (" The", " river", " runs", ",", " and", " it", " is", " everlasting", ".", "\n")
TOKENS = [frame(choice(content=word)) for word in WORDS]
CLOSING = (
    frame(choice("stop", content="")),
    frame([], usage={"prompt_tokens": 500, "completion_tokens": 256}),
    b"data: [DONE]\n\n",
)


def create_app(pace: Callable[[], Awaitable[None]] | None = None) -> FastAPI:
    app = FastAPI()

    async def generate(chunks: int, pause: float) -> AsyncIterator[bytes]:
        yield OPENING
        for token in itertools.islice(itertools.cycle(TOKENS), chunks):
            yield token
            if pause:
                await asyncio.sleep(pause)
            elif pace is not None:
                await pace()
        for closing in CLOSING:
            yield closing

    @app.post(PATH)
    async def chat(request: Request) -> StreamingResponse:
        body = await request.json()
        stream = generate(body["max_tokens"], body.get("pause", 0))
        return StreamingResponse(stream, media_type="text/event-stream")

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    return app


def add_otel_and_prometheus(app: FastAPI, collector: str, *, lean: bool) -> Flush:
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
    from prometheus_fastapi_instrumentator import Instrumentator

    provider = TracerProvider()
    exporter = OTLPSpanExporter(f"{collector}/v1/traces")
    provider.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=65536))
    Instrumentator().instrument(app).expose(app)
    excluded: Any = ["send", "receive"] if lean else None
    FastAPIInstrumentor.instrument_app(app, tracer_provider=provider, exclude_spans=excluded)
    return provider.force_flush


def add_inferpulse(app: FastAPI, endpoint: str | None, companion: Any) -> Flush:
    import inferpulse

    export = inferpulse.ExportConfig(endpoint=endpoint)
    app.state.folder = folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    config = inferpulse.Config(
        admin_token="benchmark", export=export, state_dir=folder.name, companion=companion
    )
    pulse = inferpulse.instrument(app, config)

    def flush() -> None:
        link = pulse._get_runtime().link
        assert (link.process is None) == (companion == "thread")
        assert link.command("export", 60)
        if (session := link.thread_companion()) is not None:
            session.companion.history.save_now().result()

    return flush


class Timestamps:
    """For scale: the least that a middleware which watches each chunk can do."""

    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        stamps = []

        async def stamp(message: Any) -> None:
            stamps.append(time.monotonic())
            await send(message)

        await self._app(scope, receive, stamp)


def add_timestamps(app: FastAPI, collector: str) -> Flush:
    build = app.build_middleware_stack
    app.build_middleware_stack = lambda: Timestamps(build())
    return lambda: None


VARIANTS: dict[str, Callable[[FastAPI, str], Flush]] = {
    "bare": lambda app, collector: lambda: None,
    "timestamps alone": add_timestamps,
    "inferpulse": lambda app, collector: add_inferpulse(app, None, "process"),
    "inferpulse, traced": lambda app, collector: add_inferpulse(app, collector, "process"),
    "inferpulse, on a thread": lambda app, collector: add_inferpulse(app, None, "thread"),
    "lean peer": lambda app, collector: add_otel_and_prometheus(app, collector, lean=True),
    "default peer": lambda app, collector: add_otel_and_prometheus(app, collector, lean=False),
}


def wrapped_app() -> FastAPI:
    """For uvicorn; the settings come from the environment."""
    import inferpulse

    app = create_app()
    inferpulse.instrument(app)
    return app


async def call(app: FastAPI, chunks: int) -> None:
    messages = [{"role": "user", "content": "word " * 400}]
    body = {"model": "org/model-8b", "stream": True, "max_tokens": chunks, "messages": messages}
    unread = [{"type": "http.request", "body": json.dumps(body).encode()}]
    sent = 0

    async def receive() -> Any:
        return unread.pop() if unread else await asyncio.Future()

    async def send(message: Any) -> None:
        nonlocal sent
        sent += 1

    scope = {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": "1.1",
        "method": "POST",
        "scheme": "http",
        "path": PATH,
        "query_string": b"",
        "headers": [(b"host", b"localhost"), (b"content-type", b"application/json")],
    }
    await app(scope, receive, send)
    assert sent == chunks + 6
