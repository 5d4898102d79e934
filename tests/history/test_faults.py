"""A disk that is full, read-only or hung, and files that are damaged."""

import contextlib
import resource
import sqlite3
import threading

import pytest

from inferpulse.companion.api import saved as saved_requests
from inferpulse.companion.store.history import backlog, recorder, writer
from inferpulse.companion.store.query.selection import Selection
from tests.history.saved import (
    NOON,
    SavedHistory,
    answer,
    callers,
    listed,
    save,
    segments,
    timeline,
)
from tests.support.servers import UVICORN, ProcessServer
from tests.support.waiting import wait_until


def warnings(node):
    return node.state()["node"]["warnings"]


def test_a_full_disk_is_reported_and_the_rows_are_written_once_there_is_room(tmp_path):
    with ProcessServer(UVICORN, tmp_path) as node:
        node.wait_until_ready()
        answer(node, "summary")
        _, hard = resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (3000, hard))
        during = node.ended(node.post())
        wait_until(lambda: node.state()["history"] == {"enabled": True, "working": False})
        assert str(node.state_dir) in warnings(node)["history"]
        assert "cannot be written" in answer(node, "usage", since="1h")["problems"][0]
        assert node.metric("inferpulse_exporter_up", exporter="history") == 0
        assert (node.health()[0], during["outcome"]) == (200, "completed")
        resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (hard, hard))
        wait_until(lambda: node.state()["history"]["working"])
        assert "history" not in warnings(node)
        assert SavedHistory(node.state_dir).find(during["id"])["outcome"] == "completed"
        assert node.log.count("history cannot be written") == 1
        resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (3000, hard))
        node.ended(node.post())
        assert answer(node, "summary")["problems"]
    (incident,) = SavedHistory(node.state_dir).unclean_stops()
    assert (incident["in_flight"], incident["summary"][-13:]) == (None, "is not known.")


def test_rows_that_wait_too_long_for_a_folder_are_counted_and_keep_their_usage(
    serve, tmp_path, monkeypatch
):
    monkeypatch.setattr(backlog, "MAX_ROWS", 2)
    (tmp_path / "history").write_text("in the way")
    node = serve(state_dir=tmp_path)
    for _ in range(5):
        node.ended(node.post())
    assert answer(node, "usage", since="1h")["problems"]
    assert "File exists" in warnings(node)["history"]
    assert node.events.wait_for("events_dropped_by_class").data["dropped"]["history"]
    (tmp_path / "history").unlink()
    (usage,) = wait_until(lambda: answer(node, "usage", since="1h")["tenants"])
    assert (usage["requests"], usage["output_tokens"]) == (5, 15)
    assert answer(node, "summary")["nodes"][0]["requests"] == 2


def test_a_hung_disk_holds_up_no_request_and_no_answer_from_memory(serve, tmp_path, monkeypatch):
    released, write = threading.Event(), writer.Writer.write
    monkeypatch.setattr(writer.Writer, "write", lambda *args: released.wait() and write(*args))
    monkeypatch.setattr(saved_requests, "add_folder", lambda *args: released.wait())
    monkeypatch.setattr(saved_requests, "QUICK_TIMEOUT_S", 0.01)
    node = serve(state_dir=tmp_path)
    monkeypatch.setattr(recorder, "MAX_WAITING", 2)
    try:
        assert [node.ended(node.post())["outcome"] for _ in range(5)] == ["completed"] * 5
        found = listed(node)
        assert (found["matched"], "did not answer" in found["problems"][0]) == (5, True)
        assert node.usage()[None]["requests"] == 5
        assert node.events.wait_for("events_dropped_by_class").data["dropped"]["history"]
    finally:
        released.set()


def test_a_hung_disk_is_reported_and_loses_no_usage(serve, tmp_path, monkeypatch):
    hung, released, write = threading.Event(), threading.Event(), writer.Writer.write
    node = serve(state_dir=tmp_path)
    monkeypatch.setattr(recorder, "MAX_WAITING", 2)
    monkeypatch.setattr(
        writer.Writer, "write", lambda *args: hung.set() or (released.wait() and write(*args))
    )
    try:
        assert hung.wait(30)
        for _ in range(7):
            node.post()
        wait_until(lambda: "only usage is kept" in warnings(node).get("history", ""))
    finally:
        released.set()
    (usage,) = answer(node, "usage", since="1h")["tenants"]
    assert (usage["requests"], usage["output_tokens"]) == (7, 21)
    assert answer(node, "summary")["nodes"][0]["requests"] == 2
    assert "history" not in warnings(node)


DAMAGE = {
    "emptied": lambda content: b"",
    "cut short": lambda content: content[: len(content) // 2],
    "overwritten": lambda content: b"not a database" * 500,
    "bad pages": lambda content: content[:8192] + b"\xff" * (len(content) - 8192),
}


@pytest.mark.parametrize("when", ["before the start", "while it is written"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_set_aside_whole_and_history_goes_on(serve, tmp_path, damage, when):
    save(tmp_path, [timeline() for _ in range(300)])
    (path,) = segments(tmp_path)
    node = None if when == "before the start" else serve(state_dir=tmp_path)
    if node:
        answer(node, "summary")
    path.write_bytes(damaged := DAMAGE[damage](path.read_bytes()))
    node = node or serve(state_dir=tmp_path)
    after = node.ended(node.post())
    listed(node, since="1h")
    message = wait_until(lambda: warnings(node).get("history_damaged"))
    (aside,) = tmp_path.glob("history/*.damaged-????????")
    assert (aside.name in message, aside.read_bytes()) == (True, damaged)
    assert wait_until(lambda: SavedHistory(tmp_path).find(after["id"]))
    assert wait_until(lambda: node.state()["history"]["working"])


def test_damage_that_only_a_query_meets_is_named_and_costs_no_other_file(serve, tmp_path):
    rows = [timeline(NOON + n) for n in range(600)]
    save(tmp_path, rows, max_bytes=2**20, batch=50)
    node = serve(state_dir=tmp_path, history_max_bytes=2**20)
    answer(node, "summary")
    first = max(segments(tmp_path), key=lambda path: rows[0]["id"].encode() in path.read_bytes())
    first.write_bytes(DAMAGE["bad pages"](first.read_bytes()))
    found = listed(node, since=NOON)
    assert (first.name in found["problems"][0], callers(found)[0]) == (True, rows[-1]["client_id"])
    wait_until(lambda: not first.exists())
    assert first.name in listed(node, since=NOON)["problems"][0]
    (aside,) = tmp_path.glob("history/*.damaged-*")
    aside.unlink()
    assert "problems" not in listed(node, since=NOON)


def test_a_later_releases_file_is_named_and_left_alone(serve, tmp_path):
    save(tmp_path, [timeline()])
    (path,) = segments(tmp_path)
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 3")
    content, node = path.read_bytes(), serve(state_dir=tmp_path)
    node.ended(node.post())
    assert "has format 3; this release reads up to 2" in listed(node, since="1h")["problems"][0]
    assert "has format 3" in node.admin.get("/pulse/requests/unknown").text
    node.close()
    assert path.read_bytes() == content


def test_a_file_that_cannot_be_written_is_still_read_and_another_is_begun(serve, tmp_path):
    save(tmp_path, [timeline(client_id="earlier")])
    (path,) = segments(tmp_path)
    content = path.read_bytes()
    path.write_bytes(content[:18] + b"\3" + content[19:])  # read-only for SQLite, even as root
    node = serve(state_dir=tmp_path)
    node.ended(node.post(request_headers={"x-request-id": "later"}))
    assert callers(listed(node, since=NOON)) == ["later", "earlier"]
    assert (node.state()["history"]["working"], len(segments(tmp_path))) == (True, 2)


def test_a_deleted_folder_is_made_again(serve, tmp_path):
    node = serve(state_dir=tmp_path)
    answer(node, "summary")
    (tmp_path / "history").rename(tmp_path / "moved")
    node.ended(node.post())
    assert wait_until(lambda: answer(node, "usage", since="1h")["tenants"])[0]["requests"] == 1


@pytest.mark.parametrize("max_bytes", [2**18, 2**20])
def test_the_folder_keeps_its_size_and_usage_outlives_the_rows(tmp_path, max_bytes):
    rows = [
        timeline(NOON + n * 90, tenant=f"t{n % 4}", gpu_seconds=0.5)
        for n in range(max_bytes // 100)
    ]
    for start in range(0, len(rows), 1000):
        save(tmp_path, rows[start : start + 1000], max_bytes=max_bytes, batch=200)
        assert sum(path.stat().st_size for path in tmp_path.glob("history/*")) <= max_bytes
    saved = SavedHistory(tmp_path)
    assert (saved.find(rows[0]["id"]), saved.find(rows[-1]["id"])["tenant"]) == (
        None,
        rows[-1]["tenant"],
    )
    kept = sum(node["requests"] for node in saved.summary(Selection())["nodes"])
    assert len(rows) // 10 < kept < len(rows)

    def totals(**times):
        usage = saved.usage(Selection(**times))
        tenants = [tenant for node in usage["nodes"] for tenant in node["tenants"]]
        return [sum(one[name] for one in tenants) for name in ("requests", "gpu_seconds")], usage

    assert totals()[0] == [len(rows), len(rows) / 2]
    (before, _), usage = totals(until=NOON + 1000)
    assert (before + totals(since=NOON + 1000)[0][0], usage["rounded"]) == (len(rows), True)
