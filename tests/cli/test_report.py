import gzip
import json
import os
import re

import pytest

from inferpulse_app.sources.recordings import JournalSource
from tests.cli.running import Running, run, run_in_process, without_styles
from tests.support.fake_nvml import LOST, uuid
from tests.support.memory import peak_memory
from tests.support.waiting import wait_until


def write_lines(path, lines):
    path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return path


def outcomes_of(template, durations):
    """A journal of requests that took these times, after a real outcome's line."""
    for seq, duration in enumerate(durations, 1):
        times = {"duration_s": duration, "ttft_s": None}
        data, timeline = template["data"] | times, template["timeline"] | times | {"id": f"r{seq}"}
        yield {**template, "seq": seq, "request_id": f"r{seq}", "data": data, "timeline": timeline}


def completed_line(crashed):
    return next(line for line in crashed.lines if line["kind"] == "request_completed")


def test_with_no_file_it_gives_the_cause_of_the_newest_crash(crashed):
    content = json.loads(crashed.incident.read_text())
    older = crashed.incident.with_name("incident-19990101T000000Z-aa.json")
    older.write_text(json.dumps({**content, "summary": "An older one."}))
    result = run("report", INFERPULSE_STATE_DIR=crashed.incident.parents[1])
    assert (result.code, result.err) == (0, "")
    assert result.out.startswith("The engine died with RuntimeError; 1 request was in flight.\n")
    assert f"File      {crashed.incident}\n" in result.out
    assert crashed.stuck["id"] in result.out
    by_folder = run_in_process("report", crashed.incident.parents[1], "--json").json
    assert by_folder == {"path": str(crashed.incident), "incident": content}


def test_on_a_short_terminal_the_cause_is_not_scrolled_away(crashed):
    with Running("report", crashed.incident, size=(70, 20)) as report:
        rows = without_styles(report.wait().out).splitlines()
    assert rows[-1] == rows[0] == "The engine died with RuntimeError; 1 request was in flight."
    assert f"For a waterfall: inferpulse explain ID --file {crashed.incident}" in rows


def test_a_lost_gpu_is_shown_with_its_last_reading(fake_driver, serve, tmp_path):
    server = serve(state_dir=tmp_path, gpu_interval="20ms")
    wait_until(lambda: [d["status"] for d in server.state()["devices"]] == ["ok", "ok"])
    fake_driver.gpus[1].error = LOST
    wait_until(lambda: server.state()["incidents"])
    shown = run_in_process("report", INFERPULSE_STATE_DIR=tmp_path).out
    assert shown.startswith(f"{uuid(1)} fell off the bus")
    assert "GPU 1     lost, ? of ?, ? busy, ? W, ? C" in shown
    assert re.search(r"GPU 1 +at [\d :-]+: 60.0 GiB of 80.0 GiB, 85% busy, 350 W, 61 C", shown)


def test_with_no_incident_it_says_where_it_looked_and_creates_nothing(tmp_path):
    error = run_in_process("report", INFERPULSE_STATE_DIR=tmp_path / "state").failed(5)
    assert f"No incident in {tmp_path}/state/incidents" in error
    assert not (tmp_path / "state").exists()


def test_a_journal(crashed):
    result = run("report", crashed.journal)
    assert (result.code, result.err) == (0, "")
    rows = [" ".join(line.split()) for line in result.out.splitlines()]
    assert {"completed 2 stop 2", "failed 1 server_error 1", "no outcome 1"} < set(rows)
    assert "Total time <1 ms 10.0 s 10.0 s 10.0 s 2" in rows
    assert rows[rows.index("Slowest") + 2] == crashed.slow["explanation"]
    assert "fatal_native_failure" in result.out
    listed = run_in_process("report", crashed.journal, "--json").json["journal"]["requests"]
    assert [timeline["id"] for timeline in listed["no_outcome"]] == [crashed.stuck["id"]]


def test_percentiles_leave_out_what_is_not_known(crashed):
    durations = [n * 7919 % 1000 / 81 + 1 for n in range(1000)]
    write_lines(crashed.journal, outcomes_of(completed_line(crashed), durations))
    found = run_in_process("report", crashed.journal, "--json", "--limit", 3).json["journal"]
    ranked = sorted(durations)
    exact = {"p50": ranked[499], "p90": ranked[899], "p99": ranked[989], "max": ranked[999]}
    assert found["percentiles"]["duration_s"] == pytest.approx({"count": 1000, **exact}, rel=0.005)
    assert found["percentiles"]["ttft_s"] == {"count": 0, **dict.fromkeys(exact)}
    assert [t["duration_s"] for t in found["requests"]["slowest"]] == ranked[:-4:-1]


def test_memory_does_not_grow_with_the_journal(crashed):
    peaks = []
    # By the first, Python's lists of freed objects are full.
    for count in (2500, 7500):
        durations = (1 + n % 400 / 7 + n / 1e7 for n in range(count))
        lines = outcomes_of(completed_line(crashed), durations)
        receipt = next(line for line in crashed.lines if line["kind"] == "request_received")
        pairs = (
            (
                {**receipt, "seq": 2 * line["seq"] - 1, "request_id": line["request_id"]},
                {**line, "seq": 2 * line["seq"]},
            )
            for line in lines
        )
        write_lines(crashed.journal, (line for pair in pairs for line in pair))
        assert JournalSource([crashed.journal]).events == 2 * count
        peaks.append(peak_memory(lambda: JournalSource([crashed.journal])))
    assert peaks[1] < peaks[0] + 100_000


def test_files_are_told_apart_by_content(crashed, tmp_path):
    content = json.loads(crashed.incident.read_text())
    incident, journal = tmp_path / "a.jsonl", tmp_path / "incident-b.json"
    incident.write_text(json.dumps(content, indent=2, sort_keys=True), encoding="utf-16")
    journal.write_bytes(gzip.compress(crashed.journal.read_bytes()))
    assert run_in_process("report", incident, "--json").json["incident"] == content
    assert run_in_process("report", journal, "--json").json["journal"]["events"] == len(
        crashed.lines
    )


def test_bad_lines_are_skipped_and_told_of_on_stderr(crashed):
    completed_line(crashed)["data"]["duration_s"] = "long"
    text = write_lines(crashed.journal, crashed.lines).read_text()
    crashed.journal.write_text(f"a log line\n{text}{text[:40]}")
    result = run_in_process("report", crashed.journal, "--json")
    found = result.json["journal"]
    assert (result.code, found["skipped_lines"], found["missing_events"]) == (0, 3, 1)
    assert found["outcomes"]["completed"] == 1
    first, torn, mistyped = result.err.splitlines()
    assert "line 1: not JSON" in first
    assert "torn" in torn
    assert "duration_s" in mistyped


def test_files_joined_twice_or_out_of_order_give_the_same_counts(crashed):
    expected = run_in_process("report", crashed.journal, "--json").json["journal"]
    middle = crashed.lines.index(completed_line(crashed))
    write_lines(crashed.journal, crashed.lines[middle:] + crashed.lines)
    result = run_in_process("report", crashed.journal, "--json")
    for name in ("events", "outcomes", "no_outcome", "percentiles", "missing_events"):
        assert result.json["journal"][name] == expected[name]
    assert "repeat" in result.err


def test_a_file_that_cannot_be_read_is_one_line_with_the_cause(crashed, tmp_path):
    incident = json.loads(crashed.incident.read_text())
    mistyped = {**incident, "requests": [{**incident["requests"][0], "duration_s": "long"}]}
    cases = {
        "is empty": b"",
        "not JSON": b"\x00\x01binary\xff\n",
        "cut short": gzip.compress(crashed.journal.read_bytes())[:30],
        "not a whole incident": crashed.incident.read_bytes()[:500],
        "has format 2; this release reads 1": json.dumps({**incident, "v": 2}).encode(),
        "format 2, and this release reads 1": json.dumps({**crashed.lines[0], "v": 2}).encode(),
        "$.requests[0].duration_s": json.dumps(mistyped).encode(),
        "$.time": json.dumps({**incident, "time": 1e300}).encode(),
    }
    path = tmp_path / "file"
    assert "No such file" in run_in_process("report", path).failed(6)
    for cause, content in cases.items():
        path.write_bytes(content)
        assert cause in run_in_process("report", path).failed(6)
        assert cause in run_in_process("explain", "slow", "--file", path).failed(6)
    (tmp_path / "empty").mkdir()
    assert "holds no journal" in run_in_process("report", tmp_path / "empty").failed(6)
    os.mkfifo(tmp_path / "pipe")
    assert "is a pipe" in run_in_process("report", tmp_path / "pipe").failed(6)
