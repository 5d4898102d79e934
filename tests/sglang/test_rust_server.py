"""SGLang's Rust server, with `admin_port`. The tests share a server, and its last one stops it."""

import os
import signal

import pytest

from inferpulse.companion.store.query.selection import Search
from tests.support.client import ending, lost
from tests.support.engine_server import MODEL, Alone
from tests.support.sglang_server import SCRIPTED, SCRIPTED_ENV, SglangServer, serve_command


class Server(Alone, SglangServer):
    pass


def launch(folder):
    command = serve_command(*SCRIPTED, "--context-length", 32_768, "--max-total-tokens", 33_024)
    env = {**SCRIPTED_ENV, "SGLANG_RUST_SERVER": "1", "SCRIPTED_TIMING": "card"}
    return Server(command, folder, env=env, preloaded=True)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with launch(tmp_path_factory.mktemp("rust")) as server:
        yield server.start()


def stream(server, name):
    answer = server.chat(stream=True, max_tokens=9000, extra_body={"rid": name})
    server.reached(name, "first_token_produced")
    return answer


def test_a_request_is_found_by_its_rid_or_its_responses_id_with_its_counts(server):
    chat = server.chat(max_tokens=7, extra_body={"rid": "mine"})
    text = server.openai().completions.create(
        model=MODEL, prompt="Hi", stop=["seven"], max_tokens=30
    )
    for name, answer, reason in (("mine", chat, "length"), (text.id, text, "stop")):
        timeline = server.ended(name)
        assert (*ending(timeline), timeline["model"]) == ("completed", reason, MODEL)
        counts = timeline["input_tokens"], timeline["output_tokens"]
        assert counts == (answer.usage.prompt_tokens, answer.usage.completion_tokens)
    assert server.state()["engine"]["name"] == "sglang"


def test_a_probe_is_no_request(server):
    received = server.state()["totals"]["received"]
    server.http.get("/health_generate").raise_for_status()
    assert server.state()["totals"]["received"] == received


def test_a_stream_names_the_prompt_that_stalled_it_and_its_clients_leaving_is_an_abort(server):
    with stream(server, "victim"):
        messages = [{"role": "user", "content": " one" * 20_000}]
        server.chat(messages=messages, max_tokens=1, extra_body={"rid": "long"})
    timeline, culprit = server.ended("victim"), server.ended("long")
    assert ending(timeline) == ("cancelled", "aborted")
    assert lost(timeline, "other_prefill", request_id=culprit["id"]) > 0.3
    server.assert_clean()


def test_sigterm_is_no_incident_and_history_is_whole(server):
    server.chat(max_tokens=2, extra_body={"rid": "last"})
    started = server.processes()
    server.terminate()
    assert server.process.wait(60) == 0
    server.wait_until_gone(started)
    assert server.history.requests(Search(limit=1))["requests"][0]["client_id"] == "last"
    assert not server.incidents()


@pytest.mark.parametrize("how", ["a kill", "Ctrl-C"])
def test_only_a_death_is_an_incident(tmp_path, how):
    with launch(tmp_path) as server:
        with stream(server.wait_until_ready(), "struck"):
            started = server.processes()
            if how == "a kill":
                server.processes("sglang::scheduler")[0].kill()
            else:
                os.killpg(server.process.pid, signal.SIGINT)
            server.process.wait(60)
        server.wait_until_gone(started)
    assert [one["cause"] for one in server.incidents()] == ["engine_dead"] * (how == "a kill")
