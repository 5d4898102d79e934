"""Trends, the time range, and what the page says when history is off or broken."""

import re

import pytest
from playwright.sync_api import expect

from tests.dashboard.driving import GatedRequest, finish, hook
from tests.history.saved import save_format_1_incident
from tests.support.frames import DONE, STOP, TOKEN

pytestmark = pytest.mark.system("chromium")


def answer(node, clock, name, first_token_s, token_s):
    """Eleven tokens."""
    last = [hook("tokens", n=10), TOKEN, hook("finished", reason="stop"), STOP, DONE]
    request = GatedRequest(node, clock, name, [hook("queued")], [hook("tokens"), TOKEN], last)
    request.advance_stage(after=first_token_s)
    request.advance_stage(after=10 * token_s)


def heights(card):
    """Of the points of the median's line, as shares of the plot."""
    steps = card.locator("path.line").get_attribute("d")
    return [1 - float(y) / 1000 for y in re.findall(r"[ML]\S+ ([\d.]+)", steps)]


def test_the_trend_shows_a_slowdown_beside_an_outlier_and_a_range_narrows_the_page(
    serve, dashboard, clock
):
    node = serve(clock=clock)
    began = clock.unix()
    for minute, seconds in enumerate([0.1, 0.1, 25, 0.2, 0.2, 0.2, 0.4, 0.4, 0.4, 0.4, 0.4, 0.4]):
        clock.advance(began + 60 * minute - clock.unix())
        answer(node, clock, f"minute-{minute}", seconds, seconds / 10)
    board = dashboard(node)
    expect(board.value("First-token time")).to_have_text("p50 400 ms")
    expect(board.value("Time per token")).to_have_text("p50 40 ms")
    expect(board.card("First-token time")).to_contain_text("p90 400 ms · p99 25.0 s")
    expect(board.value("Ended requests")).to_have_text("12")
    early, middle, late, _ = sorted(set(heights(board.card("First-token time"))))
    assert min(middle - early, late - middle) > 0.08  # on a linear scale it would be 0.004

    board.choose("Time range", "Between…")
    board.page.get_by_label("From", exact=True).fill("2027-01-15T13:32:30")
    board.page.get_by_label("Until").fill("2027-01-15T13:34:30")
    board.button("Apply").click()
    expect(board.rows).to_have_text([re.compile("minute-4"), re.compile("minute-3")])
    expect(board.value("First-token time")).to_have_text("p50 200 ms")
    assert board.address.endswith("#since=2027-01-15T08:02:30Z&until=2027-01-15T08:04:30Z")
    expect(board.page.locator("#tenants tbody td")).to_contain_text(["none", "2", "22"])

    area = board.card("Total time").locator(".area").bounding_box()
    board.page.mouse.move(area["x"] + area["width"] * 0.6, area["y"] + 20)
    board.page.mouse.down()
    board.page.mouse.move(area["x"] + area["width"] * 0.9, area["y"] + 20)
    board.page.mouse.up()
    expect(board.rows).to_have_text([re.compile("minute-4")])

    board.page.evaluate("location.hash = 'since=yesterday'")
    expect(board.page.locator("#range-error")).to_contain_text("“yesterday” is not ISO 8601")
    expect(board.rows).to_have_count(0)
    board.page.evaluate("location.hash = 'since=90s'")
    expect(board.rows).to_have_text([re.compile("minute-11"), re.compile("minute-10")])
    finish(node, "live")
    expect(board.rows).to_have_count(3)


def test_another_nodes_ended_run_is_named_and_a_damaged_file_is_reported(
    serve, dashboard, tmp_path
):
    earlier = serve(node_name="old-pod", state_dir=tmp_path)
    finish(earlier, "theirs")
    earlier.close()
    (segment,) = (
        path for path in (tmp_path / "history").iterdir() if b"theirs" in path.read_bytes()
    )
    node = serve(node_name="new-pod", state_dir=tmp_path)
    finish(node, "ours")
    board = dashboard(node)
    expect(board.row("theirs")).to_contain_text("on old-pod")
    expect(board.page.locator("#range-note")).to_contain_text("Includes ended runs of old-pod")
    board.choose("Whose runs", "new-pod")
    expect(board.rows).to_have_text([re.compile("ours")])
    expect(board.value("Ended requests")).to_have_text("1")

    segment.write_bytes(b"not a database" * 1000)
    board.choose("Time range", "All history")
    expect(board.page.get_by_label("Problems with history")).to_contain_text(segment.name)


def test_it_says_when_history_cannot_be_written(serve, dashboard, tmp_path):
    (tmp_path / "history").write_text("in the folder's way")
    node = serve(state_dir=tmp_path)
    finish(node, "in memory")
    board = dashboard(node)
    problems = board.page.get_by_label("Problems with history")
    expect(problems).to_contain_text("History is not being written")
    expect(problems).to_contain_text(str(tmp_path / "history"))
    expect(board.row("in memory")).to_be_visible()


def test_with_history_off_usage_comes_from_memory_and_an_old_incident_opens(
    serve, dashboard, tmp_path
):
    incident = save_format_1_incident(tmp_path)
    node = serve(
        history=False, state_dir=tmp_path, tenant_from="header:x-team", first_token_target=60
    )
    node.ended(node.post(request_headers={"x-team": "chat"}, stream=True))
    board = dashboard(node)
    expect(board.page.locator("#range-note")).to_contain_text("History is off")
    expect(board.page.locator("#tenants tbody td")).to_have_text(
        ["chat", "1", "0", "7", "3", "100% of 1"]
    )
    expect(board.page.locator("#trends")).to_be_hidden()

    board.search(incident["id"])
    board.details.get_by_role("button", name=incident["requests"][0]["id"]).click()
    expect(board.details).to_contain_text(incident["requests"][0]["explanation"])
