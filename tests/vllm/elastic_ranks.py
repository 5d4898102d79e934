"""A `--middleware` that stands in for the regrouping of GPUs in elastic expert parallelism.

Of two real engine cores, it hides the second until `/scale_elastic_ep` asks for it. The route, the
pauses and vLLM's own flags stay real. `retire` in the worker's folder makes the next scaling
remove this rank, as with an external load balancer.
"""

import asyncio
import os
import signal
from pathlib import Path

from vllm.entrypoints.serve.elastic_ep.middleware import set_elastic_ep_rank_retired


class ElasticRanks:
    def __init__(self, app):
        self.app = app
        self.folder = Path(os.environ["SCRIPTED_WORKER_DIR"])

    async def __call__(self, scope, receive, send):
        if scope["type"] == "lifespan":
            self.take_over(scope["app"].state.engine_client)
        await self.app(scope, receive, send)

    def take_over(self, llm):
        self.client = client = llm.engine_core
        self.cores, client.core_engines = client.core_engines, client.core_engines[:1]
        client.prepare_elastic_ep, client.commit_elastic_ep = self.prepare, self.commit
        parallel = llm.vllm_config.parallel_config
        parallel.enable_elastic_ep, parallel.data_parallel_size = True, 1

    async def prepare(self, size):
        self.size = size

    async def commit(self):
        if (self.folder / "retire").exists():
            set_elastic_ep_rank_retired(True)
            for process in self.client.resources.engine_manager.processes:
                os.kill(process.pid, signal.SIGTERM)
            return
        await self.client.pause_scheduler_async(mode="keep", clear_cache=False)
        while (self.folder / "hold_scaling").exists():  # noqa: ASYNC110 - a file has no event
            await asyncio.sleep(0.01)
        self.client.core_engines = self.cores
        await self.client.resume_scheduler_async()
        self.client.core_engines = self.cores[: self.size]
