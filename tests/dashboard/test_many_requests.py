"""More requests than the page or the node's memory holds."""

import re

import pytest
from playwright.sync_api import expect

from tests.dashboard.driving import finish
from tests.history.saved import save, timeline
from tests.support.frames import COMPLETION

pytestmark = pytest.mark.system("chromium")


def test_filters_find_what_is_under_twelve_thousand_others_also_after_a_restart(
    serve, dashboard, clock, tmp_path
):
    began, long_id = clock.unix() - 1800, "x" * 200
    lost = [{"cause": "other_prefill", "seconds": 7.0, "start_s": 0, "tenant": "batch"}]
    early = [
        timeline(began, client_id="slow", duration_s=40.0, tenant="chat", delays=lost * 2),
        timeline(began + 1, client_id="own", duration_s=9.0, tenant="batch", delays=lost),
        *(timeline(began + 2, client_id=f"bad-{n}", outcome="failed") for n in range(2)),
    ]
    save(tmp_path, [*early, *(timeline(began + 9 + n / 10) for n in range(12_000))])
    settings = {"clock": clock, "state_dir": tmp_path, "node_name": "gpu-1"}
    before = serve(**settings)
    finish(before, long_id)
    before.close()
    board = dashboard(node := serve(**settings))
    expect(board.value("Ended requests")).to_have_text("12,005")
    expect(board.card("Ended requests")).to_contain_text("2 unsuccessful")

    board.page.evaluate("location.hash = 'show=unsuccessful'")
    expect(board.rows).to_have_text([re.compile("bad-1"), re.compile("bad-0")])
    board.page.evaluate(f"location.hash = 'id={long_id}'")
    expect(board.rows).to_have_text([re.compile("xxxx")])
    board.page.evaluate("location.hash = 'order=slowest'")
    expect(board.rows.first).to_contain_text("slow")
    expect(board.count).to_have_text("the slowest 1,000 of 12,005")
    for _ in range(3):
        node.post(json=COMPLETION)
    expect(board.count).to_have_text("the slowest 1,000 of 12,008")

    table = board.page.locator("#tenants")
    expect(table.locator("th")).to_contain_text(["Cost others", "Lost to others"])
    for tenant, column in (("batch", "Cost others"), ("chat", "Lost to others")):
        board.page.evaluate(f"location.hash = 'tenant={tenant}'")
        expect(table.locator("tbody tr")).to_have_text([re.compile(rf"^{tenant}.*14\.0 s$")])
        expect(table.locator("th").last).to_have_text(column)
        expect(board.rows).to_have_count(1)
