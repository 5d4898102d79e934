"""Two API servers in front of one engine are one node."""

import concurrent.futures

from tests.support.client import CHAT, kinds
from tests.support.engine_server import HELLO, MODEL
from tests.support.servers import BIN
from tests.support.vllm_server import SCRIPTED, VllmServer
from tests.support.waiting import wait_until
from tests.workers.multi_worker import wait_for_workers

ASK = {"model": MODEL, "messages": HELLO}


def test_totals_lookups_drains_and_sigterm_cover_both(tmp_path):
    command = [BIN / "inferpulse", "serve", MODEL, *SCRIPTED, "--api-server-count", "2"]
    env = {"VLLM_SERVER_DEV_MODE": "1"}
    settings = {"max_concurrent": 1, "drain_timeout": "none"}
    with VllmServer(command, tmp_path, env=env, preloaded=True, **settings) as server:
        one, other = wait_for_workers(server.wait_until_ready(), probe="/version")
        wait_until(lambda: one.health()[0] == other.health()[0] == 200)
        events = server.follow_events()
        for asked, asking in ((one, other), (other, one)):
            answer = asked.http.post(CHAT, json={**ASK, "max_tokens": 3})
            assert "prefill_started" in kinds(asking.ended(answer.json()["id"]))
            wait_until(lambda asking=asking: asking.state()["capacity"]["free_requests"])
        one.http.post("/reset_prefix_cache").raise_for_status()
        events.wait_for("cache_reset")
        for worker in (one, other):
            state = worker.state()
            assert (state["totals"]["received"], state["totals"]["completed"]) == (2, 2)
            assert (state["engine"]["hooks"], state["cache"]["resets"]) == ("scheduler", 1)
            assert state["events"]["internal_errors"] == {}
            assert worker.metric("inferpulse_tokens_total", type="output") == 6
        assert len(events.of("request_completed")) == 2
        assert len(events.of("kv_cache_initialization_completed")) == 1

        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            with server.worker.frozen(after_steps=3):
                running = other.begin("running", stream=True, max_tokens=20, **ASK)
                one.reached("running", "first_token_produced")
                assert one.http.post(CHAT, json=ASK).status_code == 429
                wait_until(lambda: one.state()["engine"]["running"] == 1)
                waiting = pool.submit(one.admin.post, "/pulse/drain?wait=true")
                wait_until(lambda: other.health()[1] == "draining")
                assert not waiting.done()
            assert waiting.result(30).json()["finished"] == 1
        assert running.getresponse().read().endswith(b"[DONE]\n\n")
        other.admin.delete("/pulse/drain")
        assert one.health()[0] == 200

        server.worker.write("hang_at_exit", 1)
        with server.worker.frozen():
            stream = server.chat(stream=True, max_tokens=200)
            server.terminate()
            wait_until(lambda: one.health()[1] == other.health()[1] == "draining")
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(60) == 0
        assert events.wait_for("node_stopped").data == {"finished": 1, "cut": 0}
        assert not server.incidents()
