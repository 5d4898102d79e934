import contextlib
import subprocess

import pytest

from inferpulse.companion.events.bus import REPLAY_EVENTS
from tests.cli.network import Relay
from tests.cli.running import (
    Running,
    command,
    environment,
    fail_request,
    run_in_process,
)
from tests.support.waiting import wait_until


@pytest.fixture
def relay():
    with contextlib.closing(Relay()) as relay:
        yield relay


def test_it_resumes_without_loss_or_repeats_and_shows_each_gap(serve, relay):
    server, successor = serve(), serve()
    relay.target = server

    def seen(count):
        wait_until(lambda: len(tail.objects) >= count, 60)
        return [item.get("reason") or item["data"]["n"] for item in tail.objects]

    server.pulse.emit("custom.mark", n=0)
    with Running("tail", "--url", relay.address, "--kind", "custom.mark", "--json") as tail:
        tail.wait_for_output("Following")
        # Before any event there is no id to resume from.
        relay.cut()
        server.pulse.emit("custom.mark", n=1)
        relay.target = server
        assert seen(1) == [1]

        relay.cut()
        server.pulse.emit("custom.mark", n=2)
        relay.target = server
        assert seen(2) == [1, 2]

        relay.cut()
        for _ in range(REPLAY_EVENTS + 1):
            server.pulse.emit("custom.filler")
        server.pulse.emit("custom.mark", n=3)
        relay.target = server
        assert seen(4) == [1, 2, "expired", 3]

        relay.cut()
        successor.pulse.emit("custom.mark", n=4)
        relay.target = successor
        assert seen(6) == [1, 2, "expired", 3, "restarted", 4]
        result = tail.interrupt()
    assert result.code == 130
    assert result.err.count("Reconnected") >= 4
    assert "Traceback" not in result.err


def test_a_restart_before_any_event_is_a_gap_and_text_stays_text(serve, relay):
    relay.target, successor = serve(), serve()
    with Running("tail", "--url", relay.address, "--family", "diagnostic") as tail:
        tail.wait_for_output("Following")
        relay.cut()
        successor.post()
        successor.pulse.emit("warning_raised", key="k", message="\x9b2J [red]a=b")
        relay.target = successor
        tail.wait_for_output("key=k")
        gap, *events = tail.out.splitlines()
    assert gap.startswith("-- gap: the node restarted")
    assert events[-1].endswith(' warning_raised key=k message="\ufffd2J [red]a=b"')
    assert "request_received" not in tail.out
    assert events[-1].split()[1] == successor.state()["node"]["name"]


def test_one_request_by_its_client_id(serve):
    server = serve()
    server.post()
    failed = fail_request(server)
    with Running("tail", "--url", server.url, "--request", "broken", "--json") as tail:
        tail.wait_for_output('"request_failed"')
        wait_until(lambda: tail.out.endswith("\n"))
        assert tail.objects == failed["events"]


def test_a_filter_that_could_never_match_is_an_error(serve):
    tail = ["tail", "--url", serve().url]
    assert "request_failed" in run_in_process(*tail, "--kind", "request_faild").failed(2)
    assert "one of request" in run_in_process(*tail, "--family", "gpu").failed(2)
    assert "has the id 'nobody'" in run_in_process(*tail, "--request", "nobody").failed(5)


def test_a_closed_pipe_ends_it_quietly(serve):
    server, pipes = serve(), {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    arguments = command(["tail", "--url", server.url, "--replay"])
    with subprocess.Popen(arguments, env=environment({}), text=True, **pipes) as tail:
        assert "node_starting" in tail.stdout.readline()
        tail.stdout.close()
        server.post()
        assert tail.wait(60) == 141
        assert tail.stderr.read() == f"inferpulse: Following 127.0.0.1:{server.port}.\n"
