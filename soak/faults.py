"""What goes wrong around the server. Each lasts until the node has been seen to notice it."""

import resource
import socket
from collections.abc import Callable
from dataclasses import dataclass

from tests.support.client import TOKEN
from tests.support.collector import Collector
from tests.support.fake_nvml import LOST
from tests.support.servers import ProcessServer
from tests.support.waiting import wait_until

NOTICE_S = 120


@dataclass
class Surroundings:
    node: ProcessServer
    collector: Collector
    # Blocks until that many more requests have been sent.
    let_pass: Callable[[int], None]

    def expect(self, kind: str) -> Callable[[], object]:
        """Returns a function that waits for the next event of that kind."""

        def count() -> int:
            return int(self.node.http.get("/soak/kinds").json().get(kind, 0))

        before = count()
        return lambda: wait_until(lambda: count() > before, NOTICE_S, kind)

    def wait_for_exporter(self, name: str, works: bool) -> None:
        wait_until(lambda: self.node.state()["exporters"].get(name) is works, NOTICE_S, name)

    def steer_driver(self, **values: int) -> None:
        self.node.http.post("/soak/driver", json=values).raise_for_status()


def flapping_collector(around: Surroundings) -> None:
    collector = around.collector
    for mode in ("refuse", "hang", "closed"):
        collector.mode = mode
        if mode == "closed":
            collector.close()
        around.wait_for_exporter("otlp_traces", False)
        collector.mode = "accept"
        if mode == "closed":
            collector.listen()
        around.wait_for_exporter("otlp_traces", True)
        for kept in collector.received.values():
            kept.clear()


def full_disk(around: Surroundings) -> None:
    pid = around.node.process.pid
    _, hard = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (1000, hard))
    around.wait_for_exporter("journal", False)
    around.let_pass(1000)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (hard, hard))
    around.wait_for_exporter("journal", True)


def sick_driver(around: Surroundings) -> None:
    for fault, kind, cure in (
        ({"error": LOST}, "device_lost", {"error": 0}),
        ({"blocked": 1}, "device_degraded", {}),
    ):
        noticed, recovered = around.expect(kind), around.expect("device_recovered")
        around.steer_driver(**fault)
        noticed()
        around.let_pass(100)
        around.steer_driver(**cure)
        recovered()
    around.steer_driver(xid=13)


def drain(around: Surroundings) -> None:
    admin = around.node.admin
    admin.post("/pulse/drain?wait=true&timeout=50ms").raise_for_status()
    around.let_pass(100)
    admin.delete("/pulse/drain").raise_for_status()


def stuck_reader(around: Surroundings) -> None:
    cut_off = around.expect("subscriber_disconnected")
    with socket.socket() as reader:
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        reader.connect(("127.0.0.1", around.node.port))
        request = f"GET /pulse/events HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\n\r\n"
        reader.sendall(request.encode())
        cut_off()


FAULTS = (flapping_collector, full_disk, sick_driver, drain, stuck_reader)
