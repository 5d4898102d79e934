"""Two replicas behind the real HAProxy, with retries off."""

import concurrent.futures
import contextlib
import csv
import socket
import threading

import pytest

from tests.support.frames import ANSWER, TOKEN
from tests.support.servers import UVICORN, ProcessServer
from tests.support.system_programs import program
from tests.support.waiting import free_port, wait_until

MAX_REQUESTS_PER_CLIENT = 2000
CONFIG = """
global
    stats socket ipv4@127.0.0.1:{stats} level user
defaults
    mode http
    retries 0
    timeout connect 5s
    timeout client 60s
    timeout server 60s
    timeout check 5s
listen llm
    bind 127.0.0.1:{front}
    option httpchk GET /health
    default-server check inter 200ms fall 1 rise 1 weight 100 agent-check agent-inter 200ms
    server a 127.0.0.1:{a[0]} agent-port {a[1]}
    server b 127.0.0.1:{b[0]} agent-port {b[1]}
"""


class Fleet:
    def __init__(self, folder, resources):
        self.folder, self.resources = folder, resources
        self.ports = {name: (free_port(), free_port()) for name in "ab"}
        self.replicas = {name: self.start(name) for name in "ab"}
        front, self.stats = free_port(), free_port()
        (folder / "haproxy.cfg").write_text(
            CONFIG.format(front=front, stats=self.stats, **self.ports)
        )
        command = [program("haproxy"), "-db", "-f", "haproxy.cfg"]
        balancer = ProcessServer(command, folder, port=front)
        self.balancer = resources.enter_context(balancer).wait_until_ready()

    def start(self, name):
        port, agent_port = self.ports[name]
        command = [*UVICORN, "--timeout-keep-alive", "120"]
        settings = {"agent_port": agent_port, "drain_notice": 3, "max_concurrent": 20}
        replica = ProcessServer(command, self.folder, port=port, **settings)
        return self.resources.enter_context(replica).wait_until_ready()

    def view_of(self, name):
        with socket.create_connection(("127.0.0.1", self.stats)) as connection:
            connection.sendall(b"show stat\n")
            rows = csv.DictReader(connection.makefile())
            row = next(row for row in rows if row["svname"] == name)
        return row["status"].split()[0], int(row["weight"])


@pytest.fixture
def fleet(tmp_path):
    with contextlib.ExitStack() as resources:
        yield Fleet(tmp_path, resources)


@pytest.mark.system("haproxy")
def test_a_rolling_restart_under_streaming_load_loses_and_cuts_nothing(fleet):
    done, script = threading.Event(), [{"repeat": TOKEN, "times": 40, "pause": 0.01}, *ANSWER]
    expected = TOKEN * 40 + "".join(ANSWER)

    def keep_streaming():
        for count in range(MAX_REQUESTS_PER_CLIENT):
            if done.is_set():
                return count
            response = fleet.balancer.post(stream=True, script=script)
            assert (response.status_code, response.text) == (200, expected)
        raise AssertionError("the restart never ended")

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(keep_streaming) for _ in range(8)]
        try:
            for name, old in dict(fleet.replicas).items():
                wait_until(lambda old=old: old.state()["in_flight"])
                events = old.follow_events()
                old.terminate()
                old.process.wait(30)
                stopped = events.wait_for("node_stopped").data
                assert (stopped["finished"] > 0, stopped["cut"]) == (True, 0)
                new = fleet.start(name)
                wait_until(lambda new=new: new.state()["totals"]["completed"] >= 8)
        finally:
            done.set()
    assert min(client.result() for client in clients) > 5


@pytest.mark.system("haproxy")
def test_the_agent_port_sets_weight_drains_and_restores(fleet):
    replica = fleet.replicas["a"]
    wait_until(lambda: fleet.view_of("a") == ("UP", 100))
    for _ in range(5):
        replica.stream(script=[{"gate": "never"}])
    wait_until(lambda: fleet.view_of("a") == ("UP", 75))
    replica.admin.post("/pulse/drain")
    with socket.create_connection(("127.0.0.1", fleet.ports["a"][1])) as agent:
        assert agent.recv(100) == b"up drain\n"
    wait_until(lambda: fleet.view_of("a")[0] != "UP")
    replica.admin.delete("/pulse/drain")
    wait_until(lambda: fleet.view_of("a") == ("UP", 75))


def test_an_agent_port_that_is_taken_is_a_warning_and_is_tried_again(serve):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        node = serve(agent_port=squatter.getsockname()[1])
        node.events.wait_for("warning_raised", key="agent_port")
        assert node.post().status_code == 200
    node.events.wait_for("warning_cleared", key="agent_port")
