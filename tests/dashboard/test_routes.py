"""The dashboard's files and the incident route, without a browser."""

import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.servers import ROOT
from tests.support.waiting import wait_until

STATIC = ROOT / "middleware/inferpulse/dashboard/static"


def test_every_file_is_served_without_a_token_under_a_strict_policy(serve):
    node = serve()
    for file in STATIC.iterdir():
        path = "" if file.name == "index.html" else f"static/{file.name}"
        response = node.http.get(f"/pulse/{path}")
        assert response.content == file.read_bytes()
        policy = response.headers["content-security-policy"]
        assert policy.startswith("default-src 'none'; script-src 'self'; style-src 'self';")
        assert "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy


def test_an_unchanged_file_is_not_sent_again(serve):
    node = serve()
    headers = {"if-none-match": node.http.get("/pulse/static/main.js").headers["etag"]}
    assert node.http.get("/pulse/static/main.js", headers=headers).status_code == 304
    assert node.http.get("/pulse/static/api.js", headers=headers).status_code == 200


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("GET", "/pulse/static/..%2Fadmin.py"),
        ("GET", "/pulse/static/missing.js"),
        ("GET", "/pulse/incidents"),
        ("GET", "/pulsed"),
        ("POST", "/pulse/"),
    ],
)
def test_anything_else_is_left_to_the_app(serve, method, path):
    response = serve().http.request(method, path)
    assert (response.status_code, response.json()) == (404, {"detail": "Not Found"})


def test_an_incident_is_served_by_id_to_the_admin_alone(serve):
    node = serve()
    node.pulse.emit("device_lost", device="GPU-0", xid=79)
    (listed,) = wait_until(lambda: node.state()["incidents"])
    path = f"/pulse/incidents/{listed['id']}"
    assert node.http.get(path).status_code == 401
    assert node.admin.get(path).json()["triggers"][0]["data"]["xid"] == 79

    unknown = node.admin.get("/pulse/incidents/..%2Fadmin-token")
    assert (unknown.status_code, unknown.json()["error"]["code"]) == (404, "not_found")
    Path(listed["path"]).unlink()
    gone = node.admin.get(path)
    assert gone.status_code == 404
    assert "file cannot be read" in gone.json()["error"]["message"]


def test_events_can_be_polled_for_without_holding_a_connection(serve):
    node = serve()

    def poll(**headers):
        text = node.admin.get("/pulse/events?replay=true&follow=false", headers=headers).text
        return re.findall("^id: (.*)", text, re.M), re.findall('"kind":"(custom[^"]*)', text)

    node.pulse.emit("custom.first")
    ids, kinds = poll()
    assert kinds == ["custom.first"]
    node.pulse.emit("custom.second")
    assert poll(**{"last-event-id": ids[-1]})[1] == ["custom.second"]
    assert node.state()["events"]["subscribers"] == 0


def test_a_quiet_stream_sends_keep_alives_as_often_as_it_is_asked_to(serve):
    # The default of 15 s would run into the client's timeout.
    with serve().admin.stream(
        "GET", "/pulse/events?kind=device_lost&keep_alive=1", timeout=12
    ) as s:
        assert ": keep-alive" in s.iter_lines()


@pytest.mark.parametrize(
    ("query", "message"),
    [("follow=false", "add replay=true"), ("keep_alive=10ms", "from 1 s to 15 s")],
)
def test_a_bad_way_to_read_events_is_refused(serve, query, message):
    response = serve().admin.get(f"/pulse/events?{query}")
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


def test_the_wheel_holds_every_file(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        shipped = {name for name in wheel.namelist() if "/static/" in name}
    assert shipped == {f"inferpulse/dashboard/static/{file.name}" for file in STATIC.iterdir()}
    assert "inferpulse/dashboard/static/index.html" in shipped
