"""What goes wrong around the server. Each lasts until the node has been seen to notice it."""

import os
import resource
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from tests.support.client import TOKEN
from tests.support.collector import Collector
from tests.support.fake_nvml import LOST, SharedCards
from tests.support.servers import ProcessServer
from tests.support.waiting import wait_until

DETECTION_TIMEOUT_S = 120


@dataclass
class FaultContext:
    node: ProcessServer
    collector: Collector
    cards: SharedCards
    # Blocks until that many more requests have been sent.
    wait_for_requests: Callable[[int], None]

    def exporter_works(self, name: str) -> bool | None:
        works: bool | None = self.node.state().get("exporters", {}).get(name)
        return works

    def wait_for_exporter(self, name: str, works: bool) -> None:
        wait_until(lambda: self.exporter_works(name) is works, DETECTION_TIMEOUT_S, name)

    def wait_for_condition(self, name: str, holds: bool) -> None:
        wait_until(lambda: (name in self.node.health()[2]) is holds, DETECTION_TIMEOUT_S, name)


def lose_companion(node: ProcessServer, wait_for_requests: Callable[[int], None]) -> None:
    """It is killed twice: at work, and after it has been stopped while facts piled up."""
    node.replace_companion()
    wait_for_requests(300)
    os.kill(pid := node.companion_pid(), signal.SIGSTOP)
    wait_for_requests(100)
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: node.companion_pid() != pid, DETECTION_TIMEOUT_S, "another companion")


def killed_companion(context: FaultContext) -> None:
    context.wait_for_requests(300)
    lose_companion(context.node, context.wait_for_requests)
    context.wait_for_requests(1000)


def flapping_collector(context: FaultContext) -> None:
    collector = context.collector
    for mode in ("refuse", "hang", "closed"):
        collector.mode = mode
        if mode == "closed":
            collector.close()
        context.wait_for_exporter("otlp_traces", False)
        collector.mode = "accept"
        if mode == "closed":
            collector.listen()
        context.wait_for_exporter("otlp_traces", True)
        for kept in collector.received.values():
            kept.clear()


def full_disk(context: FaultContext) -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit_files(size: int, *, works: bool) -> bool:
        """Again and again, since the companion may be replaced meanwhile."""
        with suppress(ProcessLookupError):
            resource.prlimit(context.node.companion_pid(), resource.RLIMIT_FSIZE, (size, hard))
        # History is listed only once it has failed.
        history_works = context.exporter_works("history") is not False
        return context.exporter_works("journal") is works and history_works is works

    wait_until(lambda: limit_files(1000, works=False), DETECTION_TIMEOUT_S, "a full disk")
    context.wait_for_requests(1000)
    wait_until(lambda: limit_files(hard, works=True), DETECTION_TIMEOUT_S, "room on the disk")


def faulty_driver(context: FaultContext) -> None:
    cards, card = context.cards, context.cards.gpus[0]
    card.error = LOST
    context.wait_for_condition("device_lost", True)
    context.wait_for_requests(100)
    card.error = 0
    context.wait_for_condition("device_lost", False)

    def is_silent() -> bool:
        """Not by its condition: a replacement whose snapshot a full disk has put off may know of no
        card, or take it to be still lost, until the driver answers."""
        return "driver_silent" in context.node.state()["node"]["warnings"]

    cards.set(blocked=1)
    wait_until(is_silent, DETECTION_TIMEOUT_S, "a silent driver")
    context.wait_for_requests(100)
    cards.set(blocked=0)
    for condition in ("device_degraded", "device_lost"):
        context.wait_for_condition(condition, False)
    card.xid = 13


def drain(context: FaultContext) -> None:
    admin = context.node.admin
    admin.post("/pulse/drain?wait=true&timeout=50ms").raise_for_status()
    context.wait_for_requests(100)
    admin.delete("/pulse/drain").raise_for_status()


def stuck_reader(context: FaultContext) -> None:
    """It is cut off when its queue is full, or when the companion is lost."""

    def progress() -> tuple[int, int]:
        return context.node.http.get("/soak/cut-off").json(), context.node.companion_pid()

    before = progress()
    with socket.socket() as reader:
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        reader.connect(("127.0.0.1", context.node.port))
        request = f"GET /pulse/events HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\n\r\n"
        reader.sendall(request.encode())
        wait_until(lambda: progress() != before, DETECTION_TIMEOUT_S, "a cut-off")


FAULTS = (flapping_collector, full_disk, faulty_driver, drain, stuck_reader)
