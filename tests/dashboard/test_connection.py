"""Reaching the node: the token, path prefixes, outages and restarts."""

import re
from urllib.parse import quote

import pytest
from fastapi import FastAPI
from playwright.sync_api import expect

import inferpulse
from inferpulse.asgi.event_stream import MAX_STREAMS
from inferpulse.events.bus import REPLAY_EVENTS
from tests.dashboard.driving import finish, hook
from tests.support.client import TOKEN
from tests.support.scripted_app import create_app
from tests.support.servers import UVICORN, ProcessServer, ThreadServer
from tests.support.waiting import wait_until

pytestmark = pytest.mark.system("chromium")


def test_the_token_leaves_the_address_bar_and_survives_a_reload(serve, dashboard):
    token = "a+b/c=&d%"
    node = serve(admin_token=token)
    board = dashboard(node, path="/pulse", fragment=f"#token={quote(token)}")
    expect(board.status).to_have_text("accepting")
    assert board.page.url == f"{node.url}/pulse/"
    board.page.reload()
    expect(board.status).to_have_text("accepting")


def test_without_the_right_token_it_asks_and_shows_no_data(serve, dashboard):
    node = serve()
    finish(node, "private")
    board = dashboard(node, fragment="")
    prompt = board.page.get_by_role("dialog", name="Admin token")
    for wrong, answer in [("令牌", "a header cannot carry"), ("wrong", "refused that token")]:
        board.page.locator("#token").fill(wrong)
        board.page.keyboard.press("Enter")
        expect(prompt.get_by_role("alert")).to_contain_text(answer)
    expect(board.rows).to_have_count(0)
    board.page.locator("#token").fill(TOKEN)
    board.page.keyboard.press("Enter")
    expect(board.row("private")).to_be_visible()
    expect(prompt).to_be_hidden()


@pytest.mark.parametrize("how", ["moved", "mounted", "root_path"])
def test_it_works_under_any_prefix(serve, dashboard, how):
    config = inferpulse.Config(admin_token=TOKEN, strict=True)
    if how == "moved":
        node, prefix, path = serve(pulse_path="/ops/llm"), "", "/ops/llm"
    else:
        inner = inferpulse.Middleware(create_app(), config)
        if how == "mounted":
            outer = FastAPI()
            outer.mount("/llm", inner)
        else:

            async def outer(scope, receive, send):
                """As behind a proxy that strips the prefix, with the server told of it."""
                if scope["type"] == "http":
                    path = scope["path"].removeprefix("/llm")
                    scope = {**scope, "path": path, "root_path": "/llm"}
                await inner(scope, receive, send)

        node, prefix, path = ThreadServer(outer), "/llm", "/llm/pulse"
    try:
        board = dashboard(node, path=path)
        node.post(f"{prefix}/v1/completions", {"x-request-id": "found"})
        expect(board.row("found")).to_contain_text("completed")
        assert all(url.startswith(f"{node.url}{path}") for url in board.fetched)
    finally:
        if how != "moved":
            node.close()


def test_it_says_when_the_node_is_gone_and_finds_the_cause_after_a_restart(dashboard, tmp_path):
    with ProcessServer(UVICORN, tmp_path).wait_until_ready() as first:
        board = dashboard(first)
        first.send_raw("bystander", stream=True, script=[hook("queued"), {"gate": "never"}])
        expect(board.row("bystander")).to_contain_text("queue")
        first.send_raw("culprit", before=[{"raise": "CUDA out of memory. Tried to allocate 2 GiB"}])
        expect(board.page.get_by_role("button", name="Ran out of GPU memory")).to_be_visible()
    expect(board.status).to_have_text("unknown")
    expect(board.page.locator("#trouble")).to_contain_text("when it was degraded")
    expect(board.page.get_by_role("button", name="Drain…")).to_be_disabled()

    with ProcessServer(UVICORN, tmp_path, port=first.port).wait_until_ready() as second:
        finish(second, "afterwards")
        expect(board.row("afterwards")).to_contain_text("completed")
        expect(board.status).to_have_text("accepting")
        expect(board.page.locator("#trouble")).to_be_hidden()
        expect(board.row("bystander")).to_have_count(0)
        expect(board.page.locator("#feed")).to_contain_text("reason=restarted")
        expect(board.page.locator("#notices")).to_contain_text("previous_incident")

        board.page.get_by_role("button", name="1 incident").click()
        expect(board.details).to_contain_text("2 requests were in flight")
        board.details.get_by_role("button", name="bystander").click()
        expect(board.details).to_contain_text("request_queued")
        board.details.get_by_role("button", name="Back to the incident").click()
        expect(board.details.get_by_role("button", name="culprit")).to_be_visible()


def test_a_broken_stream_is_shown_and_resumed_and_only_a_loss_lists_again(serve, dashboard):
    node = serve()
    finish(node, "before")
    board = dashboard(node, own_clock=True)
    streams = node.app._inferpulse_middleware._serving.node.admin.streams
    streams.close_all()
    expect(board.page.locator("#trouble")).to_contain_text("event stream is interrupted")
    expect(board.status).to_have_text("accepting")
    finish(node, "meanwhile")
    streams.closing = False
    expect(board.row("meanwhile")).to_contain_text("completed")
    expect(board.page.locator("#trouble")).to_be_hidden()
    expect(board.rows).to_have_count(2)
    assert len(board.listings) == 1

    streams.close_all()
    expect(board.page.locator("#trouble")).to_be_visible()
    finish(node, "forgotten")
    for _ in range(REPLAY_EVENTS):
        node.pulse.emit("custom.noise")
    board.page.clock.fast_forward(10_000)  # the least time between two listings
    streams.closing = False
    expect(board.row("forgotten")).to_contain_text("completed")
    assert len(board.listings) == 2


def test_a_refused_stream_gives_the_nodes_own_reason(serve, dashboard):
    node = serve()
    for _ in range(MAX_STREAMS):
        node.resources.enter_context(node.admin.stream("GET", "/pulse/events"))
    wait_until(lambda: node.state()["events"]["subscribers"] >= MAX_STREAMS)
    board = dashboard(node, fragment=f"#token={TOKEN}")
    expect(board.page.locator("#trouble")).to_contain_text(
        re.compile(r"\d+ event streams are open")
    )
    node.resources.close()
    expect(board.page.get_by_text("No requests yet")).to_be_visible()
