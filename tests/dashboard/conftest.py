import pytest
from playwright.sync_api import expect, sync_playwright

from tests.dashboard.driving import Dashboard, launch_chromium


# Playwright keeps an event loop running on this thread, so it must not outlive these tests.
@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = launch_chromium(playwright)
        yield browser
        browser.close()


@pytest.fixture
def dashboard(browser, serve):
    """Opens a node's dashboard. The test fails on a script error or a breach of the policy."""
    opened = []

    def open_dashboard(node, *, path="/pulse/", fragment=None, own_clock=False, **options):
        context = browser.new_context(**{"viewport": {"width": 1400, "height": 1000}, **options})
        if own_clock:
            context.clock.install()
        opened.append(Dashboard(context.new_page(), node))
        opened[-1].visit(path, fragment)
        return opened[-1]

    yield open_dashboard
    for one in opened:
        one.page.context.close()
        assert one.errors == []
        assert all(url.startswith(f"{one.node.url}/") for url in one.fetched)
