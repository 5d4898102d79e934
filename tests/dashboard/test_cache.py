"""The prefix cache's panel, its part in a request's details, and sessions."""

import re

import pytest
from playwright.sync_api import expect

from tests.dashboard.caching_engine import CachingEngine
from tests.dashboard.driving import finish
from tests.support.prompts import conversation

pytestmark = pytest.mark.system("chromium")

BATCH = "<i>batch</i>"
SESSION = "<b>a&token=b</b> #é"


@pytest.fixture
def engine(serve, clock):
    """An agent's conversation is pushed out by a batch job, and then gets a system prompt."""
    engine = CachingEngine(serve, clock, tenants={"agent": {"first_token_target": 0.5}})
    engine.ask("first", "agent", conversation("a", 1, each=320), session_id=SESSION)
    engine.ask("flood", BATCH, conversation("b", 1, each=4000))
    engine.ask("evicted", "agent", conversation("a", 2, each=320), session_id=SESSION)
    changed = conversation("a", 3, each=320, system="It is noon.")
    engine.ask("changed", "agent", changed, session_id=SESSION)
    return engine


def took(engine, name, kind):
    return f"{engine.node.timeline(name)['cache']['seconds'][kind] * 1000:.0f} ms"


def test_the_panel_says_who_evicted_whom_and_what_size_would_do(engine, dashboard):
    engine.ask("unreported", "quiet", conversation("q", 1), unreported=True)
    board = dashboard(engine.node)
    panel, keyboard = board.page.locator("#cache"), board.page.keyboard
    tenants = panel.get_by_role("group", name="Prompt tokens by tenant").locator("tbody tr")
    expect(tenants.last.get_by_role("cell")).to_have_text(
        ["agent", "3%", "", "96", "1,603", "224", "960", "0"]
    )
    evictions = panel.get_by_role("region", name="Who evicted whom")
    cells = [BATCH, "agent", "224", took(engine, "evicted", "evicted"), "1"]
    expect(evictions.get_by_role("cell")).to_have_text(cells)
    expect(panel.get_by_role("region", name="What changed")).to_contain_text("the system prompt")
    expect(panel).to_contain_text("leaves out 1 request whose use of the cache is not known")
    expect(board.card("Hit ratio over time").locator(".key span")).to_have_text([BATCH, "agent"])

    curve = board.card("Estimated hit ratio")
    expect(curve.locator(".note")).to_contain_text("1.5\N{MULTIPLICATION SIGN} the cache would be")
    expect(curve.locator(".mark")).to_have_text("now: 4,096 tokens")
    curve.get_by_role("group").press("Home")
    for _ in range(4):
        keyboard.press("ArrowRight")
    expect(curve.locator(".note")).to_contain_text("4,096 tokens · 1%")
    cursor, mark = (curve.locator(name).bounding_box() for name in (".cursor", ".mark"))
    assert cursor["x"] == pytest.approx(mark["x"], abs=1)

    evictions.get_by_role("link", name=BATCH).press("Enter")
    expect(tenants).to_have_text([re.compile(BATCH)])
    board.choose("Tenant", "All tenants")
    board.page.locator("#tenants").get_by_role("link", name="quiet").click()
    expect(board.page.locator("#no-cache")).to_contain_text("is not known")
    expect(tenants.first).to_be_hidden()


def test_a_request_explains_its_misses_and_leads_to_its_sessions_turns(engine, dashboard):
    board = dashboard(engine.node)
    counts = board.details.locator(".prompt-cache li")
    expect(board.page.locator("#legend").get_by_text("a cache eviction")).to_be_visible()
    board.search("evicted")
    lost = took(engine, "evicted", "evicted")
    expect(counts).to_have_text(
        [
            "96 reused",
            f"640 new · took {took(engine, 'evicted', 'new')}",
            f"224 evicted 5.00 s earlier by tenant {BATCH} · took {lost}",
        ]
    )
    lane = board.details.locator(".delays li", has=board.page.locator(".evicted"))
    expect(lane).to_have_text(f"{lost} to a cache eviction · pushed out by tenant {BATCH}")

    board.search("changed")
    expect(counts.last).to_contain_text("960 changed at the system prompt · took")
    expect(board.fact("Targets")).to_have_text("missed · prompt changed")
    expect(board.details).to_contain_text("Keep the start")
    since = engine.node.timeline("changed")["received_at"] - 0.5
    board.page.evaluate(f"location.hash += '&since={since}'")
    expect(board.page.locator("#lost-time")).to_contain_text("Keep the start")

    turns = [re.compile(name) for name in ("changed", "evicted", "first")]
    board.fact("Session").get_by_role("link").press("Enter")
    expect(board.rows).to_have_text(turns)
    board.page.reload()
    expect(board.page.get_by_label("Filter by session")).to_have_value(SESSION)
    expect(board.rows).to_have_text(turns)
    engine.ask("next", "agent", conversation("a", 4), session_id=SESSION)
    engine.ask("apart", "agent", conversation("c", 1), session_id="another")
    expect(board.rows).to_have_text([re.compile("next"), *turns])
    board.page.get_by_label("Filter by session").fill("another")
    expect(board.rows).to_have_text([re.compile("apart")])


def test_an_unknown_curve_and_tenants_that_are_not_drawn_are_admitted(serve, clock, dashboard):
    engine = CachingEngine(serve, clock, kind="other_policy")
    for number in range(5):
        engine.ask(f"turn-{number}", f"team-{number}", conversation(number, 1))
    board = dashboard(engine.node)
    expect(board.card("Hit ratio over time")).to_contain_text("The 4 largest of 5 tenants")
    expect(board.value("Estimated hit ratio")).to_have_text("unknown")
    expect(board.card("Estimated hit ratio")).to_contain_text("Not known for this cache")


def test_a_node_that_reports_no_cache_has_no_panel_and_is_not_asked(serve, dashboard):
    node = serve()
    finish(node, "plain")
    board = dashboard(node)
    expect(board.value("Ended requests")).to_have_text("1")
    expect(board.page.locator("#cache")).to_be_hidden()
    expect(board.page.locator("#legend").get_by_text("a cache eviction")).to_be_hidden()
    assert not [url for url in board.fetched if "/pulse/cache" in url]
