"""With the compiled part, the app, the server and the timeline see what they see without it."""

import asyncio
import gc
import inspect
import sys
import weakref
from unittest import mock

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import inferpulse
from inferpulse.asgi import exchange
from inferpulse.asgi.compiled_send import CompiledSendWrapper
from inferpulse.asgi.send_wrapper import SendWrapper
from inferpulse.testing import ManualClock, capture_events
from tests.support.client import CHAT
from tests.support.frames import DONE, ROLE, STOP, TOKEN, sse

START = {
    "type": "http.response.start",
    "status": 200,
    "headers": [(b"content-type", b"text/event-stream")],
}
HEAD, _, TAIL = TOKEN.encode().partition(b"word")


def body(chunk, **fields):
    chunk = chunk.encode() if isinstance(chunk, str) else chunk
    return {"type": "http.response.body", "body": chunk, "more_body": True, **fields}


class Stream:
    """One request, whose app is `script(stream, send)` once a template has been learnt."""

    def __init__(self):
        self.clock, self.sent, self.client_left = ManualClock(), [], asyncio.Event()
        # What the server's `send` does with the next message.
        self.server_does = "return"

    def run(self, script, wrapper=CompiledSendWrapper):
        async def app(scope, receive, send):
            self.record = inferpulse.current_request()._record
            await send(dict(START))
            for chunk in (ROLE, TOKEN, TOKEN, TOKEN):
                self.clock.advance(2**-5)
                await send(body(chunk))
            del self.sent[:]
            await script(self, send)

        async def receive():
            await self.client_left.wait()
            return {"type": "http.disconnect"}

        config = inferpulse.Config(strict=True, app_health_path=None, history=False)
        middleware = inferpulse.Middleware(app, config, clock=self.clock)
        self.runtime = middleware.pulse._get_runtime()
        self.runtime.loop_watch.stop()  # `_wait` counts the loop's turns in its place
        scope = {"type": "http", "method": "POST", "path": CHAT, "headers": []}
        with (
            mock.patch.object(exchange, "SendWrapper", wrapper),
            capture_events(middleware.pulse) as self.events,
        ):
            asyncio.run(middleware(scope, receive, self._send))
        assert not self.runtime.errors.counts
        return self

    def _send(self, message):
        action, self.server_does = self.server_does, "return"
        if action == "raise at the call":
            raise ConnectionResetError
        sending = self._deliver(message, action)
        return asyncio.ensure_future(sending) if action == "give a future" else sending

    async def _deliver(self, message, action):
        if action == "hang":
            await asyncio.Event().wait()
        if action.startswith("wait"):
            await self._wait()
        if action.endswith("lose the client"):
            raise ConnectionResetError
        if action.endswith("fail"):
            raise RuntimeError
        self.sent.append(message)

    async def _wait(self):
        await asyncio.sleep(0)
        self.runtime.loop_watch.checks += 1
        self.clock.advance(0.5)
        self.sent.append((self.record.response.sending_since, self.record.http.client_blocked))


TEXTS = st.sampled_from([b"a", b"\\n", b"x" * 256, b"x" * 257, b"", b'"', b"\n\n", b"\r", b"\0"])
LOOKALIKES = st.builds(
    lambda at, byte: TOKEN.encode()[:at] + byte + TOKEN.encode()[at + 1 :],
    st.integers(0, len(TOKEN) - 1),
    st.sampled_from([b"x", b"\n", b""]),
)
HIDDEN_ENDINGS = [
    HEAD + b'a"}, "finish_reason": "stop"}, {"index": 1, "delta": {"content": "b' + TAIL,
    HEAD + b"a\n\ndata: [DONE]\n\n" + TAIL,
    HEAD + b"a\r\rdata: [DONE]\r\r" + TAIL,
]
OTHER_CHUNKS = [STOP, DONE, ": ping\n\n", sse({"error": {"message": "no"}}), *HIDDEN_ENDINGS]
MESSAGES = st.one_of(
    st.just(body(TOKEN)),
    TEXTS.map(lambda text: body(HEAD + text + TAIL)),
    LOOKALIKES.map(body),
    st.sampled_from(OTHER_CHUNKS).map(body),
    st.sampled_from(
        [
            body(bytearray(TOKEN.encode())),
            body(TOKEN, more_body=1),
            body(TOKEN, more_body=False),
            {"type": "http.response.body", "more_body": True},
            {"type": "http.response.debug"},
        ]
    ),
)
GAPS = st.sampled_from([*[2**-6] * 6, 2**-5, 2**-4, 1.5])
ACTIONS = st.sampled_from(
    [
        *["return"] * 12,
        *("wait", "wait", "give a future", "fail", "wait and fail", "the client leaves"),
        *("lose the client", "wait and lose the client", "raise at the call"),
    ]
)


def replay(steps, wrapper):
    async def script(stream, send):
        for gap, action, message in steps:
            stream.clock.advance(gap)
            stream.server_does = action
            if action == "the client leaves":
                stream.client_left.set()
                while stream.record.outcome is None:  # noqa: ASYNC110 - a turn of the loop
                    await asyncio.sleep(0)
            try:
                await send(message)
            except (OSError, RuntimeError) as error:
                stream.sent.append(type(error))

    stream = Stream().run(script, wrapper)
    events = [(event.kind, event.time, event.data) for event in stream.events if event.request_id]
    return stream.sent, events, stream.record.response


@settings(max_examples=150)
@given(st.lists(st.tuples(GAPS, ACTIONS, MESSAGES), max_size=12))
@example([(2**-6, "return", body(TOKEN))] * 100).via("progress falls due")
@example([(0, "return", body(TOKEN.replace(": null", ':"eos"')))]).via("only the tail differs")
def test_it_gives_the_same_messages_events_and_counts_as_python(steps):
    assert replay(steps, CompiledSendWrapper) == replay(steps, SendWrapper)


@pytest.mark.parametrize("chunk", HIDDEN_ENDINGS)
def test_an_ending_between_an_ordinary_head_and_tail_is_read(chunk):
    _, _, response = replay([(0, "return", body(chunk))], CompiledSendWrapper)
    assert response.ended or response.finish_reason == "stop"


def test_an_ordinary_chunk_runs_no_python_of_ours_and_keeps_no_reference():
    async def script(stream, send):
        message = body(TOKEN)
        watched = message, message["body"], send, stream.record
        before = [sys.getrefcount(one) for one in watched]
        with mock.patch.object(SendWrapper, "send", side_effect=AssertionError):
            for action in ("return", "give a future") * 50:
                stream.server_does = action
                await send(message)
        assert stream.sent == [message] * 100
        del stream.sent[:]
        assert [sys.getrefcount(one) for one in watched] == before

    assert Stream().run(script).record.response.chunks == 103


def test_it_can_be_used_as_a_coroutine_function():
    async def script(stream, send):
        assert inspect.iscoroutinefunction(send)
        await asyncio.create_task(send(body(TOKEN)))
        await asyncio.wait_for(send(message=body(TOKEN)), 60)
        stream.server_does = "wait"
        await asyncio.gather(send(body(TOKEN)), send(body(TOKEN)))
        with pytest.raises(TypeError):
            send()
        await (once := send(body(TOKEN)))
        with pytest.raises(RuntimeError, match="already awaited"):
            await once

    assert Stream().run(script).record.response.chunks == 8


def test_a_send_that_is_never_begun_is_neither_sent_nor_counted():
    async def script(stream, send):
        send(body(TOKEN)).close()
        (task := asyncio.create_task(send(body(TOKEN)))).cancel()
        await asyncio.wait([task])
        assert task.cancelled()

    stream = Stream().run(script)
    assert (stream.sent, stream.record.response.chunks) == ([], 3)


@pytest.mark.parametrize("how", ["cancel", "close"])
def test_a_send_that_is_given_up_while_it_waits_no_longer_blames_the_client(how):
    async def script(stream, send):
        stream.server_does, sending = "hang", send(body(TOKEN))
        if how == "cancel":
            task = asyncio.create_task(sending)
            await asyncio.sleep(0)
        else:
            sending.send(None)
        stream.clock.advance(0.5)
        assert stream.record.http.client_blocked
        if how == "cancel":
            task.cancel()
            await asyncio.wait([task])
        else:
            sending.close()
        stream.clock.advance(0.5)
        assert not stream.record.http.client_blocked
        assert stream.record.response.sending_since is None

    Stream().run(script)


def test_a_send_in_a_cycle_is_collected():
    class Chunk(dict):
        pass

    async def script(stream, send):
        message = Chunk(body(TOKEN))
        message["cycle"], stream.gone = send(message), weakref.ref(message)

    stream = Stream().run(script)
    gc.collect()
    assert stream.gone() is None
