"""Parts inside vLLM that write down what really happened, with no help from inferpulse."""

import asyncio
import json
import os
import time
from pathlib import Path
from typing import Any

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.scheduler import Scheduler

from tests.support.scripted_worker import ScriptedWorker

_TICK_S = 0.01
_NOTABLE_S = 0.05


def note(*fact: object) -> None:
    with Path(os.environ["SCRIPTED_WORKER_DIR"], f"facts-{os.getpid()}").open("a") as facts:
        print(json.dumps(fact), file=facts)


class Worker(ScriptedWorker):
    """Notes each step for which the scheduler was refused blocks, or had no slot left."""

    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        self.was_refused = self.was_full = False
        allocate, schedule = KVCacheManager.allocate_slots, Scheduler.schedule

        def allocate_slots(*args: Any, **kwargs: Any) -> Any:
            blocks = allocate(*args, **kwargs)
            self.was_refused |= blocks is None
            return blocks

        def schedule_step(scheduler: Any, *args: Any) -> Any:
            output = schedule(scheduler, *args)
            self.was_full = len(scheduler.running) >= self.scheduler_config.max_num_seqs
            return output

        KVCacheManager.allocate_slots, Scheduler.schedule = allocate_slots, schedule_step

    def add_scheduler_faults(self) -> None:
        """None are injected, and each would read a file for every sequence."""

    def note_step(self, began: float, *facts: Any) -> None:
        if self.was_refused:
            note("kv_full", began)
        elif self.was_full:
            note("batch_full", began)
        self.was_refused = False
        super().note_step(began, *facts)


class Middleware:
    """Blocks the loop when told to. Notes when it was late, and which sends had to wait."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._watch: asyncio.Task[None] | None = None

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        self._watch = self._watch or asyncio.create_task(_watch_loop())
        if scope["path"].startswith("/block/"):
            time.sleep(float(scope["path"].removeprefix("/block/")))  # noqa: ASYNC251 - the fault
        name = dict(scope["headers"]).get(b"x-request-id", b"")[:20].decode()

        async def timed_send(message: Any) -> None:
            began = time.monotonic()
            await send(message)
            if name and (now := time.monotonic()) - began > _NOTABLE_S:
                note("slow_send", began, now, name)

        return await self._app(scope, receive, timed_send)


async def _watch_loop() -> None:
    while True:
        due = time.monotonic() + _TICK_S
        await asyncio.sleep(_TICK_S)
        if (now := time.monotonic()) - due > _NOTABLE_S:
            note("late_loop", due, now)
