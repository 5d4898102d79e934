"""The wrapped app, with subscribers that misbehave and routes that look inside its process."""

import asyncio
import gc
import os
import threading
from collections import Counter, defaultdict
from typing import Any

import pynvml
from fastapi import FastAPI, Request

import inferpulse
from inferpulse.schema.catalogue import OUTCOME_KINDS
from inferpulse.server.http.exchange import Exchange
from tests.support.fake_nvml import FakeDriver
from tests.support.scripted_app import create_app


def create_soak_app() -> FastAPI:
    app, driver = create_app(), FakeDriver(os.environ["FAKE_NVML"])
    pynvml.nvmlLib = driver.library
    pulse = inferpulse.instrument(app)
    pulse.subscribe(lambda event: threading.Event().wait())
    pulse.subscribe(lambda event: 1 / 0, kinds=["request_failed"])
    runtime = pulse._get_runtime()
    kinds: Counter[str] = Counter()
    clients: dict[str | None, str] = {}
    endings: dict[str, list[str]] = defaultdict(list)

    def note(event: inferpulse.Event) -> None:
        kinds[event.kind] += 1
        if event.kind == "request_received":
            clients[event.request_id] = event.data["client_id"]
        elif event.kind in OUTCOME_KINDS:
            ending = f"{OUTCOME_KINDS[event.kind]} {event.data['reason']}"
            endings[clients[event.request_id]].append(ending)

    # Not a subscriber, which may lose events: the checks use this as ground truth.
    runtime.bus.consume_all(note)

    @app.post("/soak/driver")
    async def set_driver_state(request: Request) -> None:
        values = await request.json()
        driver.set(blocked=values.pop("blocked", 0))
        for name, value in values.items():
            setattr(driver.gpus[0], name, value)

    @app.get("/soak/kinds")
    async def count_kinds() -> dict[str, int]:
        return dict(kinds)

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
            "slots": sum(runtime.node_parts.node.gate.demand()),
        }

    return app
