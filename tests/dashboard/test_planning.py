"""Attainment by load, and the starts of runs on the trends."""

import re

import pytest
from playwright.sync_api import expect

from tests.planning.own_engine import arrivals, play, start
from tests.support.waiting import wait_until

pytestmark = pytest.mark.system("chromium")


def test_the_load_is_marked_on_its_curve_and_each_run_on_the_trends(serve, clock, dashboard):
    first = start(serve, clock, 8, first_token_target=0.3)
    play(first, arrivals(5, 5))
    first.node.close()
    clock.advance(30)
    engine = start(serve, clock, 2, first_token_target=0.3)
    play(engine, arrivals(9, 50))
    clock.advance(1)
    forecast = wait_until(lambda: engine.node.state()["forecast"], 120)
    clock.advance(1)
    load = engine.node.state()["capacity"]["load"]

    board = dashboard(engine.node)
    curve = board.card("Attainment by load")
    expect(curve.locator(".value")).to_have_text(re.compile(rf"{load * 100 // 10:.0f}\d% load"))
    expect(curve.locator(".mark")).to_have_text("now")
    expect(curve.locator(".note")).to_have_text(forecast["advice"])
    curve.get_by_role("group").press("Home")
    expect(curve.locator(".note")).to_contain_text("% load · 100%")
    last_start = board.card("Ended requests").locator(".mark").last
    expect(last_start).to_have_attribute("title", re.compile(r"It changed batch_slots\.$"))
