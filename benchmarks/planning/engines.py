"""Starts real engines of a given shape, and reads what happened on them."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.planning import traffic
from inferpulse_app.planning.replay import Replay, Result
from inferpulse_app.simulation.engine import EngineShape
from tests.support import sglang_server, vllm_server
from tests.support.engine_server import MODEL, EngineServer
from tests.support.servers import BIN


def flags_of(engine: str, shape: EngineShape) -> dict[str, int]:
    if engine == "sglang":
        return {
            "max-running-requests": shape.slots,
            "chunked-prefill-size": shape.step_tokens,
            "max-total-tokens": shape.kv_tokens,
        }
    return {
        "max-num-seqs": shape.slots,
        "max-num-batched-tokens": shape.step_tokens,
        "long-prefill-token-threshold": shape.chunk_tokens or 0,
        "num-gpu-blocks-override": shape.kv_tokens // 16,
    }


class Node:
    def __init__(self, server: EngineServer, target_s: float, *, is_real_model: bool) -> None:
        self._server, self._target_s, self._is_real_model = server, target_s, is_real_model
        self.last_range = 0.0, 0.0

    @property
    def load(self) -> float | None:
        return self._server.state()["capacity"]["load"]

    def run(self, arrivals: traffic.Arrivals, scale: float) -> Replay:
        """By the node's own timelines."""
        url = self._server.url
        self.last_range = traffic.send(url, arrivals, scale, ignore_eos=self._is_real_model)
        query, results = {"since": self.last_range[0], "limit": 1000}, []
        while True:
            page = self._server.admin.get("/pulse/requests", params=query).json()
            for one in page["requests"]:
                times = one["ttft_s"], one["time_per_output_token_s"], one["duration_s"]
                results.append(Result(one["tenant"], one["ttft_s"] / self._target_s, *times))
            if not page.get("next"):
                assert len(results) == len(arrivals)
                self._server.admin.get("/pulse/runs")  # so that its last steps are saved
                return Replay(results)
            query["after"] = page["next"]


@contextmanager
def started(
    engine: str, shape: EngineShape, timing: str, target_s: float, folder: Path, slowdown: float = 1
) -> Iterator[Node]:
    """With the `timing` `real`, vLLM runs the model itself."""
    env = {"SCRIPTED_TIMING": timing, "SCRIPTED_OVERLAP": "1", "SCRIPTED_WORKER_DIR": ""}
    env["SCRIPTED_SLOWDOWN"] = str(slowdown)
    if engine == "vllm":
        kind, env = vllm_server.VllmServer, vllm_server.LONG_CONTEXT_ENV | env
        command = [BIN / "inferpulse", "serve", MODEL, "--disable-uvicorn-access-log"]
        command += ["--max-model-len", 2048] if timing == "real" else vllm_server.LONG_CONTEXT
        command += ["--enable-prefix-caching"]
    else:
        kind, env = sglang_server.SglangServer, sglang_server.SCRIPTED_ENV | env
        command = sglang_server.serve_command(*sglang_server.SCRIPTED, "--log-level", "warning")
        command += ["--context-length", shape.context_tokens]
    command += [f"--{flag}={value}" for flag, value in flags_of(engine, shape).items()]
    settings = {"first_token_target": target_s, "tenant_from": "header:x-team"}
    with kind(command, folder, env=env, strict=0, console="off", **settings) as server:
        yield Node(server.wait_until_ready(), target_s, is_real_model=timing == "real")
        server.terminate()
        server.process.wait(60)


def command(folder: Path, *arguments: object) -> dict[str, Any]:
    argv = [BIN / "inferpulse", *map(str, arguments), "--file", folder / "state", "--json"]
    done = subprocess.run(argv, capture_output=True, text=True, check=False)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)
