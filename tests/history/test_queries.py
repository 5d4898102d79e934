import asyncio
import socket

import pytest

from inferpulse.companion.api.saved import SavedRequests
from inferpulse.companion.store.query.selection import Search, Selection
from inferpulse.companion.store.query.summing import SUMMED_AT_ONCE
from inferpulse.parsing.times import parse_time
from tests.history.saved import NOON, SavedHistory, answer, callers, listed, save, timeline
from tests.support.client import kinds
from tests.support.frames import COMPLETION


def test_filters_and_order_span_memory_and_history_and_count_each_request_once(serve, tmp_path):
    earlier = [
        timeline(NOON, client_id="twice", outcome="failed", reason="exception", tenant="a"),
        timeline(NOON + 60, client_id="slow", duration_s=90.0, tenant="b", model="large"),
        timeline(NOON + 120, client_id="late", tenant="a"),
    ]
    node_id = save(tmp_path, earlier)
    node = serve(state_dir=tmp_path, tenant_from="header:x-team")
    again = node.ended(node.post(request_headers={"x-request-id": "twice", "x-team": "a"}))
    for query, expected in {
        "": ["twice", "late", "slow", "twice"],
        "since=2026-03-01": ["twice", "late", "slow", "twice"],
        "since=2026-03-01T12:01Z&until=2026-03-01T13:02+01:00": ["slow"],
        f"until={NOON + 61}": ["slow", "twice"],
        "since=1h": ["twice"],
        "tenant=a&outcome=completed": ["twice", "late"],
        "outcome=failed,cancelled": ["twice"],
        "model=large": ["slow"],
        "min_duration=1m": ["slow"],
        "any_id=twice": ["twice", "twice"],
        "client_id=twice": ["twice", "twice"],
        f"any_id={earlier[2]['response_id']}": ["late"],
        f"id={earlier[1]['id']},{again['id']}": ["twice", "slow"],
        f"node={node_id}": ["late", "slow", "twice"],
        "tenant=a' OR 1=1 --": [],
    }.items():
        found = node.admin.get(f"/pulse/requests?{query}").json()
        assert (callers(found), found["matched"]) == (expected, len(expected)), query
    slowest = listed(node, sort="slowest", limit=1)
    assert (callers(slowest), slowest["matched"]) == (["slow"], 4)
    assert node.timeline("twice")["id"] == again["id"]


def test_a_request_that_a_flood_pushed_out_of_memory_is_found_at_once(serve):
    node = serve(drain_notice=0)
    node.admin.post("/pulse/drain")
    refused = [node.post() for _ in range(260)]
    assert node.timeline(refused[0])["reason"] == "draining"
    assert listed(node, outcome="rejected", since="1h")["matched"] == 260
    assert answer(node, "usage", since="1h") == {"tenants": []}


def test_a_request_that_ends_during_its_own_lookup_still_has_its_events(serve, monkeypatch):
    node, find_saved = serve(), SavedRequests.find

    async def find_after_a_request(history, any_id):
        monkeypatch.setattr(SavedRequests, "find", find_saved)
        await asyncio.to_thread(node.post, request_headers={"x-request-id": any_id}, stream=True)
        await asyncio.to_thread(node.events.wait_for, "request_completed")
        return await find_saved(history, any_id)

    monkeypatch.setattr(SavedRequests, "find", find_after_a_request)
    assert kinds(node.timeline("late"))[-1] == "request_completed"


def test_the_summed_rows_and_the_newest_give_the_same_answers(tmp_path):
    count = SUMMED_AT_ONCE + 1500
    rows = [
        timeline(NOON + n * 0.7, tenant=f"t{n % 3}", output_tokens=n, duration_s=n * 7 % 1000)
        for n in range(count)
    ]
    save(tmp_path, rows)
    saved = SavedHistory(tmp_path)
    for one in rows[::97]:
        assert {saved.find(one[n])["id"] for n in ("id", "client_id", "response_id")} == {one["id"]}
    for since, until in ((0, 1e6), (10.1, 20), (61, 3599.5), (120, 180), (3300, 3800)):
        wanted = [
            r for r in rows if since <= r["received_at"] - NOON < until and r["tenant"] == "t1"
        ]
        times = {"since": NOON + since, "until": NOON + until, "tenant": "t1"}
        ((usage,),) = [node["tenants"] for node in saved.usage(Selection(**times))["nodes"]]
        assert (usage["requests"], usage["gpu_seconds"]) == (len(wanted), None)
        assert usage["output_tokens"] == sum(one["output_tokens"] for one in wanted)
        found = saved.requests(Search(**times, limit=3, slowest_first=True))
        longest = sorted((one["duration_s"] for one in wanted), reverse=True)[:3]
        assert [one["duration_s"] for one in found["requests"]] == longest
        assert found["matched"] == len(wanted)


def test_a_trend_has_each_intervals_outcomes_and_percentiles(serve, tmp_path):
    fast = [timeline(NOON + n / 10, ttft_s=(n + 1) / 100, met_targets=True) for n in range(100)]
    slow = [timeline(NOON + 60, ttft_s=5.0, met_targets=False) for _ in range(300)]
    save(tmp_path, [*fast, *slow, timeline(NOON + 61, outcome="failed", ttft_s=99.0)])
    node = serve(state_dir=tmp_path)
    trend = answer(node, "trend", since=NOON, until=NOON + 3000)
    assert (trend["interval_s"], trend["sampled"], trend["oldest_at"]) == (30, False, NOON)
    first, empty, last = trend["points"][:3]
    assert (first["met"], first["ttft_s"]) == (100, {"p50": 0.5, "p90": 0.9, "p99": 0.99})
    assert (empty["requests"], empty["ttft_s"], first["time_per_output_token_s"]) == (0, None, None)
    assert (last["requests"], last["unsuccessful"], last["missed"]) == (301, 1, 300)
    assert last["ttft_s"]["p99"] == 5.0


@pytest.mark.parametrize(
    "text",
    [
        *("2026-03-01T12:00:00Z", "2026-03-01 12:00", "2026-03-01t12:00:00.000z", "1772366400"),
        *("2026-03-01T13:00+01:00", "2026-03-01T13:00 01:00", "2026-03-01 12:00:00 UTC"),
        *("20260301T120000Z", " '1772366400.0' ", "2h", "120m", "-2h", "2H ago", "1h60m"),
    ],
)
def test_a_time_as_people_type_it(text):
    assert parse_time(text, NOON + 7200) == NOON


def test_a_bad_range_names_the_cause(serve):
    node = serve()
    for query, cause in {
        "since=yesterday": "ISO 8601",
        "until=1772366400000": "milliseconds",
        "since=2026-02-30": "ISO 8601",
        "since=1h&until=2h": "since is after until",
        "sinse=1h": "Did you mean since?",
    }.items():
        for route in ("requests", "usage", "summary", "trend"):
            response = node.admin.get(f"/pulse/{route}?{query}")
            assert (response.status_code, cause in response.text) == (400, True), (route, query)
    for query in ("since=0001-01-01&until=9999-12-31", "since=0", "until=0", "since=1h&until=1h"):
        for route in ("requests", "usage", "summary", "trend"):
            assert node.admin.get(f"/pulse/{route}?{query}").status_code == 200, (route, query)


def test_a_response_names_its_node_by_an_id_that_only_the_operator_can_resolve(serve):
    node = serve(drain_notice=0)
    state = node.state()["node"]
    assert (state["name"], state["stopping"]) == (socket.gethostname(), False)
    served = node.post(json=COMPLETION, headers={"X-Pulse-Node": "upstream"})
    wrong = node.admin.post("/pulse/drain", headers={"x-pulse-node": "0badc0de"})
    assert (wrong.json()["error"]["code"], wrong.headers["connection"]) == ("other_node", "close")
    assert node.health()[0] == 200
    node.admin.post("/pulse/drain", headers={"x-pulse-node": state["id"]}).raise_for_status()
    for response in (served, wrong, node.post(), node.http.get("/pulse/state")):
        assert response.headers["x-pulse-node"] == state["id"]
        assert state["name"] not in response.headers.values()


@pytest.mark.parametrize("max_bytes", [2**28, 200_000], ids=["in rows", "in merged totals"])
def test_uncounted_requests_are_known_after_their_rows_have_gone(serve, tmp_path, max_bytes):
    kinds = [{}, {"output_tokens": None}, {"input_tokens": None, "output_tokens": None}]
    kinds.append({"operation": "embeddings", "output_tokens": None})
    save(
        tmp_path,
        [timeline(NOON + 20 * n, **kinds[n % 4]) for n in range(6000)],
        max_bytes=max_bytes,
    )
    assert (tmp_path / "history/totals.sqlite").exists() == (max_bytes < 2**28)
    (row,) = answer(serve(state_dir=tmp_path), "usage")["tenants"]
    assert (row["requests"], row["uncounted_requests"]) == (6000, 3000)
    assert (row["input_tokens"], row["output_tokens"]) == (4500 * 7, 1500 * 3)
