"""All that the contract's tests know of each engine: how to start it, and its own names.

Both get the same sizes, priority scheduling, a prefix cache, and a scripted device.
"""

import json
import os
from pathlib import Path
from typing import ClassVar

from tests.support import sglang_server, vllm_server
from tests.support.engine_server import MODEL
from tests.support.servers import BIN

CONTEXT = 32_768
STEP_TOKENS = 8192
SLOTS = 6
KV_TOKENS = 33_024
# Each engine is given it, in a flag.
ENGINE_SECRET = "engine-admin"
_UNUSED_CONFIG = json.dumps({"store": ENGINE_SECRET})


class Vllm:
    id = name = "vllm"
    # With the Rust one, no hook of ours is in it.
    front_end = "python"
    has_tenants = True
    # The sign of a priority that goes first.
    urgent = -1
    priority_header = "x-vllm-priority"
    scheduler_process = "EngineCore"
    step_tokens_flag, slots_flag = "--max-num-batched-tokens", "--max-num-seqs"
    metrics_flags = ()
    # Its own counters of prompt and output tokens.
    token_counters = "vllm:prompt_tokens_total", "vllm:generation_tokens_total"
    program, server = "inferpulse", vllm_server.VllmServer
    env: ClassVar = {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}

    def launch(self, folder, kv_tokens=KV_TOKENS, flags=(), **settings):
        """CONTRACT_VLLM names the environment of another version."""
        other = os.environ.get("CONTRACT_VLLM")
        command = [
            (Path(other).absolute() / "bin" if other else BIN) / self.program,
            "serve",
            MODEL,
        ]
        command += [*vllm_server.SCRIPTED, "--max-model-len", CONTEXT, "--max-num-seqs", SLOTS]
        command += ["--max-num-batched-tokens", STEP_TOKENS, "--scheduling-policy", "priority"]
        command += ["--kv-cache-memory-bytes", 2**33, "--num-gpu-blocks-override", kv_tokens // 16]
        command += ["--enable-prompt-tokens-details", "--additional-config", _UNUSED_CONFIG, *flags]
        env = {**vllm_server.LONG_CONTEXT_ENV, "VLLM_SERVER_DEV_MODE": "1"}
        env |= self.env
        settings |= {"start_method": "spawn", "preloaded": not other}
        return self.server(command, folder, env=env, **settings)

    def prompt_repeats(self, n):
        return n - 1

    def abort_all_and_pause(self, server):
        return server.http.post("/pause?mode=abort&clear_cache=false")

    def resume(self, server):
        return server.http.post("/resume")

    def reset_cache(self, server):
        return server.http.post("/reset_prefix_cache")


class VllmRust(Vllm):
    id, front_end = "vllm-rust", "rust"
    env: ClassVar = {"VLLM_USE_RUST_FRONTEND": "1"}


class VllmAlone(VllmRust):
    """Plain `vllm serve`. Only the tests that are marked `engine_alone` apply."""

    id, program, server = "vllm-alone", "vllm", vllm_server.VllmAloneServer
    has_tenants = False
    env: ClassVar = {**VllmRust.env, **vllm_server.PORTABLE}


class Sglang:
    id = name = "sglang"
    front_end = "python"
    has_tenants = True
    urgent = 1
    priority_header = None
    scheduler_process = "sglang::scheduler"
    step_tokens_flag, slots_flag = "--chunked-prefill-size", "--max-running-requests"
    metrics_flags = ("--enable-metrics",)
    token_counters = "sglang:prompt_tokens_total", "sglang:generation_tokens_total"

    def launch(self, folder, kv_tokens=KV_TOKENS, flags=(), **settings):
        command = sglang_server.serve_command(*sglang_server.SCRIPTED)
        command += ["--context-length", CONTEXT, "--max-running-requests", SLOTS]
        command += ["--chunked-prefill-size", STEP_TOKENS, "--max-total-tokens", kv_tokens]
        command += ["--enable-priority-scheduling", "--default-priority-value", 0]
        command += ["--disable-priority-preemption", "--schedule-conservativeness", 0.1]
        command += ["--enable-cache-report", "--admin-api-key", ENGINE_SECRET]
        command += ["--enable-response-store", *flags]
        env = {**sglang_server.SCRIPTED_ENV, "SCRIPTED_TIMING": "card", "SCRIPTED_OVERLAP": "1"}
        return sglang_server.SglangServer(command, folder, env=env, preloaded=True, **settings)

    def prompt_repeats(self, n):
        """It first runs the prompt by itself."""
        return n

    def abort_all_and_pause(self, server):
        return self._manage(server, "/pause_generation", mode="abort")

    def resume(self, server):
        return self._manage(server, "/continue_generation")

    def reset_cache(self, server):
        return self._manage(server, "/flush_cache?timeout=10")

    def _manage(self, server, path, **body):
        return server.post(path, {"authorization": f"Bearer {ENGINE_SECRET}"}, **body)


ENGINES = Sglang(), Vllm(), VllmRust(), VllmAlone()
