import gzip
import json
import resource
import stat
from pathlib import Path

import msgspec
import pytest

from inferpulse.companion.store.incident_files import read_incident
from inferpulse.companion.store.journal_reader import MAX_LINE_CHARS, JournalReader
from inferpulse.companion.store.saved_files import FormatError
from tests.support.servers import UVICORN, ProcessServer
from tests.support.waiting import wait_until

# Written by the first release of each format. Never change them: add one for a new format.
FIXTURES = Path(__file__).with_name("fixtures")
JOURNAL = FIXTURES / "format-1.jsonl"
EVENTS = [json.loads(line) for line in JOURNAL.read_text().splitlines()]


def test_every_event_is_journalled_and_an_outcome_carries_its_timeline(serve, tmp_path):
    node = serve(journal_dir=tmp_path / "new/journal")
    timeline = node.ended(node.post())
    node.close()
    lines = list(JournalReader(tmp_path / "new/journal"))
    (journalled,) = [line.pop("timeline") for line in lines if "timeline" in line]
    assert lines == msgspec.to_builtins(list(node.events))
    assert journalled.items() <= timeline.items()
    assert journalled["explanation"]
    (path,) = (tmp_path / "new/journal").iterdir()
    assert (path.name[:10], stat.S_IMODE(path.stat().st_mode)) == ("events-v1-", 0o600)


def test_files_rotate_and_the_folder_stays_under_its_cap_without_touching_others(serve, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    node = serve(journal_dir=tmp_path, journal_max_bytes="64KiB")
    for number in range(3000):
        node.pulse.emit("custom.n", n=number)
    node.close()
    sizes = [path.stat().st_size for path in tmp_path.glob("*.jsonl")]
    assert (len(sizes), sum(sizes) <= 65536, (tmp_path / "notes.txt").exists()) == (8, True, True)
    numbers = [event["data"]["n"] for event in JournalReader(tmp_path) if "n" in event["data"]]
    assert numbers == list(range(numbers[0], 3000))


def test_a_folder_that_cannot_be_written_degrades_the_journal_and_it_catches_up(serve, tmp_path):
    (tmp_path / "volume").touch()
    node = serve(journal_dir=tmp_path / "volume/journal")
    node.events.wait_for("telemetry_exporter_degraded", exporters=["journal"])
    assert (node.post().status_code, node.health()[1]) == (200, "accepting")
    (tmp_path / "volume").unlink()
    node.events.wait_for("telemetry_exporter_recovered", exporters=["journal"])
    node.close()
    assert [event["seq"] for event in JournalReader(tmp_path / "volume/journal")] == [
        e.seq for e in node.events
    ]


def test_a_disk_that_fills_in_mid_line_leaves_no_torn_line_and_serving_goes_on(tmp_path):
    with ProcessServer(UVICORN, tmp_path, journal_dir=tmp_path / "journal") as node:
        events = node.wait_until_ready().follow_events()
        # The kernel then writes part of a block and refuses the rest, as on a full disk.
        _, hard = resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (5000, hard))
        assert [node.post().status_code for _ in range(5)] == [200] * 5
        # History fails too, and exporters that fail within one second share an event.
        degraded = "telemetry_exporter_degraded"
        wait_until(lambda: any("journal" in e.data["exporters"] for e in events.of(degraded)))
        resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (hard, hard))
        wait_until(lambda: node.metric("inferpulse_exporter_up", exporter="journal"))
        node.terminate()
        node.process.wait(20)
    reader = JournalReader(tmp_path / "journal")
    kinds = [event["kind"] for event in reader]
    assert (kinds.count("request_completed"), kinds[-1], reader.problems) == (5, "node_stopped", [])


@pytest.mark.parametrize(
    "resave",
    [
        lambda data: data,
        gzip.compress,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\xef\xbb\xbf\n" + data.replace(b"\n", b"\n \n").rstrip(),
        lambda data: gzip.compress(data.decode().encode("utf-16")),
        lambda data: data + b"\0" * 512,
    ],
    ids=["as written", "gzip", "CRLF", "BOM and blank lines", "UTF-16 in gzip", "zero-filled"],
)
def test_a_format_1_journal_opens_whole_however_it_was_passed_around(tmp_path, resave):
    (tmp_path / "copy.txt").write_bytes(resave(JOURNAL.read_bytes()))
    reader = JournalReader(tmp_path / "copy.txt")
    assert (list(reader), reader.problems) == (EVENTS, [])
    assert {event["timeline"]["outcome"] for event in EVENTS if "timeline" in event} == {
        "completed",
        "failed",
    }


def test_a_format_1_incident_opens_whole():
    incident = read_incident(FIXTURES / "format-1-incident.json")
    assert incident == json.loads((FIXTURES / "format-1-incident.json").read_text())
    assert (incident["cause"], incident["requests"][0]["outcome"]) == ("out_of_memory", "failed")


def test_a_bad_line_is_skipped_and_reported_and_costs_no_other(tmp_path):
    good = JOURNAL.read_text().splitlines()[0]
    later = json.dumps({**EVENTS[0], "added": 1, "kind": "new_kind", "source": "new_source"})
    lines = [good, "junk", '{"v": 2}', '{"v": 1}', "x" * (MAX_LINE_CHARS + 5), later, good[:50]]
    (tmp_path / "j.jsonl").write_text("\n".join(lines))
    reader = JournalReader(tmp_path / "j.jsonl")
    assert [event["kind"] for event in reader] == [EVENTS[0]["kind"], "new_kind"]
    assert [(problem.line, problem.why[:12]) for problem in reader.problems] == [
        (2, "not JSON"),
        (3, "format 2, an"),
        (4, "not an event"),
        (5, "longer than "),
        (7, "the last lin"),
    ]


def test_a_cut_gzip_gives_what_it_has_and_a_file_with_no_events_is_an_error(tmp_path):
    (tmp_path / "cut.gz").write_bytes(gzip.compress(JOURNAL.read_bytes() * 20)[:-100])
    reader = JournalReader(tmp_path / "cut.gz")
    assert list(reader)[: len(EVENTS)] == EVENTS
    assert "cut short" in str(reader.problems[-1])
    (tmp_path / "other.csv").write_text("a,b\n1,2\n")
    with pytest.raises(FormatError, match=r"other\.csv, line 1: not JSON"):
        list(JournalReader(tmp_path / "other.csv"))


def test_one_damaged_file_does_not_cost_the_rest_of_its_folder(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(JOURNAL.read_bytes())[:20])
    (tmp_path / "b.jsonl").write_bytes(JOURNAL.read_bytes())
    reader = JournalReader(tmp_path)
    assert (list(reader), [problem.path.name for problem in reader.problems]) == (
        EVENTS,
        ["a.jsonl.gz"],
    )
