"""Each API server is a node of its own, and must still serve, hook and drain."""

import contextlib

import httpx

from tests.support.client import kinds
from tests.support.servers import BIN
from tests.support.vllm_server import HELLO, MODEL, SCRIPTED, VllmServer
from tests.support.waiting import wait_until


def test_both_get_their_own_scheduler_events_and_sigterm_lets_a_stream_finish(tmp_path):
    command = [BIN / "inferpulse", "serve", MODEL, *SCRIPTED, "--api-server-count", "2"]
    with VllmServer(command, tmp_path) as server, contextlib.ExitStack() as connections:
        server.wait_until_ready()
        # A client keeps its one connection, and so stays with the worker that accepted it.
        workers = {}

        def meet_another():
            client = httpx.Client(
                base_url=server.url, headers=server.admin.headers, trust_env=False, timeout=60
            )
            workers[connections.enter_context(client).get("/pulse/state").json()["instance"]] = (
                client
            )
            return len(workers) == 2

        wait_until(meet_another, 120)
        for client in workers.values():
            answer = client.post(
                "/v1/chat/completions", json={"model": MODEL, "messages": HELLO, "max_tokens": 3}
            )
            assert "prefill_started" in kinds(
                client.get(f"/pulse/requests/{answer.json()['id']}").json()
            )
            state = client.get("/pulse/state").json()
            assert (state["engine"]["hooks"], state["events"]["internal_errors"]) == (
                "scheduler",
                {},
            )
        with server.worker.frozen():
            stream = server.chat(stream=True, max_tokens=200)
            server.terminate()
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(60) == 0
        assert not list(server.state_dir.glob("incidents/*"))
