"""What an app sees is the same wherever the companion runs. Nothing here applies facts inline."""

import os
import threading

import psutil
import pytest

import inferpulse
from tests.support.client import TOKEN, in_order
from tests.support.inside import server_of
from tests.support.scripted_app import create_app
from tests.support.servers import ThreadServer
from tests.support.waiting import wait_until

LIFE = ["request_received", "first_token_produced", "request_completed"]


@pytest.fixture
def start(tmp_path):
    nodes = []

    def start(companion, prepare=lambda pulse: None):
        app = create_app()
        settings = {"admin_token": TOKEN, "strict": True, "state_dir": tmp_path}
        prepare(inferpulse.instrument(app, inferpulse.Config(companion=companion, **settings)))
        nodes.append(ThreadServer(app))
        return nodes[-1]

    yield start
    for node in nodes:
        node.close()


@pytest.mark.parametrize("companion", ["auto", "thread"])
def test_a_wrapped_app_starts_no_process(start, companion):
    found = start(companion).state()["companion"]
    assert found == {"placement": "thread", "pid": os.getpid(), "lost_facts": 0}


def test_the_process_yields_the_cpu_and_ends_with_its_server(start):
    node = start("process")
    companion = psutil.Process(node.companion_pid())
    assert companion.ppid() == os.getpid()
    assert companion.nice() == min(psutil.Process().nice() + 5, 19)
    node.close()
    wait_until(lambda: not companion.is_running() or companion.status() == psutil.STATUS_ZOMBIE)


@pytest.mark.parametrize("companion", ["thread", "process"])
def test_subscribers_run_in_the_server_and_get_each_event_once_in_order(start, companion):
    seen, on_loop, pulses = [], [], []

    async def note(event):
        on_loop.append((event.kind, threading.current_thread()))

    def prepare(pulse):
        pulses.append(pulse)
        pulse.subscribe(seen.append)
        pulse.subscribe(note, kinds="request_completed")

    node = start(companion, prepare)
    node.post()
    pulses[0].emit("custom.deployed", version=3)
    wait_until(lambda: on_loop)
    node.close()
    kinds = [event.kind for event in seen]
    assert in_order(["node_starting", "node_accepting_requests", *LIFE, "node_stopped"], kinds)
    assert [kinds.count(kind) for kind in ("node_starting", *LIFE)] == [1] * 4
    numbers = [event.seq for event in seen]
    assert numbers == sorted(set(numbers))
    assert [event.data for event in seen if event.kind == "custom.deployed"] == [{"version": 3}]
    assert on_loop == [("request_completed", node._thread)]


@pytest.mark.parametrize("companion", ["thread", "process"])
def test_a_query_knows_of_every_request_that_was_answered_before_it(start, companion):
    node = start(companion)
    for sent in range(1, 21):
        assert node.timeline(node.post())["output_tokens"] == 3
        assert node.metric("inferpulse_requests_total") == sent


def test_facts_reach_the_process_while_the_loop_that_was_sending_them_is_blocked(start):
    pulses, arrived = [], threading.Event()

    def prepare(pulse):
        pulses.append(pulse)
        pulse.subscribe(lambda event: arrived.set(), kinds="custom.late")

    def block():
        pulses[0].emit("custom.late")
        results.append(arrived.wait(20))

    node, results = start("process", prepare), []
    node.send_raw("open", script=[{"gate": "never"}])
    runtime = server_of(pulses[0])
    wait_until(lambda: runtime.link._loop_sent_at > 0)
    runtime.loop.call_soon_threadsafe(block)
    assert wait_until(lambda: results, 30) == [True]
