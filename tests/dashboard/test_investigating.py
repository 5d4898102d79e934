"""What an operator does with links, the mouse and the keyboard, in each browser."""

import re

import pytest
from playwright.sync_api import expect

from tests.dashboard.driving import CALLERS_ID, GatedRequest, finish
from tests.steps.own_engine import OwnEngine
from tests.support.client import TOKEN
from tests.support.frames import DONE, STOP
from tests.support.inside import server_of

pytestmark = [
    pytest.mark.system("chromium", "firefox-esr"),
    pytest.mark.parametrize("browser", ["chromium", "firefox-esr"]),
]


def test_a_link_survives_the_token_prompt_a_reload_and_back(serve, dashboard, clock):
    node = serve(clock=clock, node_name="gpu 1")
    ours = finish(node, "a&b#c")["id"]
    GatedRequest(node, clock, "struck", [], [STOP, DONE])
    node.pulse.emit("device_lost", device="GPU-0", xid=79)
    board = dashboard(node, fragment="#request=a%26b%23c")
    board.enter_token()
    expect(board.fact(CALLERS_ID)).to_have_text("a&b#c")
    expect(board.fact("Received")).to_have_text("2027-01-15 13:30:00 UTC+5:30")
    expect(board.page.locator("#feed .when").first).to_contain_text("13:30:00 UTC+5:30")
    expect(board.page).to_have_title("unavailable · gpu 1 · inferpulse")
    assert board.address == f"{node.url}/pulse/#request={ours}&node=gpu+1"

    board.button("1 incident").click()
    expect(board.details).to_contain_text("fell off the bus")
    incident = board.address
    board.page.reload()
    expect(board.details).to_contain_text("fell off the bus")
    board.page.evaluate("history.back()")
    expect(board.details).to_contain_text(ours)

    board.page.evaluate("link => location.href = link", f"{incident}&token={TOKEN}")
    expect(board.details).to_contain_text("fell off the bus")
    assert board.address == incident


def test_a_delay_is_drawn_where_it_was_and_leads_to_its_culprit(serve, dashboard, clock):
    engine = OwnEngine(serve, clock, tenants={"chat": {"first_token_target": 0.5}})
    stream = engine.send(tenant="chat", name="stream")
    engine.step(60)
    long = engine.send(28_000, 1, "batch", name="long")
    engine.send(output=2, tenant="chat", name="late")
    engine.run_until_done(long)
    engine.step(20)
    engine.finish()
    timeline = engine.timeline(stream)
    delay, total = timeline["delays"][0], timeline["duration_s"]
    board = dashboard(engine.node)

    board.row("stream").locator(".state").click()
    for whole, mark in [
        (board.details.locator(".track"), board.details.locator(".caused")),
        (
            board.row("stream").locator("[data-phase=whole]").last,
            board.row("stream").locator(".caused"),
        ),
    ]:
        track, bar = whole.bounding_box(), mark.bounding_box()
        drawn = (bar["x"] - track["x"]) / track["width"], bar["width"] / track["width"]
        assert drawn == pytest.approx(
            (delay["start_s"] / total, delay["seconds"] / total), abs=0.02
        )
    board.details.get_by_role("link", name=long.id).press("Enter")
    expect(board.fact(CALLERS_ID)).to_have_text("long")
    board.page.keyboard.press("Escape")
    expect(board.details.get_by_role("link", name=long.id)).to_be_focused()
    board.row("stream").locator(".caused").click()
    expect(board.fact(CALLERS_ID)).to_have_text("long")

    tenants = board.page.locator("#tenants tbody tr")
    expect(tenants.filter(has_text="batch")).to_contain_text("28,000")
    expect(tenants.filter(has_text="chat")).to_contain_text("50% of 2other prefill (1)")
    expect(board.value("Attainment")).to_have_text("50%")
    expect(board.page.locator("#lost-time")).to_contain_text(f"{long.id}batch")
    tenants.get_by_role("link", name="batch").click()
    expect(board.rows).to_have_text([re.compile("long")])
    expect(tenants).to_have_count(1)


def test_any_id_is_copied_whole_and_works_in_every_filter(serve, dashboard):
    node = serve()
    twice = "a-long-id-" * 10
    first = finish(node, twice, status=500, json={})["id"]
    second = finish(node, twice)["id"]
    finish(node, "unrelated", json={})
    board = dashboard(node)
    feed, keyboard = board.page.locator("#feed"), board.page.keyboard
    board.search(twice)
    expect(board.details.locator(".attempts li")).to_have_text(
        [re.compile(f"{second}.*completed"), re.compile(f"{first}.*failed")]
    )
    expect(feed.get_by_role("button", name=first)).to_be_visible()

    ids = {
        "the response": [second],
        "the caller": [second, first],
        "the id": [second],
    }
    for name, found in ids.items():
        board.details.get_by_role("button", name=f"Copy {name}").click()
        expect(board.page.locator("#copied")).to_contain_text("Copied")
        for field in ("Filter requests", "Filter events"):
            board.page.get_by_label(field).select_text()
            keyboard.press("Control+v")
        expect(board.page.get_by_label("Filter events")).to_have_value(
            re.compile(f"^({twice}|chatcmpl-1|{second})$")
        )
        expect(board.rows.locator(".id")).to_have_text(found)
        received = feed.get_by_role("listitem").filter(has_text="request_received")
        expect(received.locator(".ids")).to_have_text(found)
        # Over plain HTTP, as on most nodes, a page has no clipboard API.
        board.page.evaluate("delete Navigator.prototype.clipboard")

    board.details.get_by_role("link", name=first).click()
    expect(board.details.locator(".explanation")).to_contain_text("Failed")


def test_escape_closes_things_in_order_and_the_focus_returns(serve, dashboard, clock):
    node = serve(clock=clock)
    GatedRequest(node, clock, "struck", [], [STOP, DONE])
    node.pulse.emit("out_of_memory_condition", pool="host")
    clock.advance(1)
    newer = finish(node, "newer")["id"]
    board = dashboard(node)
    keyboard, rows = board.page.keyboard, board.page.get_by_role("listbox")
    body, title = board.page.locator("#details-body"), board.page.locator("#details-title")

    rows.press("Home")
    keyboard.press("Enter")
    expect(body).to_contain_text(newer)
    expect(body).to_be_focused()
    keyboard.press("Escape")
    expect(rows).to_be_focused()

    keyboard.press("/")
    keyboard.type("struck\n")
    expect(body).to_contain_text("in flight")
    keyboard.press("Tab")
    clock.advance(6)
    expect(board.fact("So far")).to_have_text("7.00 s")
    expect(body.get_by_role("button", name="Copy the id")).to_be_focused()
    keyboard.press("Escape")
    expect(board.page.get_by_label("Find a request by id")).to_be_focused()

    entry = board.page.locator("#incidents").get_by_role("button")
    entry.press("Enter")
    body.get_by_role("button", name="struck").press("Enter")
    expect(title).to_have_text("Request")
    board.button("Drain…").press("Enter")
    expect(board.button("Cancel")).to_be_focused()
    keyboard.press("Escape")
    expect(board.page.get_by_role("dialog")).to_be_hidden()
    expect(board.button("Drain…")).to_be_focused()
    expect(title).to_have_text("Request")
    keyboard.press("Escape")
    expect(body.get_by_role("button", name="struck")).to_be_focused()
    keyboard.press("Escape")
    expect(title).to_have_text("Details")
    expect(entry).to_be_focused()


def test_drain_asks_first_and_a_double_click_is_one_action(serve, dashboard):
    node = serve(node_name="gpu-1")
    board = dashboard(node)
    dialog = board.page.get_by_role("dialog", name="Drain node gpu-1?")
    board.button("Drain…").press("Enter")
    board.page.keyboard.press("Enter")  # the focus starts on Cancel
    expect(dialog).to_be_hidden()
    assert node.health() == (200, "accepting", [])

    board.button("Drain…").click()
    dialog.get_by_role("button", name="Drain").click()
    expect(board.button("Resume")).to_be_focused()
    assert node.health() == (503, "draining", ["draining"])

    # A second click lands just as Drain takes the button's place, or later as part of a double one.
    drain = board.page.locator("#drain")
    drain.evaluate("it => it.addEventListener('focus', () => it.click(), {once: true})")
    board.button("Resume").click()
    expect(drain).to_be_focused()
    expect(drain).to_be_enabled()
    drain.evaluate("it => it.dispatchEvent(new MouseEvent('click', {detail: 2}))")
    assert not dialog.is_visible()
    assert node.health() == (200, "accepting", [])
    assert sum(url.endswith("/drain") for url in board.fetched) == 2


def test_an_engine_that_is_watched_alone_offers_no_drain(serve, dashboard):
    node = serve()
    board = dashboard(node)
    expect(board.page.locator("#drain")).to_be_visible()
    server_of(node.pulse).engine.describe(front_end="unseen")
    expect(board.page.locator("#drain")).to_be_hidden()
