"""What a webhook on loopback is told, and when."""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

import inferpulse
from inferpulse.companion.alerts import alerts, sending
from inferpulse.testing import ManualClock
from tests.cli.running import run_in_process
from tests.companion.starting import Server
from tests.companion.test_faults import has_ended
from tests.support.frames import ANSWER, TOKEN
from tests.support.inside import companion_of
from tests.support.servers import UVICORN
from tests.support.waiting import free_port, wait_until

SECRET = "s3cr3t"
BACK = "inferpulse on gpu-1: resolved: it is serving again."


class Webhook(ThreadingHTTPServer):
    """It answers with each of `statuses`, and then with 200."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/{SECRET}"
        self.taken, self.headers, self.statuses = [], [], []
        self.may_answer = threading.Event()
        self.may_answer.set()

    @property
    def texts(self):
        return [body["text"] for body in self.taken]

    def got(self, count):
        wait_until(lambda: len(self.taken) >= count, 60)
        return self.texts


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        hook, body = self.server, self.rfile.read(int(self.headers["content-length"]))
        hook.headers.append(self.headers)
        hook.may_answer.wait()
        if (status := hook.statuses.pop(0) if hook.statuses else 200) == 200:
            hook.taken.append(json.loads(body))
        self.send_response(status)
        self.send_header("location", "/elsewhere")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def new_hook(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(sending, "FIRST_RETRY_S", 0.01)
    hooks = []

    def start():
        hooks.append(hook := Webhook())
        threading.Thread(target=hook.serve_forever, args=(0.01,), daemon=True).start()
        return hook

    yield start
    for hook in hooks:
        hook.may_answer.set()
        hook.shutdown()
        hook.server_close()


@pytest.fixture
def hook(new_hook):
    return new_hook()


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def node(hook, serve, clock):
    settings = {"tenant_from": "header:x-team", "first_token_target": 1}
    node = serve(clock=clock, alert_url=hook.url, node_name="gpu-1", **settings)
    assert node.health()[0] == 200
    return node


def all_told(node, hook):
    """Sends whatever is left, so that a message too many would show."""
    companion_of(node.pulse).alerts.close(30)
    return hook.texts


def ask(node, count, *, fails=False, team="chat"):
    script = [TOKEN] if fails else ANSWER  # a stream with no ending
    for _ in range(count):
        node.post(request_headers={"x-team": team}, script=script)
    wait_until(lambda: node.state()["in_flight"] == 0)


@pytest.mark.parametrize("with_companion", [False, True])
def test_a_kill_is_one_message_and_the_next_start_one_more(tmp_path, hook, with_companion):
    settings = {"alert_url": hook.url, "node_name": "gpu-1"}
    with Server(UVICORN, tmp_path, **settings) as node:
        node.wait_until_ready().post()
        wait_until(lambda: node.state()["history"]["working"])
        companion = psutil.Process(node.companion_pid())
        if with_companion:
            os.killpg(node.process.pid, signal.SIGKILL)
        node.process.kill()
        node.process.wait()
        wait_until(lambda: has_ended(companion), 60)
    assert len(hook.texts) == (0 if with_companion else 1)
    with Server(UVICORN, tmp_path, **settings) as node:
        (incident,) = wait_until(lambda: node.wait_until_ready().state()["incidents"])
        hook.got(2)
        node.terminate()
        node.process.wait(60)
    killed, back = hook.texts
    assert "ended without stopping" in killed
    assert (incident["id"] in killed, back) == (True, BACK)


@pytest.mark.parametrize(
    ("program", "told"),
    [
        ("pulse.engine.failed_to_start(); os._exit(0)", "Start-up failed"),
        ("pulse.engine.died()", "The engine died"),
    ],
)
def test_a_process_that_is_about_to_end_tells_why_first(hook, program, told):
    program = f"import inferpulse, os; pulse = inferpulse.Pulse(); {program}"
    env = {**os.environ, "INFERPULSE_ALERT_URL": hook.url}
    subprocess.run([sys.executable, "-c", program], env=env, check=True)
    (text,) = hook.texts
    assert told in text


def test_an_incident_that_makes_the_node_unready_is_one_message(node, hook, clock):
    node.pulse.emit("device_lost", device="GPU-0", xid=79)
    clock.advance(1)
    (text,) = hook.got(1)
    assert "GPU-0 fell off the bus (Xid 79)" in text
    assert text.endswith("The node is unready (device_lost).")
    clock.advance(60)
    node.pulse.emit("device_recovered", device="GPU-0")
    clock.advance(2)
    assert all_told(node, hook) == [text, BACK]


def test_readiness_is_told_only_if_nobody_asked_and_it_lasts(node, hook, clock):
    def fail_for(seconds):
        is_well.clear()
        wait_until(lambda: node.health()[0] == 503)
        clock.advance(seconds)
        is_well.set()
        wait_until(lambda: "check_failed" not in node.health()[2])
        clock.advance(2)

    is_well = threading.Event()
    node.pulse.add_check("database", is_well.is_set)
    fail_for(1)
    node.admin.post("/pulse/drain").raise_for_status()
    clock.advance(10)
    node.admin.delete("/pulse/drain").raise_for_status()
    fail_for(4)
    unready, back = all_told(node, hook)
    assert unready.startswith("inferpulse on gpu-1: it has been unready since 2027-01-15 08:00:1")
    assert (unready.endswith("UTC (check_failed)."), back) == (True, BACK)


def test_burning_targets_are_one_message_and_their_end_one_more(node, hook, clock):
    def ask_mixed(count):
        for _ in range(count):  # so that no streak of failures degrades the node
            ask(node, 1, fails=True, team="<!channel>")
            ask(node, 1, team="<!channel>")
            ask(node, 6, team="batch")

    ask(node, 1, team="<!channel>")
    ask_mixed(9)
    clock.advance(2)
    assert "targets_burning" not in node.state()["node"]["warnings"]
    ask_mixed(1)
    clock.advance(2)
    assert "targets_burning" in node.state()["node"]["warnings"]
    clock.advance(100)  # silence is no recovery
    assert "targets_burning" in node.state()["node"]["warnings"]
    ask(node, 1, team="<!channel>")
    clock.advance(2)
    assert "targets_burning" not in node.state()["node"]["warnings"]
    assert all_told(node, hook) == [
        "inferpulse on gpu-1: targets are being missed: in 5 minutes, 10 of 21 requests of "
        "__channel_ missed, most often for failed (targets_burning).",
        "inferpulse on gpu-1: resolved: targets are no longer being missed at that rate "
        "(targets_burning).",
    ]


def test_a_storm_of_incidents_is_limited_and_none_goes_uncounted(node, hook, clock):
    def storm(count):
        for n in range(count):
            incident = {"id": f"i{n}", "time": 0, "summary": "It broke."}
            companion_of(node.pulse).alerts.note_incident(incident)

    storm(alerts.BURST + 3)
    clock.advance(alerts.INTERVAL_S + 2)
    assert "as i7. 2 more came before it" in hook.got(alerts.BURST + 1)[-1]
    storm(2)
    assert len(all_told(node, hook)) == alerts.BURST + 2
    assert "as i1. 1 more came before it" in hook.texts[-1]


def test_an_address_that_hangs_or_fails_holds_up_nothing_and_stays_secret(new_hook, serve, caplog):
    caplog.set_level(logging.DEBUG)
    hung, flaky, gone = new_hook(), new_hook(), new_hook()
    hung.may_answer.clear()
    flaky.statuses, gone.statuses = [500, 429], [404]
    node = serve(alert_url=f"{hung.url}, {flaky.url} {gone.url}")
    node.pulse.engine.died()
    assert "The engine died" in flaky.got(1)[0]
    wait_until(lambda: node.state()["exporters"].get("alert_2"))
    wait_until(lambda: node.state()["exporters"].get("alert_3") is False)
    hung.may_answer.set()
    assert all_told(node, hung) == flaky.texts
    assert [len(one.headers) for one in (hung, flaky, gone)] == [1, 3, 1]
    wait_until(lambda: "alert_3 is failing" in caplog.text)
    companion_of(node.pulse).incidents.flush()
    (incident,) = node.state()["incidents"]
    saved = node.admin.get(f"/pulse/incidents/{incident['id']}").text
    assert SECRET not in f"{caplog.text}{node.state()}{saved}{node.pulse.config!r}"


def test_doctor_sends_a_test_only_when_asked(new_hook, serve):
    def doctor(*flags):
        result = run_in_process("doctor", "--url", url, "--json", *flags, INFERPULSE_ALERT_URL=urls)
        assert SECRET not in result.out + result.err
        return [(f["status"], f["detail"]) for f in result.json["checks"] if f["check"] == "alerts"]

    plain, moved, apprise, url = new_hook(), new_hook(), new_hook(), serve().url
    moved.statuses = [302]
    urls = [plain.url.replace("//", "//me:p%40ss@"), moved.url, apprise.url.replace("http", "json")]
    urls = ",".join([*urls, f"http://127.0.0.1:{free_port()}/{SECRET}"])
    assert [status for status, _ in doctor()] == ["info"]
    assert not plain.taken
    assert doctor("--test-alert") == [
        ("ok", "alert_1 took the test"),
        ("fail", "alert_2 did not take the test: HTTP 302"),
        ("ok", "alert_3 took the test"),
        ("fail", "alert_4 did not take the test: connection refused"),
    ]
    assert plain.taken == [{"text": apprise.taken[0]["message"]}]
    assert plain.headers[0]["authorization"] == "Basic bWU6cEBzcw=="


FIRST, SECOND = "https://a.example/x?to=1,2", "json://b.example/y"


@pytest.mark.parametrize(
    "given",
    [
        f"{FIRST},{SECOND}",
        f" {FIRST} ,\n {SECOND},\n",
        f'"{FIRST} {SECOND} {FIRST}"',
        json.dumps([FIRST, SECOND]),
        [FIRST, SECOND],
    ],
)
def test_addresses_as_people_write_them(given):
    urls = inferpulse.Config(alert_url=given).alert_url
    assert [url.get_secret_value() for url in urls] == [FIRST, SECOND]
    assert inferpulse.Config(alert_url=urls).alert_url == urls


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (f"hooks.example/{SECRET}", "number 1 does not begin with a scheme"),
        (f"{FIRST} https:///{SECRET}", "number 2 is not valid"),
        (f"https://a.example:x/{SECRET}", "number 1 is not valid"),
        (f"nosuch://{SECRET}", "is not one that Apprise takes"),
    ],
)
def test_a_bad_address_is_refused_and_not_quoted(given, cause):
    with pytest.raises(inferpulse.ConfigError, match=cause) as refusal:
        inferpulse.Config(alert_url=given)
    assert SECRET not in str(refusal.value)


def test_another_scheme_with_no_apprise_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "apprise", None)
    with pytest.raises(inferpulse.ConfigError, match="needs the extra `alerts`"):
        inferpulse.Config(alert_url=SECOND)
