"""The official vLLM, on the CPU."""

import functools
import json

from tests.support.engine_server import MODEL, Alone, EngineServer
from tests.support.preloading import Preloaded
from tests.support.servers import BIN

SCRIPTED = (
    *("--worker-cls", "tests.support.scripted_worker.ScriptedWorker", "--enforce-eager"),
    *("--max-model-len", "1024", "--block-size", "16"),
)
LONG_CONTEXT = (
    *(*SCRIPTED, "--max-model-len", "32768", "--max-num-batched-tokens", "8192"),
    *("--kv-cache-memory-bytes", str(2**33), "--no-enable-prefix-caching"),
)
LONG_CONTEXT_ENV = {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1", "SCRIPTED_TIMING": "card"}
# Plain `vllm serve` needs to be told to use the portable platform, and where to listen.
STOCK_COMMAND = (BIN / "vllm", "serve", MODEL, "--host", "127.0.0.1")
PORTABLE = {"_INFERPULSE_CPU_WORKER": "1", "VLLM_HOST_IP": "127.0.0.1"}


def with_connector(on_failure, role="kv_both"):
    connector = {
        "kv_connector": "ScriptedConnector",
        "kv_connector_module_path": "tests.support.scripted_connector",
        "kv_role": role,
        "kv_load_failure_policy": on_failure,
    }
    return "--kv-transfer-config", json.dumps(connector)


@functools.cache
def preloaded_vllm():
    modules = [f"entrypoints.cli.{name}" for name in ("main", "serve", "benchmark.main")]
    modules += ["v1.engine.async_llm", "v1.engine.core", "v1.worker.worker_base"]
    modules += ["model_executor.layers.quantization.online.base"]
    return Preloaded(BIN / "python", [f"vllm.{name}" for name in modules], PORTABLE)


class VllmServer(EngineServer):
    def __init__(
        self, command, folder, *, env=None, start_method=None, preloaded=False, **settings
    ):
        """`vllm serve` spawns its processes. Unless it is preloaded, forking them saves each an
        import of vLLM. But a forked engine core holds the HTTP socket too, and if vLLM has to kill
        that core, its report of who holds the port can raise, so that it exits with 1."""
        start_method = start_method or ("spawn" if preloaded else "fork")
        env = {"VLLM_WORKER_MULTIPROC_METHOD": start_method, **(env or {})}
        if preloaded:
            env, settings["start"] = {**PORTABLE, **env}, preloaded_vllm().start
        super().__init__(command, folder, env=env, **settings)

    def transfer(self, salt, **wishes):
        """The timeline of a request that tells the scripted connector what to do."""
        prompt = [salt] + [100] * 99
        body = {"model": MODEL, "prompt": prompt, "max_tokens": 2, "kv_transfer_params": wishes}
        return self.ended(self.post("/v1/completions", **body))

    def is_idle(self):
        """By vLLM's own account and ours."""
        busy = self.metric("vllm:num_requests_running") + self.metric("vllm:num_requests_waiting")
        return busy == 0 and self.state()["in_flight"] == 0


class VllmAloneServer(Alone, VllmServer):
    pass
