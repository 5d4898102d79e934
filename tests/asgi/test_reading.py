"""Whoever happens to be in `receive`, the app and we both hear what we must."""

import asyncio

import pytest

import inferpulse
from tests.support.client import CHAT, TOKEN, ending
from tests.support.waiting import wait_until

START = {"type": "http.response.start", "status": 200}


def only_for_chat(handler):
    async def app(scope, receive, send):
        if scope.get("path") == CHAT:
            await handler(receive, send)
        elif scope["type"] == "http":
            await send({**START, "status": 404})
            await send({"type": "http.response.body"})

    return app


def test_a_cut_off_wakes_every_task_in_receive_and_leaves_none_cancelled(serve, clock):
    heard = []

    async def listen(receive):
        message = await receive()
        heard.append((message["type"], asyncio.current_task().cancelling()))

    async def handler(receive, send):
        await receive()
        second = asyncio.create_task(listen(receive))
        heard.append("waiting")
        await listen(receive)
        await second

    node = serve(only_for_chat(handler), clock=clock, request_timeout=5)
    connection = node.send_raw("cut")
    wait_until(lambda: heard)
    clock.advance(5)
    wait_until(lambda: len(heard) == 3)
    assert heard[1:] == [("http.disconnect", 0)] * 2
    assert connection.recv(100).startswith(b"HTTP/1.1 504")


def test_an_apps_own_timeout_on_receive_still_fires_and_a_later_leaving_is_seen(serve):
    timed_out = []

    async def handler(receive, send):
        await receive()
        try:
            async with asyncio.timeout(0.01):
                await receive()
        except TimeoutError:
            timed_out.append(True)
        await asyncio.Event().wait()

    node = serve(only_for_chat(handler))
    connection = node.send_raw("left")
    wait_until(lambda: timed_out)
    connection.close()
    assert ending(node.ended("left")) == ("cancelled", "client_disconnected")


@pytest.mark.parametrize("app_listens", [True, False])
def test_a_server_that_cancels_by_raising_from_receive_has_not_failed_the_request(
    serve, app_listens
):
    """As Ray Serve does, now and then, when a client leaves."""

    async def handler(receive, send):
        await receive()
        while not (app_listens or inferpulse.current_request().cancelled):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        await receive()

    class Cancelling(inferpulse.Middleware):
        async def __call__(self, scope, receive, send):
            async def raise_on_leaving():
                if (message := await receive())["type"] == "http.disconnect":
                    raise RuntimeError("task cancelled")
                return message

            await super().__call__(scope, raise_on_leaving, send)

    node = serve(Cancelling(only_for_chat(handler), inferpulse.Config(admin_token=TOKEN)))
    connection = node.send_raw("left")
    node.reached("left", "request_admitted")
    connection.close()
    assert ending(node.ended("left")) == ("cancelled", "server_cancelled")
