"""Real vLLM where a miss cannot be called an eviction: two ranks with a hybrid cache, behind two
API servers; and a cache with a second tier."""

from tests.contract.engines import Vllm
from tests.support.engine_server import MODEL, Controls
from tests.support.prompts import conversation, text
from tests.support.servers import BIN
from tests.support.vllm_server import SCRIPTED, VllmServer, with_connector
from tests.workers.multi_worker import wait_for_workers


def cache_of(server, rank=0, **body):
    headers = {"x-data-parallel-rank": str(rank)}
    path = "/v1/completions" if "prompt" in body else "/v1/chat/completions"
    response = server.post(path, headers, model=MODEL, max_tokens=1, **body).raise_for_status()
    return server.ended(response)["cache"]


def push_out(server, prompts):
    for number in range(prompts):
        cache_of(server, prompt=[1000 + number] * 1000)


def test_ranks_and_workers_share_what_was_seen_and_a_hybrid_cache_names_no_culprit(tmp_path):
    Controls(tmp_path / "worker").write("hybrid_cache", 1)
    command = [BIN / "inferpulse", "serve", MODEL, *SCRIPTED, "--num-gpu-blocks-override", 200]
    command += ["--data-parallel-size", 2, "--api-server-count", 2]
    command += ["--distributed-executor-backend", "uni"]
    with VllmServer(command, tmp_path, preloaded=True) as server:
        workers = wait_for_workers(server.start(), probe="/version")
        prompt = [7] * 641
        assert cache_of(server, prompt=prompt)["new"] == 641
        elsewhere = cache_of(server, 1, prompt=prompt)
        assert (elsewhere["other"], elsewhere["other_reason"]) == (640, "other_rank")
        push_out(server, 6)
        gone = cache_of(server, prompt=prompt)
        assert (gone["evicted"], gone["other_reason"], gone["evicted_by"]) == (
            0,
            "hybrid_cache",
            None,
        )
        for turn in range(1, 4):
            messages = conversation("a", turn, system=f"{turn} {text(300, 'rules')}", each=20)
            assert cache_of(workers[turn % 2], messages=messages)["changed_at"] == (
                "system" if turn > 1 else None
            )
        assert server.admin.get("/pulse/cache").json()["curve"] is None
        assert server.events.wait_for("cache_eviction").data["evicted_by"] is None
        server.assert_clean()


def test_what_a_second_tier_gives_is_reused_and_what_it_lacks_is_not_called_evicted(tmp_path):
    flags = *with_connector("recompute"), "--max-model-len", 1024
    with Vllm().launch(tmp_path, 2048, flags) as server:
        server.start()
        prompt = [7] * 641
        cache_of(server, prompt=prompt)
        push_out(server, 3)
        cache = cache_of(server, prompt=prompt, kv_transfer_params={"load": 320})
        assert (cache["reused"], cache["other"], cache["other_reason"]) == (320, 321, "offload")
        server.assert_clean()
