"""What outlives a process, and how its end is told afterwards."""

import json
import os
import signal
import stat

import pytest

from inferpulse.companion.store.history.backlog import REFRESHED_AT_ONCE
from inferpulse.companion.store.query.selection import Selection
from tests.history.saved import (
    SavedHistory,
    answer,
    callers,
    listed,
    rounded,
    save_format_1_incident,
    save_rows,
    segments,
)
from tests.steps.own_engine import OwnEngine
from tests.support.frames import ANSWER, TOKEN
from tests.support.inside import companion_of
from tests.support.servers import APP_FACTORY, UVICORN, ProcessServer
from tests.support.waiting import wait_until
from tests.workers import multi_worker

PAUSED = [TOKEN, {"gate": "never"}]


def wait_until_saved(state_dir, *ids):
    """By the recorder's own timer: reading the files asks nothing of the server."""

    def saved():
        content = b"".join(path.read_bytes() for path in segments(state_dir))
        is_committed = not list(state_dir.glob("history/*-journal"))
        return is_committed and all(one.encode() in content for one in ids)

    wait_until(saved)


def test_after_a_restart_each_id_gives_the_same_timeline_less_its_events(serve, clock, tmp_path):
    engine = OwnEngine(serve, clock, state_dir=tmp_path, node_name="gpu-7")
    chat = engine.send(tenant="chat", name="chat-1")
    engine.step(50)
    long = engine.send(8000, 1, tenant="docs")
    engine.run_until_done(long)
    engine.finish()
    before, usage = engine.timeline(chat), engine.node.usage()
    assert before["delays"][0]["request_id"] == long.id
    assert long.id in before["explanation"]
    engine.node.close()

    node = serve(state_dir=tmp_path)
    expected = before | {
        "events": [],
        "omitted_events": len(before["events"]) + before["omitted_events"],
    }
    assert node.timeline(chat.id) == node.timeline("chat-1") == rounded(expected)
    assert (expected["node"], node.usage()) == ("gpu-7", rounded(usage))
    assert node.state()["incidents"] == []
    (run,) = [one for one in answer(node, "summary")["nodes"] if one["requests"]]
    assert run["causes"][0]["cause"] == "other_prefill"
    assert (run["culprits"][0]["request_id"], run["culprits"][0]["input_tokens"]) == (long.id, 8000)
    kinds = [event["kind"] for event in run["events"]]
    assert (kinds[0], kinds[-1]) == ("node_starting", "node_stopped")
    (path,) = segments(tmp_path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_kill_is_one_incident_that_lists_what_was_in_flight(serve, tmp_path):
    with ProcessServer(UVICORN, tmp_path, node_name="gpu-7") as killed:
        killed.wait_until_ready().post(request_headers={"x-request-id": "ended"})
        killed.send_raw("struck", script=PAUSED)
        struck, node_id = (
            killed.reached("struck", "first_token_produced"),
            killed.state()["node"]["id"],
        )
        wait_until_saved(killed.state_dir, "ended", "struck")
        assert SavedHistory(killed.state_dir).unclean_stops() == []
    offline = SavedHistory(killed.state_dir)
    (foreseen,) = offline.unclean_stops()
    assert offline.find("struck")["unfinished"]

    node = serve(state_dir=killed.state_dir)
    (entry,) = wait_until(lambda: node.state()["incidents"])
    incident = answer(node, f"incidents/{entry['id']}")
    assert incident == foreseen
    assert (entry["cause"], entry["node"], entry["node_id"]) == ("unclean_stop", "gpu-7", node_id)
    assert entry["summary"].startswith(f"Process {killed.process.pid} ended without stopping")
    assert [one["id"] for one in incident["requests"]] == [struck["id"]]
    node.events.wait_for("warning_raised", key="previous_incident")
    assert node.timeline("ended")["outcome"] == "completed"
    assert (node.timeline("struck")["outcome"], node.timeline("struck")["unfinished"]) == (
        None,
        True,
    )
    assert callers(listed(node, outcome="unfinished")) == ["struck"]
    assert listed(node, outcome="in_flight")["matched"] == 0
    node.close()
    assert len(serve(state_dir=killed.state_dir).state()["incidents"]) == 1


def test_each_of_many_in_flight_has_a_row_at_once_and_its_phases_in_turn(serve, tmp_path):
    node, count = serve(state_dir=tmp_path), REFRESHED_AT_ONCE + 2
    recorder = companion_of(node.pulse).history
    recorder.close()
    recorder.join(20)
    live = [node.reached(node.stream(script=PAUSED), "first_token_produced") for _ in range(count)]
    backlog, records = recorder._backlog, companion_of(node.pulse).requests.in_flight()
    for with_phases in (REFRESHED_AT_ONCE, count):
        backlog.update_in_flight(records, [])
        folder = tmp_path / str(with_phases)
        save_rows(folder, list(backlog.in_flight.values()))
        saved = [SavedHistory(folder).find(one["id"]) for one in live]
        assert sum(bool(one["phases"]) for one in saved) == with_phases
        for one, expected in zip(saved, live, strict=True):
            same = "received_at", "ttft_s", "response_id", "model", "path", "stream", "status_code"
            assert [one[name] for name in same] == rounded([expected[name] for name in same])
            assert one["unfinished"]
            assert "Last seen: In flight for " in one["explanation"]


@pytest.mark.parametrize(
    ("stop", "options"),
    [(signal.SIGTERM, []), (signal.SIGINT, []), (signal.SIGINT, ["--lifespan", "off"])],
)
def test_a_stop_is_clean_and_loses_no_request(tmp_path, stop, options):
    with ProcessServer([*UVICORN, *options], tmp_path, drain_notice=0) as node:
        last = node.wait_until_ready().post().headers["x-pulse-request-id"]
        node.process.send_signal(stop)
        node.process.wait(30)
    saved = SavedHistory(node.state_dir)
    assert (saved.unclean_stops(), saved.find(last)["outcome"]) == ([], "completed")


def test_a_kill_after_a_fatal_incident_adds_none_and_its_requests_keep_their_events(
    serve, tmp_path
):
    command = [multi_worker.FACTORY if word == APP_FACTORY else word for word in UVICORN]
    with ProcessServer(command, tmp_path) as killed:
        killed.wait_until_ready().send_raw("struck", script=PAUSED)
        killed.reached("struck", "first_token_produced")
        killed.http.post("/engine/died", json={}).raise_for_status()
        (entry,) = wait_until(lambda: killed.state()["incidents"])
    node = serve(state_dir=killed.state_dir)
    wait_until(lambda: len(list(killed.state_dir.glob("history/run-*.json"))) == 1)
    assert [one["id"] for one in wait_until(lambda: node.state()["incidents"])] == [entry["id"]]
    assert node.timeline("struck")["unfinished"]
    assert node.timeline("struck")["events"][0]["kind"] == "request_received"


def test_a_kill_in_the_same_second_as_an_oom_keeps_both_incidents(serve, tmp_path):
    with ProcessServer(UVICORN, tmp_path) as killed:
        killed.wait_until_ready().send_raw("culprit", before=[{"oom": "CUDA out of memory."}])
        (oom,) = wait_until(lambda: killed.state()["incidents"])
        (run_file,) = wait_until(lambda: list(killed.state_dir.glob("history/run-*.json")))
    os.utime(run_file, (oom["time"], oom["time"]))
    (foreseen,) = SavedHistory(killed.state_dir).unclean_stops()
    node = serve(state_dir=killed.state_dir)
    incidents = wait_until(lambda: node.state()["incidents"])
    assert {one["id"]: one["cause"] for one in incidents} == {
        oom["id"]: oom["cause"],
        foreseen["id"]: "unclean_stop",
    }
    assert len(incidents) == 2


def test_a_request_is_found_in_an_incident_of_the_first_release(serve, tmp_path):
    incident = save_format_1_incident(tmp_path)
    struck = incident["requests"][0]
    assert serve(state_dir=tmp_path).timeline(struck["id"])["events"] == struck["events"]


def test_servers_that_share_a_folder_are_no_crash_to_each_other(serve, tmp_path):
    first, second = (serve(state_dir=tmp_path, node_name=name) for name in ("a", "b"))
    for name, node in (("to-a", first), ("to-b", second)):
        node.ended(node.post(request_headers={"x-request-id": name}))
        assert callers(listed(node, since="1h")) == [name]
    third = serve(state_dir=tmp_path, node_name="c")
    assert (third.state()["incidents"], listed(third)["matched"]) == ([], 0)
    assert third.timeline("to-a")["node"] == "a"
    assert callers(listed(third, node="b")) == ["to-b"]
    wait_until(lambda: len(segments(tmp_path)) == 3)
    second.close()
    assert callers(listed(first)) == ["to-b", "to-a"]
    assert first.usage()[None]["requests"] == 2


def test_a_run_on_another_machine_is_alive_while_it_touches_its_file(serve, tmp_path):
    """Some network mounts do not pass locks on, so its file looks unlocked from here."""
    node = serve(state_dir=tmp_path)
    (path,) = wait_until(lambda: list(tmp_path.glob("history/run-*.json")))
    other = json.loads(path.read_text()) | {"boot_id": "another", "segment": None}
    node.close()
    path.write_text(json.dumps(other))
    assert SavedHistory(tmp_path).unclean_stops() == []
    os.utime(path, (0, path.stat().st_mtime - 60))
    assert [one["in_flight"] for one in SavedHistory(tmp_path).unclean_stops()] == [0]


def test_workers_write_side_by_side_and_only_a_killed_one_is_an_incident(serve, tmp_path):
    with multi_worker.multi_worker_server(multi_worker.GUNICORN, tmp_path) as (server, one, two):
        node_id = server.state()["node"]["id"]
        for number, worker in enumerate((one, two, one, two)):
            response = worker.post(request_headers={"x-request-id": f"r{number}"}, script=ANSWER)
            assert response.headers["x-pulse-node"] == node_id
            worker.ended(response)
        assert answer(one, "usage", since="1h")["tenants"][0]["requests"] == 4
        assert callers(listed(two, since="1h")) == ["r3", "r2", "r1", "r0"]
        server.process.send_signal(signal.SIGHUP)
        one, two = multi_worker.wait_for_workers(server, without=(one.pid, two.pid))
        assert (one.timeline("r0")["node_id"], one.state()["incidents"]) == (node_id, [])

        one.begin("struck")
        wait_until_saved(server.state_dir, "struck")
        one.kill()
        (entry,) = wait_until(lambda: two.state()["incidents"], 60)
        assert callers(answer(two, f"incidents/{entry['id']}")) == ["struck"]
        multi_worker.wait_for_workers(server, without=(one.pid,))
        assert two.usage()[None]["requests"] == 5
    wait_until(SavedHistory(server.state_dir).unclean_stops)
    # An incident's id has its time, and the whole server may die in the same second as a worker.
    (run_file,) = server.state_dir.glob("history/run-*.json")
    os.utime(run_file, (entry["time"], entry["time"]))
    node = serve(state_dir=server.state_dir)
    wait_until(lambda: len(node.state()["incidents"]) == 2)


def test_with_history_off_nothing_is_written_and_a_range_says_why(serve, tmp_path):
    node = serve(state_dir=tmp_path, history="off")
    node.ended(node.post())
    assert node.state()["history"] == {"enabled": False, "working": None}
    assert listed(node, since="1h")["matched"] == node.usage()[None]["requests"] == 1
    assert node.timeline("unknown") is None
    for route in ("usage?since=1h", "summary", "trend"):
        assert node.admin.get(f"/pulse/{route}").json()["error"]["code"] == "history_off"
    node.close()
    assert list(tmp_path.iterdir()) == []


def test_a_kill_keeps_the_tokens_of_every_stream_and_each_is_a_miss(tmp_path):
    streams = REFRESHED_AT_ONCE + 20
    with ProcessServer(UVICORN, tmp_path, first_token_target=600) as killed:
        killed.wait_until_ready()
        for number in range(streams):
            early = [{"hook": "queued"}, {"hook": "tokens", "n": 2}, TOKEN, {"gate": "more"}]
            killed.send_raw(f"s{number}", script=[*early, {"hook": "tokens", "n": 50}, *PAUSED])
        for tokens in (2, 52):
            wait_until(
                lambda n=tokens: (
                    [one["output_tokens"] for one in listed(killed)["requests"]] == [n] * streams
                )
            )
            answer(killed, "summary")  # which waits for one write
            killed.open_gate("more")
    saved = SavedHistory(killed.state_dir)
    (row,) = saved.usage(Selection())["nodes"][0]["tenants"]
    assert (row["requests"], row["output_tokens"]) == (streams, 52 * streams)
    total = saved.summary(Selection())["total"]
    assert (total["unsuccessful"], total["missed"], total["met"]) == (streams, streams, 0)
