"""One process, over HTTP/1.1 or HTTP/2, while everything around it fails."""

import random
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import psutil

from inferpulse.companion.store.journal_reader import JournalReader
from soak import checks
from soak.client import AnyClient, Client
from soak.faults import FAULTS, FaultContext, killed_companion
from soak.http2_client import Http2Clients
from soak.load import Load, baseline, show
from soak.mix import UNWRAPPED_APP, make_plans
from tests.history.saved import SavedHistory
from tests.support import fake_nvml
from tests.support.collector import Collector
from tests.support.servers import BIN, ProcessServer
from tests.support.waiting import wait_until

SETTINGS = {
    "max_concurrent": 24,
    "max_queue": 4,
    "request_timeout": 2,
    "export_interval": 0.5,
    "export_timeout": 1,
    "sample_ratio": 0.1,
    "gpu_interval": 0.05,
    "devices": 0,
    "journal_max_bytes": "16MiB",
    "strict": 0,
}


def uvicorn(factory: str) -> list[object]:
    quiet = "--log-level", "critical", "--timeout-keep-alive", "600"
    return [BIN / "uvicorn", "--factory", factory, "--port", "{port}", *quiet]


def hypercorn(factory: str) -> list[object]:
    config = Path(__file__).with_name("hypercorn.toml")
    return [BIN / "hypercorn", f"{factory}()", "--bind", "127.0.0.1:{port}", "--config", config]


def soak_http1(requests: int, folder: Path) -> list[str]:
    return _soak(requests, folder, "process", uvicorn, lambda port: partial(Client, port))


def soak_http2(requests: int, folder: Path) -> list[str]:
    return _soak(requests, folder, "thread", hypercorn, lambda port: Http2Clients(port).new_client)


def _has_clients(node: ProcessServer) -> bool:
    sockets = psutil.Process(node.process.pid).net_connections("tcp")
    return any(one.raddr and one.laddr.port == node.port for one in sockets)


def _soak(
    requests: int,
    folder: Path,
    companion: str,
    command: Callable[[str], list[object]],
    clients_of: Callable[[int], Callable[[], AnyClient]],
) -> list[str]:
    with ExitStack() as stack:
        collector = Collector("http").listen()
        stack.callback(collector.close)
        cards = fake_nvml.SharedCards(fake_nvml.build(folder), folder)
        settings = {**SETTINGS, "endpoint": collector.endpoint, "journal_dir": folder / "journal"}
        # A replacement looks for the rows since the last snapshot, which a full disk puts off.
        settings["history_max_bytes"] = "4MiB" if companion == "thread" else "32MiB"
        app = command("soak.server:create_soak_app")
        node = ProcessServer(app, folder, env=cards.env, companion=companion, **settings)
        stack.enter_context(node)
        for client in (node.http, node.admin):  # or the leak check would count our own connections
            client.headers["connection"] = "close"
        with ProcessServer(command(UNWRAPPED_APP), folder) as bare:
            unwrapped = baseline(bare, clients_of(bare.port)(), make_plans(random.Random(1)))
        load = Load(clients_of(node.wait_until_ready().port), unwrapped)

        load.apply(lambda: load.sent >= 300)
        wait_until(
            lambda: (
                len(node.state()["exporters"]) == 4 and not checks.resource_counts(node)["slots"]
            )
        )
        node.usage()  # which starts the thread that reads history
        wait_until(lambda: not _has_clients(node))
        before = checks.resource_counts(node)

        def cause(fault: Callable[[FaultContext], None], wait: Callable[[int], None]) -> None:
            fault(FaultContext(node, collector, cards, wait))

        chosen = (*FAULTS, killed_companion) if companion == "process" else FAULTS
        faults = {fault.__name__: partial(cause, fault) for fault in chosen}
        rounds = load.apply_with_faults(requests, faults)

        problems = list(checks.leaks(lambda: checks.resource_counts(node), before))
        endings = node.http.get("/soak/endings").json()
        problems += [
            *checks.each_request(load.seen, endings),
            *checks.totals(node, load.sent, endings),
        ]
        load.show()
        show("faults", rounds)
        show("outcomes", Counter(ending for found in endings.values() for ending in found))
        print(f"at rest, before the faults: {before}")
        usage = node.usage()
        problems += checks.clean_exit(node)
        problems += checks.history(SavedHistory(node.state_dir), usage, endings)
        return [*problems, *checks.journal(JournalReader(folder / "journal"))]
