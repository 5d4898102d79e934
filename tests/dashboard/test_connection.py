"""Reaching the node: the token, path prefixes, outages and restarts."""

import asyncio
import contextlib
import re
from urllib.parse import quote

import pytest
from fastapi import FastAPI
from playwright.sync_api import expect

import inferpulse
from inferpulse.companion.api.event_stream import MAX_STREAMS
from inferpulse.companion.events.bus import REPLAY_EVENTS
from tests.dashboard.driving import finish, hook
from tests.support.client import TOKEN
from tests.support.inside import companion_of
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


def test_another_page_of_the_app_in_the_same_tab_cannot_read_the_token(serve, dashboard):
    node = serve()
    board = dashboard(node)
    board.page.goto(f"{node.url}/health")
    assert TOKEN not in board.page.evaluate(
        """JSON.stringify([{...sessionStorage}, {...localStorage}, document.cookie, history.state,
        document.referrer, window.navigation?.entries().map((e) => [e.url, e.getState()])])"""
    )
    board.page.go_back()
    expect(board.status).to_have_text("accepting")


def test_without_the_right_token_it_asks_and_shows_no_data(serve, dashboard):
    node = serve()
    finish(node, "private")
    board = dashboard(node, fragment="")
    prompt = board.page.get_by_role("dialog", name="Admin token")
    for wrong, answer in [("令牌", "a header cannot carry"), ("wrong", "refused that token")]:
        board.enter_token(wrong)
        expect(prompt.get_by_role("alert")).to_contain_text(answer)
    expect(board.rows).to_have_count(0)
    board.enter_token()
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


def test_after_an_oom_and_a_kill_it_follows_the_restart_and_finds_who_was_struck(
    dashboard, tmp_path
):
    with ProcessServer(UVICORN, tmp_path, node_name="gpu-1").wait_until_ready() as first:
        board = dashboard(first)
        first.send_raw("bystander", stream=True, script=[hook("queued"), {"gate": "never"}])
        expect(board.row("bystander")).to_contain_text("queue")
        first.send_raw("culprit", before=[{"oom": "CUDA out of memory. Tried to allocate 2 GiB"}])
        expect(board.button("Ran out of GPU memory")).to_be_visible()
        first.admin.get("/pulse/summary").raise_for_status()  # which waits for history's write
    expect(board.status).to_have_text("unknown")
    expect(board.trouble).to_contain_text(re.compile("node gpu-1 as of .*, when it was degraded"))
    expect(board.page.locator("#reasons")).to_have_text(
        re.compile(r"out_of_memory As of [\d: -]+ UTC\S*: Memory ran out in the last minute\.$")
    )
    expect(board.button("Drain…")).to_be_disabled()

    second = ProcessServer(UVICORN, tmp_path, port=first.port, node_name="gpu-1")
    with second.wait_until_ready():
        finish(second, "afterwards")
        expect(board.row("afterwards")).to_contain_text("completed")
        expect(board.status).to_have_text("accepting")
        expect(board.trouble).to_be_hidden()
        expect(board.page.locator("#feed")).to_contain_text("reason=restarted")
        expect(board.changes.locator("p")).to_contain_text(
            ["Node gpu-1 restarted", "Ran out of GPU memory", "ended without stopping"]
        )
        expect(board.row("bystander")).to_contain_text("unfinished")
        board.choose("Which requests", "Unsuccessful")
        expect(board.rows).to_contain_text(["failed", "unfinished"])
        board.search("culprit")
        expect(board.details).to_contain_text("failed · out of memory")

        board.changes.get_by_role("link", name="unclean stop").click()
        expect(board.fact("Node")).to_have_text("gpu-1")
        expect(board.fact("KV use then")).to_have_text("unknown")
        expect(board.details.get_by_role("button", name="bystander")).to_contain_text("unfinished")

        board.button("Ran out of GPU memory").click()
        expect(board.details).to_contain_text("2 requests were in flight")
        board.details.get_by_role("button", name="bystander").click()
        expect(board.details).to_contain_text("request_queued")
        expect(board.details.locator(".pill")).to_have_text("unfinished")
        board.button("Back to the incident").click()
        expect(board.details.get_by_role("button", name="culprit")).to_be_visible()

        second.send_raw("last", stream=True, script=[{"gate": "never"}])
        second.reached("last", "request_admitted")
        second.terminate()
        expect(board.page.locator("#reasons")).to_contain_text("told to stop, and cannot resume")
        expect(board.button(re.compile("^(Resume|Drain…)$"))).to_have_count(0)


class SilentNetwork:
    """Answers to the routes in `lost` stop arriving, and their connections stay open."""

    def __init__(self, app):
        self.app, self.lost, self.held = app, set(), set()

    async def __call__(self, scope, receive, send):
        async def deliver(message):
            while scope.get("path") in self.lost:
                self.held.add(scope["path"])
                await asyncio.sleep(0.01)
            await send(message)

        await self.app(scope, receive, deliver)


def test_a_connection_that_dies_silently_gives_a_warning_with_the_age_of_the_data(dashboard):
    config = inferpulse.Config(admin_token=TOKEN, strict=True)
    network = SilentNetwork(inferpulse.Middleware(create_app(), config))
    with contextlib.closing(ThreadServer(network)) as node:
        board = dashboard(node, own_clock=True)
        clock = board.page.clock
        network.lost = {"/pulse/events"}
        finish(node, "unheard")
        clock.fast_forward(7_000)
        expect(board.trouble).to_contain_text(re.compile(r"not current.*data is \d+ s old", re.S))
        expect(board.status).to_have_text("accepting")

        network.lost = {"/pulse/events", "/pulse/state"}
        wait_until(lambda: "/pulse/state" in network.held)
        clock.fast_forward(3_500)
        expect(board.status).to_have_text("unknown")
        clock.fast_forward(300_000)
        expect(board.trouble).to_contain_text("The data is 5 min old")

        network.lost = set()
        expect(board.row("unheard")).to_contain_text("completed")
        expect(board.trouble).to_be_hidden()


def test_a_broken_stream_is_shown_and_resumed_and_only_a_loss_lists_again(serve, dashboard):
    node = serve()
    finish(node, "before")
    board = dashboard(node, own_clock=True)
    (session,) = companion_of(node.pulse).sessions.values()
    streams = session.queries.streams
    streams.close_all()
    expect(board.trouble).to_contain_text("event stream is interrupted")
    expect(board.status).to_have_text("accepting")
    finish(node, "meanwhile")
    streams.is_closing = False
    expect(board.row("meanwhile")).to_contain_text("completed")
    expect(board.trouble).to_be_hidden()
    expect(board.rows).to_have_count(2)
    assert len(board.listings) == 1

    streams.close_all()
    expect(board.trouble).to_be_visible()
    finish(node, "forgotten")
    for _ in range(REPLAY_EVENTS):
        node.pulse.emit("custom.noise")
    board.page.clock.fast_forward(10_000)  # the least time between two listings
    streams.is_closing = False
    expect(board.row("forgotten")).to_contain_text("completed")
    assert len(board.listings) == 2


def test_a_refused_stream_gives_the_nodes_own_reason(serve, dashboard):
    node = serve()
    for _ in range(MAX_STREAMS):
        node.resources.enter_context(node.admin.stream("GET", "/pulse/events"))
    wait_until(lambda: node.state()["events"]["subscribers"] >= MAX_STREAMS)
    board = dashboard(node, fragment=f"#token={TOKEN}")
    expect(board.trouble).to_contain_text(re.compile(r"\d+ event streams are open"))
    node.resources.close()
    expect(board.page.get_by_text("No requests yet")).to_be_visible()


def test_as_many_tabs_as_the_browser_has_connections_all_stay_live(serve, dashboard):
    node = serve()
    boards = [dashboard(node, viewport={"width": 400, "height": 200}, own_clock=True)]
    boards += [dashboard(node, beside=boards[0]) for _ in range(5)]
    finish(node, "seen")
    for board in boards:
        expect(board.row("seen")).to_contain_text("completed")
        expect(board.value("Completed")).to_have_text("1")
