import json
import stat

import pytest

from inferpulse.companion.analysis.requests.store import HISTORY
from inferpulse.companion.api.event_stream import MAX_STREAMS
from inferpulse.companion.events.bus import REPLAY_EVENTS
from tests.support.frames import COMPLETION
from tests.support.waiting import wait_until


def open_events(node, query="", last_id=None):
    """An iterator over the stream's frames, as dictionaries of their fields."""
    headers = {"last-event-id": last_id} if last_id else None
    request = node.admin.stream("GET", f"/pulse/events?{query}", headers=headers)
    response = node.resources.enter_context(request)

    def frames():
        fields = {}
        for line in response.iter_lines():
            if name := line.partition(": ")[0]:
                fields[name] = line.partition(": ")[2]
            elif fields:
                yield {**fields, "data": json.loads(fields["data"])}
                fields = {}

    return frames()


@pytest.mark.parametrize("path", ["state", "events", "requests", "requests/x", "drain"])
@pytest.mark.parametrize(
    "header", [b"", b"Bearer serving-key", b"Basic test-admin-token", b"Bearer \xe9"]
)
def test_every_admin_route_needs_the_token_from_loopback_too(serve, path, header):
    node = serve()
    method = "POST" if path == "drain" else "GET"
    response = node.http.request(method, f"/pulse/{path}", headers={b"authorization": header})
    assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
    assert node.health()[0] == 200


def test_a_token_is_generated_into_a_private_file_and_kept(serve, tmp_path):
    first = serve(admin_token=None)
    file = tmp_path / "state-home/inferpulse/admin-token"
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    headers = {"authorization": f"bearer {file.read_text().strip()}"}
    for node in (first, serve(admin_token=None)):
        assert node.http.get("/pulse/state", headers=headers).status_code == 200


def test_with_nowhere_to_keep_a_token_the_routes_are_shut_and_serving_goes_on(serve, tmp_path):
    (tmp_path / "file").touch()
    node = serve(admin_token=None, state_dir=tmp_path / "file/state")
    response = node.http.get("/pulse/state", headers={"authorization": "Bearer"})
    assert (response.status_code, response.json()["error"]["code"]) == (503, "no_admin_token")
    assert node.events.of("warning_raised", key="admin_token")
    assert node.post().status_code == 200


def test_the_books_balance_and_unknowns_are_null(serve):
    node = serve()
    node.stream(script=[{"gate": "never"}])
    node.ended(node.post())
    node.ended(node.post(json={}, status=400))
    state = node.state()
    counted = {name: count for name, count in state["totals"].items() if count}
    assert (counted, state["in_flight"]) == ({"received": 3, "completed": 1, "rejected": 1}, 1)
    unknowns = (
        state["engine"]["running"],
        state["cache"]["usage_ratio"],
        state["cache"]["preemptions"],
    )
    assert unknowns == (None, None, None)


def test_a_request_is_found_by_each_of_its_ids_and_a_reused_one_gives_the_newest(serve):
    node = serve()
    ours = [
        node.ended(
            node.post(request_headers={"x-request-id": "job/1"}, json={**COMPLETION, "id": name})
        )["id"]
        for name in ("first", "second")
    ]
    found = [node.timeline(any_id)["id"] for any_id in (ours[0], "first", "job%2F1")]
    assert found == [ours[0], ours[0], ours[1]]
    listed = node.admin.get("/pulse/requests", params={"client_id": "job/1"}).json()["requests"]
    assert [request["id"] for request in listed] == ours[::-1]
    assert node.timeline("nobody") is None


def test_text_from_a_client_is_capped_and_has_no_control_characters(serve):
    node = serve()
    response = node.post(
        request_headers={"x-request-id": "i" * 999}, model="\x1b[31m\n" + "m" * 999, json={}
    )
    timeline = node.ended(response)
    assert timeline["client_id"] == "i" * 128
    assert node.timeline("i" * 999)["id"] == timeline["id"]
    assert timeline["model"] == "\ufffd[31m\ufffd" + "m" * 122


def test_requests_are_listed_newest_or_slowest_first_and_filtered(serve, clock):
    node = serve(clock=clock)
    node.stream(model="open", script=[{"gate": "never"}])
    clock.advance(5)
    node.ended(node.post(model="good", json={**COMPLETION, "model": "good"}))
    node.ended(node.post(model="bad", json={}, status=500))

    def listed(**query):
        return [
            r["model"] for r in node.admin.get("/pulse/requests", params=query).json()["requests"]
        ]

    assert listed() == ["bad", "good", "open"]
    assert listed(sort="slowest", limit=1) == listed(min_duration="2s") == ["open"]
    assert listed(outcome="failed,in_flight") == ["bad", "open"]
    assert listed(model="good") == ["good"]


def test_a_flood_of_refusals_does_not_push_out_a_failure(serve, monkeypatch):
    monkeypatch.setitem(HISTORY, "rejected", 5)
    node = serve(history=False)
    failure = node.post(json={}, status=500)
    for _ in range(20):
        node.ended(node.post(json={}, status=401))
    assert node.admin.get("/pulse/requests").json()["matched"] == 6
    assert node.timeline(failure)["outcome"] == "failed"


def test_a_bad_parameter_gets_a_message_that_names_the_cause(serve):
    node = serve()
    for method, path, message in [
        ("GET", "requests?limit=0", "'0' for limit: expected a whole number from 1 to 1000"),
        ("GET", "requests?outcome=ok", "one of in_flight, completed"),
        ("GET", "requests?outcom=failed", "Did you mean outcome?"),
        ("GET", "events?kind=first_token", "Did you mean first_token_produced?"),
        ("GET", "events?family=gpu", "one of request, prefill"),
        ("POST", "drain?timeout=soon", "'soon' for timeout: expected seconds"),
    ]:
        response = node.admin.request(method, f"/pulse/{path}")
        assert response.status_code == 400
        assert message in response.json()["error"]["message"]
    assert node.admin.get("/pulse/events", headers={"last-event-id": "7"}).status_code == 400
    assert node.admin.get("/pulse/drain").headers["allow"] == "POST, DELETE"
    assert node.health()[1] == "accepting"


def test_the_stream_is_live_and_filtered(serve):
    node = serve()
    node.send_raw("mine", before=[{"gate": "go"}])
    ours = wait_until(lambda: node.timeline("mine"))["id"]
    by_kind = open_events(node, "kind=request_failed&kind=custom.a")
    by_request = open_events(node, "request_id=mine&family=generation")
    node.ended(node.post())
    node.open_gate("go")
    event = next(by_request)["data"]
    assert (event["kind"], event["request_id"]) == ("generation_started", ours)
    assert " ".join(event) == "v instance seq time kind family source request_id data"
    node.pulse.emit("custom.a")
    assert next(by_kind)["data"]["kind"] == "custom.a"


def test_the_stream_resumes_without_loss_and_says_when_it_cannot(serve):
    node = serve()
    first = open_events(node, "family=custom")
    for number in range(3):
        node.pulse.emit("custom.a", n=number)
    last_id = next(first)["id"]
    resumed = open_events(node, "family=custom", last_id)
    node.pulse.emit("custom.a", n=3)
    assert [next(resumed)["data"]["data"]["n"] for _ in range(3)] == [1, 2, 3]
    assert next(open_events(node, last_id="other-1"))["data"]["reason"] == "restarted"
    for _ in range(REPLAY_EVENTS):
        node.pulse.emit("cache_reset")
    gap = next(open_events(node, last_id=last_id))
    assert (gap["event"], gap["data"]["reason"]) == ("gap", "expired")


def test_a_reader_that_stops_reading_is_told_of_its_gap_or_cut_off(serve, clock):
    node = serve(clock=clock)
    resumes, never_reads = open_events(node, "family=custom"), open_events(node)
    for _ in range(20_000):
        node.pulse.emit("custom.big", text="x" * 4000)
    gap = next(frame["data"] for frame in resumes if frame.get("event") == "gap")
    assert (gap["reason"], gap["lost"] > 0) == ("slow_reader", True)
    for _ in range(9000):
        node.pulse.emit("generation_completed")
    clock.advance(1)
    assert node.events.of("subscriber_disconnected", subscribers=["stream#2"])
    assert node.state()["events"]["subscribers"] == 1
    del never_reads


def test_streams_are_limited_and_a_closed_one_frees_its_place(serve):
    node = serve()
    for _ in range(MAX_STREAMS):
        open_events(node)
    assert node.admin.get("/pulse/events").status_code == 429
    node.resources.close()
    wait_until(lambda: node.state()["events"]["subscribers"] == 0)


def test_our_paths_can_be_moved(serve):
    node = serve(health_path="/healthz", metrics_path="/stats", pulse_path="/_ops/")
    paths = ("/healthz/live", "/stats", "/_ops/state", "/health", "/metrics", "/pulse/state")
    assert [node.admin.get(path).status_code for path in paths] == [200] * 3 + [404] * 3
