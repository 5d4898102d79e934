"""Which rows go when the folder is full, and that no usage goes with them."""

import os
import time

from inferpulse.companion.store.query.selection import Search, Selection
from tests.history.saved import NOON, SavedHistory, answer, save, segments, timeline
from tests.support.frames import COMPLETION


def kept(state_dir, **wanted):
    return SavedHistory(state_dir).requests(Search(limit=1, **wanted))["matched"]


def requests_by(state_dir, *names):
    found = {}
    for run in SavedHistory(state_dir).usage(Selection(), *names)["nodes"]:
        for row in run["tenants"]:
            key = tuple(row[name] for name in names)
            found[key] = found.get(key, 0) + row["requests"]
    return found


def size_of(state_dir):
    return sum(path.stat().st_size for path in state_dir.glob("history/*"))


def test_a_flood_of_refused_requests_deletes_only_its_own(tmp_path):
    save(tmp_path, [timeline(NOON + n) for n in range(9000)], max_bytes=2**21)
    real = kept(tmp_path)
    junk = (timeline(outcome="rejected", client_id=os.urandom(60).hex()) for _ in range(9000))
    save(tmp_path, list(junk), max_bytes=2**21)
    assert kept(tmp_path, outcomes={"completed"}) == real < 9000
    assert (0 < kept(tmp_path, outcomes={"rejected"}) < 9000, size_of(tmp_path) <= 2**21) == (
        True,
        True,
    )
    assert requests_by(tmp_path, "outcome") == {("completed",): 9000}


def test_a_neighbours_smaller_limit_deletes_nothing_but_a_nodes_own_does(tmp_path):
    save(tmp_path, [timeline() for _ in range(6000)], name="a", max_bytes=2**23)
    save(tmp_path, [timeline() for _ in range(600)], name="b", max_bytes=2**18)
    assert kept(tmp_path, node="a") == 6000
    save(tmp_path, [timeline() for _ in range(600)], name="a", max_bytes=2**18)
    assert (kept(tmp_path) < 1200, requests_by(tmp_path, "node")) == (
        True,
        {("a",): 6600, ("b",): 600},
    )


def test_the_oldest_go_first_after_the_clock_has_stepped_back(tmp_path):
    save(tmp_path, [timeline(NOON + n, tenant="old") for n in range(4000)], max_bytes=2**20)
    for path in segments(tmp_path):
        os.utime(path, (time.time() + 3600,) * 2)
        path.rename(path.with_name(path.name.replace("requests-2", "requests-3")))
    save(tmp_path, [timeline(NOON - 9000 + n, tenant="new") for n in range(4000)], max_bytes=2**20)
    assert (kept(tmp_path, tenant="old"), kept(tmp_path, since=NOON - 6500)) == (0, 1500)


def test_old_totals_give_up_hours_and_days_but_no_tenant_model_or_month(tmp_path):
    rows = [
        timeline(NOON + n * 600, tenant=f"t{n % 40}", model=f"m{n % 3}", output_tokens=1)
        for n in range(12_000)
    ]
    save(tmp_path, rows, max_bytes=2**19)
    expected = {}
    for one in rows:
        key = one["tenant"], one["model"], time.strftime("%Y-%m", time.gmtime(one["received_at"]))
        expected[key] = expected.get(key, 0) + 1
    saved = SavedHistory(tmp_path)
    assert requests_by(tmp_path, "tenant", "model", "month") == expected
    assert "rounded" not in saved.usage(Selection(), "month")
    assert saved.usage(Selection(), "day")["rounded"]
    assert saved.summary(Selection())["expired"] == len(rows) - kept(tmp_path)


def test_damaged_totals_make_usage_partial_for_as_long_as_the_file_is_there(serve, tmp_path):
    save(tmp_path, [timeline(NOON + n) for n in range(2000)], max_bytes=2**18)
    (tmp_path / "history/totals.sqlite").write_bytes(b"noise" * 1000)
    for _ in range(2):
        node = serve(state_dir=tmp_path, history_max_bytes=2**18)
        for query in ({}, {"since": 0}, {"since": 0}):
            assert "totals.sqlite" in answer(node, "usage", **query)["problems"][0]
        node.close()
    (aside,) = tmp_path.glob("history/totals.sqlite.damaged-*")
    aside.unlink()
    assert "problems" not in answer(serve(state_dir=tmp_path), "usage")


def test_every_tenant_that_was_served_has_usage_of_its_own(serve):
    node = serve(tenant_from="header:x-team")
    for number in range(1003):
        last = node.post(request_headers={"x-team": f"t{number}"}, json=COMPLETION)
    node.ended(last)
    for query in ({}, {"since": "1h"}):
        assert [row["requests"] for row in answer(node, "usage", **query)["tenants"]] == [1] * 1003
        assert answer(node, "usage", tenant="t1002", **query)["tenants"][0]["input_tokens"] == 7
