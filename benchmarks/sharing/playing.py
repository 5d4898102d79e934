"""Plays the loads that the simulated engine is given on real vLLM and SGLang."""

import asyncio
import functools
import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import aiohttp

from inferpulse_app.simulation.engine import EngineShape
from inferpulse_app.simulation.job import Ask
from tests.admission.loads import Client, Load, Outcome
from tests.support import sglang_server, vllm_server
from tests.support.engine_server import MODEL, EngineServer
from tests.support.prompts import text
from tests.support.servers import BIN
from tests.support.waiting import wait_until

ENGINES = ("vllm", "sglang")
_KEY = "benchmark-key"
# One that the scripted worker does not otherwise make.
_STOP_TOKEN = 3000


@contextmanager
def started(engine: str, shape: EngineShape, timing: str, admission: str) -> Iterator["Player"]:
    env = {"SCRIPTED_TIMING": timing, "SCRIPTED_OVERLAP": "1", "SCRIPTED_WORKER_DIR": ""}
    if engine == "vllm":
        kind, env = vllm_server.VllmServer, vllm_server.LONG_CONTEXT_ENV | env
        command = [BIN / "inferpulse", "serve", MODEL, *vllm_server.LONG_CONTEXT]
        command += ["--enable-prefix-caching", "--max-num-seqs", shape.slots]
        command += ["--num-gpu-blocks-override", shape.kv_tokens // 16]
        command += ["--disable-uvicorn-access-log"]
    else:
        kind, env = sglang_server.SglangServer, sglang_server.SCRIPTED_ENV | env
        command = sglang_server.serve_command(*sglang_server.SCRIPTED, "--log-level", "warning")
        command += ["--context-length", shape.context_tokens, "--max-total-tokens", shape.kv_tokens]
        command += ["--chunked-prefill-size", shape.step_tokens]
        command += ["--max-running-requests", shape.slots]
    with tempfile.TemporaryDirectory() as name:
        (file := Path(name, "tenants.json")).write_text("{}")
        settings = {"admission": admission, "tenant_from": "header:x-team", "tenants_file": file}
        command += ["--api-key", _KEY]
        with kind(command, Path(name), env=env, strict=0, console="off", **settings) as server:
            yield Player(server.wait_until_ready(), file, stops_early=engine == "vllm")


class Player:
    def __init__(self, server: EngineServer, tenants_file: Path, *, stops_early: bool) -> None:
        """Only the scripted vLLM can end an answer before its `max_tokens`."""
        self.server, self._tenants_file, self._stops_early = server, tenants_file, stops_early

    def play(self, load: Load) -> list[Outcome]:
        wait_until(lambda: self.server.state()["in_flight"] == 0, 60)
        self._tenants_file.write_text(json.dumps(load.tenants))
        time.sleep(1.5)  # until it has been read
        self._outcomes: list[Outcome] = []
        self._by_id: dict[str | None, Outcome] = {}
        asyncio.run(self._play(load))
        found = self.server.admin.get("/pulse/requests?limit=1000").json()["requests"]
        for one in found:
            if one["id"] in self._by_id and one["ttft_s"] and one["predicted_ttft_s"]:
                error = abs(one["predicted_ttft_s"] / one["ttft_s"] - 1)
                self._by_id[one["id"]].prediction_error = error
        return self._outcomes

    async def _play(self, load: Load) -> None:
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        async with aiohttp.ClientSession(self.server.url, connector=connector) as self._session:
            self._began, self._seconds = time.monotonic(), load.seconds
            tasks = [asyncio.create_task(self._take_turns(client)) for client in load.clients]
            done, pending = await asyncio.wait(tasks, timeout=load.seconds + load.grace_s)
            for task in pending:
                task.cancel()
            await asyncio.gather(*pending, return_exceptions=True)
            for task in done:
                task.result()

    def _now(self) -> float:
        return time.monotonic() - self._began

    async def _take_turns(self, client: Client) -> None:
        await asyncio.sleep(client.start_s - self._now())
        for ask, pause_s in client.turns():
            if self._now() >= self._seconds:
                return
            body = self._body(ask)
            self._outcomes.append(outcome := Outcome(ask, self._now()))
            while (wait_s := await self._send(outcome, body)) and client.retries:
                await asyncio.sleep(wait_s)
                if self._now() >= self._seconds:
                    return
            await asyncio.sleep(pause_s)

    def _body(self, ask: Ask) -> bytes:
        prompt = " ".join(_words(mark, size) for mark, size in ask.blocks)
        # Greedy, since SGLang would take longer to sample on a CPU than a step is meant to last.
        body = {"model": MODEL, "prompt": prompt, "stream": True, "max_tokens": ask.output}
        body |= {
            "n": ask.choices,
            "temperature": 0.5 if ask.choices > 1 and self._stops_early else 0,
        }
        if ask.max_tokens != ask.output and self._stops_early:
            limit = min(ask.max_tokens or 30_000, 32_000 - ask.prompt_tokens)
            body |= {"max_tokens": limit, "min_tokens": ask.output, "stop_token_ids": [_STOP_TOKEN]}
        return json.dumps(body).encode()

    async def _send(self, outcome: Outcome, body: bytes) -> int:
        """Returns the `Retry-After` of a refusal."""
        ask, first_at, words = outcome.ask, None, 0
        headers = {"x-team": ask.tenant or "", "content-type": "application/json"}
        headers["authorization"] = f"Bearer {'wrong' if ask.is_rejected else _KEY}"
        async with self._session.post("/v1/completions", data=body, headers=headers) as response:
            if response.status in (401, 429, 504):
                outcome.was_refused |= response.status != 401
                return int(response.headers.get("retry-after", 0))
            response.raise_for_status()
            self._by_id[response.headers.get("x-pulse-request-id")] = outcome
            async for data in response.content.iter_any():
                now = self._now()
                if first_at is None:
                    first_at, outcome.ttft_s = now, now - outcome.sent_at
                # The scripted tokens are words, and several can share a chunk.
                words += data.count(b" ") - data.count(b"data: ")
                outcome.tokens = (
                    ask.prompt_tokens + words if now < self._seconds else outcome.tokens
                )
        outcome.token_time_s = (self._now() - (first_at or 0)) / max(ask.output - 1, 1)
        return 0


@functools.lru_cache(20_000)
def _words(mark: int, size: int) -> str:
    return text(size, mark)
