"""The wrapped app, with subscribers that misbehave and routes that look inside its process."""

import asyncio
import gc
import os
import threading
from collections import defaultdict
from typing import Any

from fastapi import FastAPI

import inferpulse
from inferpulse.schema.facts import Ended, Fact, Received
from inferpulse.server.http.exchange import Exchange
from tests.support.scripted_app import create_app


def create_soak_app() -> FastAPI:
    app = create_app()
    pulse = inferpulse.instrument(app)
    pulse.subscribe(lambda event: threading.Event().wait())
    pulse.subscribe(lambda event: 1 / 0, kinds=["request_failed"])
    cut_off: list[inferpulse.Event] = []
    # A subscriber's thread starts with its first event, and a late one would look like a leak.
    pulse.subscribe(cut_off.append, kinds=["node_starting", "subscriber_disconnected"])
    runtime = pulse._get_runtime()
    clients: dict[str, str] = {}
    endings: dict[str, list[str]] = defaultdict(list)
    record = runtime.link.record

    def note(fact: Fact) -> None:
        if isinstance(fact, Received):
            clients[fact.request] = fact.client_id or ""
        elif isinstance(fact, Ended):
            endings[clients[fact.request]].append(f"{fact.outcome} {fact.reason}")
        record(fact)

    # The checks hold both the clients and the companion to what the server has recorded.
    runtime.link.record = note

    @app.get("/soak/cut-off")
    async def count_cut_off_readers() -> int:
        return len(cut_off)

    @app.get("/soak/endings")
    async def list_endings() -> dict[str, list[str]]:
        return dict(endings)

    @app.get("/soak/resources")
    async def resource_counts() -> dict[str, Any]:
        gc.collect()
        return {
            "tasks": len(asyncio.all_tasks()),
            # asyncio's own pool grows on demand, up to a fixed size.
            "threads": sum(not t.name.startswith("asyncio_") for t in threading.enumerate()),
            "descriptors": len(os.listdir("/proc/self/fd")),
            "exchanges": sum(type(found) is Exchange for found in gc.get_objects()),
            "slots": sum(runtime.node.gate.demand()),
        }

    return app
