import contextlib
import gzip
import stat
import subprocess
import sys

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

import inferpulse
from inferpulse.companion.store.incident_files import MAX_INCIDENTS, read_incident
from inferpulse.companion.store.incidents import MAX_REPEATS
from inferpulse.companion.store.saved_files import FormatError
from inferpulse.testing import capture_events
from tests.support.fake_nvml import GIB, LOST, uuid
from tests.support.frames import STOP, TOKEN
from tests.support.waiting import wait_until

OOM = "CUDA out of memory. Tried to allocate 2.00 GiB"


def incidents_in(folder):
    return [read_incident(path) for path in sorted(folder.glob("incidents/*.json"))]


def test_a_lost_device_leaves_the_requests_events_and_readings_and_the_next_start_says_so(
    fake_driver, serve, tmp_path
):
    node = serve(state_dir=tmp_path, devices="0", gpu_interval="5ms")
    node.events.wait_for("device_ready")
    struck = node.reached(node.stream(script=[TOKEN, {"gate": "never"}]), "first_token_produced")
    fake_driver.gpus[0].error = LOST
    (incident,) = wait_until(lambda: incidents_in(tmp_path))
    assert incident["summary"] == f"{uuid(0)} fell off the bus; 1 request was in flight."
    assert [(r["id"], r["events"][0]["kind"]) for r in incident["requests"]] == [
        (struck["id"], "request_received")
    ]
    assert "device_lost" in [event["kind"] for event in incident["events"]]
    assert incident["device_history"][uuid(0)][-1]["memory_used_bytes"] == 60 * GIB
    (path,) = tmp_path.glob("incidents/*.json")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600

    second = serve(state_dir=tmp_path, devices="off")
    warning = second.events.wait_for("warning_raised", key="previous_incident").data["message"]
    assert incident["summary"] in warning
    assert str(path) in warning
    third = serve(state_dir=tmp_path, devices="off")
    assert wait_until(lambda: third.state()["incidents"])[0]["cause"] == "device_lost"
    when = third.metric("inferpulse_last_incident_timestamp_seconds", cause="device_lost")
    assert when == incident["time"]
    assert not third.events.of("warning_raised")


@pytest.mark.parametrize("hooks", [True, False])
def test_a_stall_is_one_incident(serve, clock, tmp_path, hooks):
    node = serve(clock=clock, state_dir=tmp_path)
    if hooks:
        node.pulse.engine.step()
    node.reached(node.stream(script=[TOKEN, {"gate": "never"}]), "first_token_produced")
    clock.advance(600)
    node.pulse.add_check("another reason", lambda: False)
    node.health()
    node.close()
    assert [one["cause"] for one in incidents_in(tmp_path)] == [
        "engine_stalled" if hooks else "streams_stalled"
    ]


def test_faults_close_together_are_one_incident_and_only_so_many_are_kept(serve, clock, tmp_path):
    node = serve(clock=clock, state_dir=tmp_path)
    for round_number in range(MAX_INCIDENTS + 3):
        clock.advance(31)
        for _ in range(2):
            node.ended(node.post(before=[{"oom": OOM}], model=str(round_number)))
    node.close()
    kept = incidents_in(tmp_path)
    assert len(kept) == MAX_INCIDENTS
    assert [(r["model"], r["reason"]) for r in kept[-1]["requests"]] == [
        ("22", "out_of_memory")
    ] * 2
    assert not list(tmp_path.glob("incidents/.staged*"))


@pytest.mark.parametrize("recovers", [True, False])
def test_a_stall_and_a_later_oom_each_have_their_own_time_and_requests(
    serve, clock, tmp_path, recovers
):
    node = serve(clock=clock, state_dir=tmp_path, stall_timeout=5)
    stalled = [node.stream(script=[TOKEN, {"gate": "go"}, STOP]) for _ in range(3)]
    wait_until(lambda: len(node.app.state.waiting) == 3)
    wait_until(lambda: clock.advance(1) or node.health()[1] == "degraded")
    if recovers:
        node.open_gate("go")
        assert all(map(node.ended, stalled))
    clock.advance(1 if recovers else 10)
    culprit = node.ended(node.post(before=[{"oom": OOM}]))
    node.close()
    stall, oom = incidents_in(tmp_path)
    assert (stall["cause"], stall["in_flight"], len(stall["requests"])) == ("streams_stalled", 3, 3)
    assert (oom["cause"], oom["time"]) == ("out_of_memory", culprit["received_at"])
    assert oom["in_flight"] == len(oom["requests"]) == (1 if recovers else 4)


def test_a_fault_that_keeps_coming_back_does_not_fill_the_folder(serve, clock, tmp_path):
    node = serve(clock=clock, state_dir=tmp_path)
    for _ in range(MAX_REPEATS + 4):
        node.ended(node.post(before=[{"oom": OOM}]))
        node.ended(node.post())
        clock.advance(0.5)
    node.close()
    kept = incidents_in(tmp_path)
    assert [(one["in_flight"], len(one["requests"])) for one in kept] == [(1, 1), (1, 1), (5, 5)]
    assert kept[-1]["summary"].endswith("5 requests were in flight at its faults, which span 2 s.")


def test_the_file_is_written_even_if_the_process_exits_at_once(tmp_path):
    script = f"""
import inferpulse
inferpulse.Pulse(inferpulse.Config(state_dir={str(tmp_path)!r})).engine.died(RuntimeError({OOM!r}))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert incidents_in(tmp_path)[0]["summary"] == (
        "Ran out of GPU memory asking for 2.0 GiB, and the engine died; 0 requests were in flight."
    )


def test_an_app_that_fails_to_start_leaves_an_incident(tmp_path):
    @contextlib.asynccontextmanager
    async def load_model(app):
        raise RuntimeError(OOM)
        yield

    app = FastAPI(lifespan=load_model)
    pulse = inferpulse.instrument(app, inferpulse.Config(state_dir=tmp_path, strict=True))
    with (
        capture_events(pulse) as events,
        pytest.raises(RuntimeError, match="CUDA"),
        TestClient(app),
    ):
        pass
    assert events.of("backend_initialization_failed", cause="out_of_memory")
    assert incidents_in(tmp_path)[0]["summary"].endswith("2.0 GiB, and start-up failed.")


def test_a_folder_that_cannot_be_written_is_a_warning(serve, tmp_path):
    (tmp_path / "incidents").touch()
    node = serve(state_dir=tmp_path)
    assert node.post(before=[{"oom": OOM}]).status_code == 500
    node.events.wait_for("warning_raised", key="incidents")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"format": "inferpulse-incident", "v": 1, "id', "not a whole incident file"),
        # The bytes become the test id, which must be the same in every xdist worker.
        (gzip.compress(b'{"v": 1}' * 50, mtime=0)[:-9], "not a whole incident file"),
        (b"[]", "not an incident file"),
        (b'{"format": "inferpulse-incident", "v": 2}', "has format 2; this release reads 1"),
    ],
)
def test_a_file_that_cannot_be_read_says_why_and_does_not_trouble_a_start(
    serve, tmp_path, content, message
):
    (tmp_path / "incidents").mkdir()
    path = tmp_path / "incidents/incident-1.json"
    path.write_bytes(content)
    with pytest.raises(FormatError, match=message):
        read_incident(path)
    assert serve(state_dir=tmp_path).health()[0] == 200
