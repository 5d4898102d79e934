"""The morning after: a range of time, and a state folder whose server is down."""

import contextlib
import re
import shutil
import time
from datetime import datetime
from types import SimpleNamespace

import pytest

from inferpulse_app.commands import time_range
from inferpulse_app.diagnosis.history import check_history
from tests.cli.network import NAME
from tests.cli.night import HOUR, ids, rows_of
from tests.cli.running import fail_request, hold_request, nothing_listening, run_in_process
from tests.history.saved import SavedHistory
from tests.support.servers import ROOT, UVICORN, ProcessServer
from tests.support.waiting import wait_until

NOW = "2026-03-30T09:15:00+02:00"


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """What a server leaves at `kill -9`, with one request served and one in flight."""
    folder = tmp_path_factory.mktemp("killed")
    with ProcessServer(UVICORN, folder, node_name="gpu-k", devices="off") as server:
        server.wait_until_ready()
        served, held = server.ended(server.post()), hold_request(server, "held")
        # Nothing reads a live server's requests in flight from disk, so look at a copy, unlocked.
        wait_until(lambda: _found_in_copy(server.state_dir, "held"), what="the row in flight")
        # The copy may have been of a write in progress. This query waits for the writer.
        server.admin.get("/pulse/usage?since=0").raise_for_status()
        server.process.kill()
    return SimpleNamespace(state=server.state_dir, served=served, held=held)


def _found_in_copy(state, any_id):
    copy = state.with_name("copy")
    shutil.rmtree(copy, ignore_errors=True)
    with contextlib.suppress(shutil.Error):  # a journal file came and went
        return SavedHistory(shutil.copytree(state, copy)).find(any_id)


@pytest.fixture
def down(monkeypatch):
    """The default address, moved to a port of ours on which nothing listens."""
    with nothing_listening() as address:
        monkeypatch.setattr("inferpulse_app.client.fleet.DEFAULT_URL", address)
        yield address


@pytest.fixture
def in_berlin(monkeypatch):
    """On the morning after the clocks went forward."""
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield datetime.fromisoformat(NOW).timestamp()
    time.tzset()


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("2h", "2026-03-30T07:15+02:00"),
        (" 90 Minutes ago", "2026-03-30T07:45+02:00"),
        ("-1d", "2026-03-29T09:15+02:00"),
        ("1w", "2026-03-23T08:15+01:00"),
        ("1774000000.5", "2026-03-20T09:46:40.5Z"),
        ("2026-03-01", "2026-03-01T00:00+01:00"),
        ("2026-03-30 03:00", "2026-03-30T03:00+02:00"),
        ("2026-03-01t09:30z", "2026-03-01T09:30Z"),
        ("'2026-03-01T09:30:00-05:00'", "2026-03-01T14:30Z"),
        ("2026-03-01 09:30:05 CET", "2026-03-01T09:30:05+01:00"),
        ("2026-03-30 08:00:00 CEST", "2026-03-30T08:00+02:00"),
        ("03-28 13:09:47", "2026-03-28T13:09:47+01:00"),
        ("12-25 13:09:47", "2025-12-25T13:09:47+01:00"),
        ("8:05", "2026-03-30T08:05+02:00"),
        ("22:00", "2026-03-29T22:00+02:00"),
        ("23:30 UTC", "2026-03-29T23:30Z"),
        ("10pm", "2026-03-29T22:00+02:00"),
        ("12:30am", "2026-03-30T00:30+02:00"),
        ("today", "2026-03-30T00:00+02:00"),
        ("Yesterday 01:00", "2026-03-29T01:00+01:00"),
    ],
)
def test_a_time_as_people_type_it(typed, meant, in_berlin):
    wanted = time_range.parse_filter(typed, None, None, now=in_berlin)
    assert wanted.since == datetime.fromisoformat(meant).timestamp()


def test_a_time_of_day_ends_a_range_at_its_next_occurrence(in_berlin):
    for since, until, hours in (("22:00", "6:00", 8), ("8:00", "10:00", 2), ("03-01", "3am", 3)):
        wanted = time_range.parse_filter(since, until, None, now=in_berlin)
        assert wanted.until - wanted.since == hours * HOUR


def test_a_bad_time_is_one_line_with_the_cause(night):
    for *options, cause in (
        ("--since", "soon", "'soon' for --since: expected ISO 8601"),
        ("--until", "25:00", "'25:00' for --until"),
        ("--since", "", "'' for --since"),
        ("--since", "1798000000000", "looks like milliseconds"),
        ("--since", "1h", "--until", "2h", "must be before --until"),
    ):
        for command in ("explain", "usage", "report"):
            assert cause in run_in_process(command, *night.urls, *options).failed(2)
    assert "An age needs a unit" in run_in_process("usage", *night.urls, "--since", "30").err


@pytest.mark.parametrize("source", ["nodes", "folder"])
def test_a_range_and_a_tenant_choose_the_requests(night, source):
    where = night.urls if source == "nodes" else ["--file", night.state]
    third, second, first = night.attempts
    second_hour = ["--since", "9h30m", "--until", night.began + 2 * HOUR]

    def answer(*arguments):
        return run_in_process(*arguments, *where, "--json").json

    listed = answer("explain", *second_hour)
    assert (ids(listed["slowest"]), ids(listed["failed"])) == ([night.slow["id"]], [second["id"]])
    assert answer("explain", "retried", *second_hour)["id"] == second["id"]
    of_chat = answer("explain", "retried", "--tenant", "chat")
    assert ids([of_chat, *of_chat["other_attempts"]]) == ids([second, first])
    missing = run_in_process("explain", third["id"], *where, *second_hour).failed(5)
    assert "in that range of time" in missing
    assert sum(row["requests"] for row in answer("usage", *second_hour)["tenants"]) == 2
    (batch,) = answer("usage", "--until", "9h30m", "--tenant", "batch")["tenants"]
    assert (batch["requests"], batch["input_tokens"]) == (1, 28_000)
    history = answer("report", *second_hour)["history"]
    assert history["reasons"]["failed"] == {"server_error": 1}
    total_time = {"count": 1, **dict.fromkeys(("p50", "p90", "p99", "max"), 10)}
    assert history["percentiles"]["duration_s"] == total_time
    assert answer("report", "--since", "1h")["history"]["overview"] is None


def test_a_range_adds_up_to_what_its_requests_do(night):
    by_request, by_run = (
        run_in_process("explain", *night.urls, *more, "--json").json["overview"]
        for more in ([], ["--since", "1d"])
    )
    assert [one["request_id"] for one in by_run["culprits"]] == [night.long["id"]]
    assert by_run["culprits"][0]["input_tokens"] == 28_000
    for name in ("causes", "culprits", "tenants", "targets"):
        assert by_run[name], name
        for summed, counted in zip(by_run[name], by_request[name], strict=True):
            assert summed.pop("misses", None) == counted.pop("misses", None)
            assert summed == pytest.approx(counted, abs=0.002)
    assert by_run["advice"] == by_request["advice"]


def test_a_journal_and_an_incident_take_a_range_too(night):
    later = ["--file", night.journal, "--since", night.slow["received_at"], "--json"]
    listed = run_in_process("explain", *later).json
    assert (ids(listed["slowest"]), listed["failed"]) == ([night.slow["id"]], [])
    assert run_in_process("report", *later).json["journal"]["outcomes"]["failed"] == 0
    assert "in that range" in run_in_process("explain", "retried", *later).failed(5)
    assert "Node      gpu-a\n" in run_in_process("report", night.journal).out
    incident = ["--file", ROOT / "tests/export/fixtures/format-1-incident.json", "--json"]
    assert run_in_process("explain", *incident, "--since", 0).json["affected"]
    assert not run_in_process("explain", *incident, "--until", "2001-01-01").json["affected"]


def test_report_shows_a_kill_before_any_restart_and_changes_nothing(killed, down):
    before = contents(killed.state)
    result = run_in_process("report", INFERPULSE_STATE_DIR=killed.state)
    assert (result.code, result.err) == (0, "")
    assert {"Cause unclean_stop", "Node gpu-k", f"History {killed.state}"} < {*rows_of(result.out)}
    assert re.search(rf"(?m)^{killed.held['id']} .* unfinished .* held$", result.out)
    incident = run_in_process("report", killed.state, "--json").json["incident"]
    assert (incident["in_flight"], ids(incident["requests"])) == (1, [killed.held["id"]])
    night = run_in_process("report", "--since", "1h", INFERPULSE_STATE_DIR=killed.state).out
    assert {"completed 1 stop 1", "unfinished 1 their process ended first"} < {*rows_of(night)}
    assert re.search(rf"(?m)^{incident['id']} .* unclean_stop +gpu-k$", night)
    by_id = run_in_process("report", killed.state, "--incident", incident["id"], "--json")
    assert by_id.json["incident"] == incident
    assert "No incident" in run_in_process("report", killed.state, "--incident", "x").failed(5)
    assert contents(killed.state) == before


def test_when_the_node_is_down_its_history_answers_and_the_command_says_so(killed, down):
    env = {"INFERPULSE_STATE_DIR": killed.state}
    said = f"connection refused. This is from the history in {killed.state}.\n"
    for command in (["explain", "held"], ["explain"], ["usage"], ["report", "--url", down]):
        result = run_in_process(*command, **env)
        assert (result.code, result.err.endswith(said)) == (0, True), result
        assert "gpu-k" in result.out
        assert f"History   {killed.state}\n" in result.out
        assert not re.search(r"  in flight|^In flight, ", result.out, re.MULTILINE)
    listed = run_in_process("explain", "--json", **env).json
    assert (listed["in_flight"], ids(listed["unfinished"])) == ([], [killed.held["id"]])
    assert listed["read_from"] == [str(killed.state)]
    assert str(killed.state) in run_in_process("explain", "nobody", **env).failed(5)


def test_history_that_may_not_be_that_nodes_is_no_success(killed, down, service, tmp_path):
    shutil.copytree(killed.state, tmp_path / "home" / "inferpulse")
    home = {"XDG_STATE_HOME": tmp_path / "home"}
    unnamed, named = run_in_process("usage", **home), run_in_process("usage", "--url", down, **home)
    assert (unnamed.code, named.code, named.out) == (0, 3, unnamed.out)
    service.resolve_to("127.0.0.1")
    remote = f"{NAME}:{down.partition(':')[2]}"
    assert "--file reads" in run_in_process("usage", "--url", remote, **home).failed(3)


def test_a_state_folder_its_history_folder_or_one_file(killed, tmp_path):
    (file,) = killed.state.glob("history/requests-*.sqlite")
    for path in (killed.state, file.parent, shutil.copy(file, tmp_path / "renamed")):
        found = run_in_process("explain", killed.served["response_id"], "--file", path, "--json")
        assert killed.served["id"] in ids([found.json, *found.json.get("other_attempts", ())])
        assert run_in_process("usage", "--file", path, "--json").json["tenants"][0]["requests"]
    assert "completed 1 stop 1" in rows_of(run_in_process("report", file.parent).out)
    assert "no history" in run_in_process("usage", "--file", tmp_path).failed(6)
    assert "No such file" in run_in_process("usage", "--file", tmp_path / "none").failed(6)
    assert "No history" in run_in_process(
        "report", "--since", "1h", INFERPULSE_STATE_DIR=tmp_path
    ).failed(5)


def test_after_a_restart_the_node_gives_the_kill_and_names_a_damaged_file(killed, serve, tmp_path):
    state = shutil.copytree(killed.state, tmp_path / "state")
    node = serve(state_dir=state, node_name="gpu-new")
    wait_until(lambda: node.state()["incidents"])
    shown = run_in_process("report", "--url", node.url).out
    assert {"Cause unclean_stop", "Node gpu-k"} < set(rows_of(shown))
    assert f"For a waterfall: inferpulse explain ID --url 127.0.0.1:{node.port}" in shown
    assert "unfinished" in run_in_process("explain", "held", "--url", node.url).out
    assert (
        "no longer kept"
        in run_in_process("explain", killed.served["id"], "--events", "--url", node.url).out
    )
    (state / "history" / "requests-20200101T000000Z-00.sqlite").write_bytes(b"noise" * 1000)
    result = run_in_process("usage", "--url", node.url, "--since", "1h")
    assert re.search(r"gpu-new .*00\.sqlite is damaged", result.err), result


def test_a_damaged_file_is_named_and_does_not_pass_for_an_empty_one(killed, tmp_path):
    state = shutil.copytree(killed.state, tmp_path / "state")
    damaged = state / "history" / "requests-20200101T000000Z-00.sqlite"
    damaged.write_bytes(b"noise" * 1000)
    for command in (["explain", "held"], ["explain"], ["usage"], ["report", "--since", "1d"]):
        result = run_in_process(*command, "--file", state)
        assert result.code == (0 if command == ["explain", "held"] else 6)
        assert result.err.count(f"{damaged} is damaged") == 1
        assert "some records could not be read" in result.out
        assert "is damaged" in run_in_process(*command, "--file", damaged).failed(6)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("INFERPULSE_STATE_DIR", str(state))
        (kept, *warnings) = check_history()
    assert (kept.status, "has requests from" in kept.detail) == ("ok", True)
    assert [("is damaged" in w.detail, "without stopping" in w.detail) for w in warnings] == [
        (True, False),
        (False, True),
    ]


def test_a_node_with_history_off_answers_from_memory_and_says_so(serve):
    node = serve(history=False)
    failed, where = fail_request(node), ["--url", node.url, "--since", "1h"]
    for command in ("explain", "report"):
        shown = run_in_process(command, *where).out
        assert failed["id"] in shown
        assert "keeps no history" in shown
    assert "failed 1 server_error 1" in rows_of(shown)
    assert "istory" in run_in_process("usage", *where).failed(1)
