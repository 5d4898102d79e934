"""Two engine cores with a hybrid cache, behind one API server that adds and retires them.

The tests share one server, and the last one retires it.
"""

import concurrent.futures

import pytest

from tests.support.client import kinds
from tests.support.engine_server import MODEL, Controls
from tests.support.servers import BIN
from tests.support.vllm_server import SCRIPTED, VllmServer
from tests.support.waiting import wait_until

COMPLETIONS = "/v1/completions"
SLOTS = 8


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    Controls(folder / "worker").write("hybrid_cache", 1)
    command = [BIN / "inferpulse", "serve", MODEL, *SCRIPTED, "--max-num-seqs", SLOTS]
    command += ["--data-parallel-size", "2", "--api-server-count", "1"]
    command += ["--max-num-batched-tokens", "64", "--distributed-executor-backend", "uni"]
    command += ["--middleware", "tests.vllm.elastic_ranks.ElasticRanks"]
    settings = {"stall_timeout": 3, "max_concurrent": 2, "max_queue": 4}
    # A forked engine core would pass its SIGTERM on to the API server.
    with VllmServer(command, folder, preloaded=True, **settings) as server:
        yield server.start()


def complete(server, rank=0, **body):
    body = {"model": MODEL, "prompt": "Hi", "max_tokens": 2, **body}
    return server.ended(server.post(COMPLETIONS, {"x-data-parallel-rank": str(rank)}, **body))


def scale(server, size):
    server.http.post("/scale_elastic_ep", json={"new_data_parallel_size": size}).raise_for_status()


def test_all_that_a_hybrid_cache_can_reuse_is_a_hit(server):
    prompt = [7] * 120  # seven of its small blocks, but only one of its large ones
    complete(server, prompt=prompt)
    again = complete(server, prompt=prompt)
    assert again["cached_tokens"] == 64
    assert {"cache_lookup_hit", "prompt_cache_restore_hit"} <= set(kinds(again))
    assert "cache_lookup_partial" in kinds(complete(server, prompt=prompt + [8] * 20))


def test_only_our_series_counts_the_requests_that_wait_for_admission(server):
    with concurrent.futures.ThreadPoolExecutor(5) as pool:
        jobs = [pool.submit(complete, server, max_tokens=n) for n in (200, 200)]
        wait_until(lambda: server.metric("vllm:num_requests_running") == 2)
        with server.worker.frozen():
            jobs += [pool.submit(complete, server) for _ in range(3)]
            wait_until(lambda: server.metric("inferpulse_requests_queued") == 3)
            assert server.metric("vllm:num_requests_waiting") == 0
    assert [job.result()["outcome"] for job in jobs] == ["completed"] * 5


def test_an_added_rank_reports_its_steps_and_a_removed_one_is_forgotten(server):
    assert server.state()["engine"]["batch_slots"] == SLOTS
    with concurrent.futures.ThreadPoolExecutor(1) as pool, server.worker.told("hold_scaling"):
        scaling = pool.submit(scale, server, 2)
        wait_until(lambda: server.health() == (503, "unavailable", ["engine_asleep"]))
    scaling.result()
    wait_until(lambda: server.health() == (200, "accepting", []))
    with server.worker.told("step_ms", 300):  # a prefill that outlasts `stall_timeout`
        timeline = complete(server, rank=1, prompt=[9] * 900)
    assert not [e for e in server.events.of("node_unavailable") if "engine_stalled" in repr(e)]
    assert "prefill_progress" in kinds(timeline)
    assert server.state()["engine"]["batch_slots"] == 2 * SLOTS
    scale(server, 1)
    wait_until(lambda: server.state()["engine"]["batch_slots"] == SLOTS)
    wait_until(lambda: server.health() == (200, "accepting", []))
    server.assert_clean()


def test_a_retired_rank_is_unready_but_has_not_died(server):
    server.worker.write("retire", 1)
    scale(server, 3)
    wait_until(lambda: "Retired rank stopped receiving" in server.log, 60)
    wait_until(lambda: server.health() == (503, "unavailable", ["engine_asleep"]))
    assert server.health("/health/live")[0] == 200
    server.terminate()
    assert server.process.wait(60) == 0
    assert not server.events.of("fatal_native_failure")
    assert not server.incidents()
