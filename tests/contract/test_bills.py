"""Usage on every engine, held against the engine's own counters."""

import concurrent.futures
import itertools
import json

import pytest

from inferpulse.server.wire.routes import RouteTable
from tests.contract.engines import SLOTS
from tests.support.client import ending
from tests.support.engine_server import HELLO, MODEL
from tests.support.interference import Call, streaming
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("_idle_and_clean_afterwards")
COMPLETIONS, RESPONSES = "/v1/completions", "/v1/responses"
RUNNING_USAGE = {"include_usage": True, "continuous_usage_stats": True}
_salts = itertools.count(2000)


@pytest.fixture(scope="module")
def server(engine, tmp_path_factory):
    tenants = {name: {"max_concurrent": 1} for name in ("one", "solo")}
    settings = {"tenant_from": "header:x-team", "tenants": json.dumps(tenants)}
    folder = tmp_path_factory.mktemp(engine.name)
    with engine.launch(folder, flags=engine.metrics_flags, **settings) as server:
        yield server.start()


def prompt(length):
    return [next(_salts)] + [100] * (length - 1)


def ask(server, tenant, path=COMPLETIONS, **body):
    return server.post(path, {"x-team": tenant}, model=MODEL, **body)


def in_background(server, tenant, tokens, **body):
    return ask(
        server, tenant, RESPONSES, input=HELLO, background=True, max_output_tokens=tokens, **body
    )


def leave_after(server, name, tokens, path=COMPLETIONS, **body):
    connection = server.send_raw(name, path, {"x-team": name.split("-")[0]}, model=MODEL, **body)
    wait_until(lambda: ((server.timeline(name) or {}).get("output_tokens") or 0) >= tokens)
    connection.close()
    return name


def saved_usage(server, tenant):
    (row,) = server.admin.get(f"/pulse/usage?since=1h&tenant={tenant}").json()["tenants"]
    return row


def test_a_stream_that_has_ended_gives_its_slot_back_though_its_handler_lingers(server):
    """SGLang's sleeps for two seconds."""
    for _ in range(3):
        answer = ask(server, "solo", prompt=prompt(5), max_tokens=2, stream=True)
        assert ending(server.ended(answer)) == ("completed", "length")


def test_usage_of_mixed_traffic_agrees_with_the_engines_own_counters(engine, server):
    before = [server.metric(name) or 0 for name in engine.token_counters]
    endless = {"max_tokens": 9000, "stream": True, "stream_options": RUNNING_USAGE}
    response = {"input": HELLO, "max_output_tokens": 40, "background": engine.front_end == "python"}
    jobs = [
        lambda: ask(server, "mixed", prompt=prompt(50), n=3, max_tokens=7),
        lambda: ask(
            server, "mixed", prompt=[prompt(5) for _ in range(300)], max_tokens=2, stream=True
        ),
        lambda: ask(server, "mixed", prompt=prompt(20), stop=["seven"], max_tokens=30),
        lambda: ask(server, "mixed", "/v1/messages", messages=HELLO, max_tokens=4, stream=True),
        lambda: ask(server, "mixed", RESPONSES, **response),
        lambda: leave_after(server, "mixed-1", 40, prompt=prompt(30), n=4, **endless),
        lambda: leave_after(server, "mixed-2", 20, prompt=[prompt(9), prompt(8)], **endless),
        lambda: leave_after(server, "mixed-3", 20, prompt=prompt(11), max_tokens=9000),
    ]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        timelines = list(pool.map(lambda job: server.ended(job()), jobs))
    wait_until(server.is_idle)
    assert [one["outcome"] for one in timelines] == ["completed"] * 5 + ["cancelled"] * 3
    # An engine counts a prompt again for each further choice, where the API counts it once.
    repeats = engine.prompt_repeats(n=3) * 50 + engine.prompt_repeats(n=4) * 30
    for row in (server.usage()["mixed"], saved_usage(server, "mixed")):
        assert (row["requests"], row["uncounted_requests"]) == (8, 0)
        ours = [row["input_tokens"] + repeats, row["output_tokens"]]
        theirs = [server.metric(n) - b for n, b in zip(engine.token_counters, before, strict=True)]
        # Rust's does not count the tokens that reach it after a client has left.
        uncounted = ours[1] - theirs[1] if engine.front_end == "rust" else 0
        assert ours == [theirs[0], theirs[1] + uncounted]
        assert 0 <= uncounted < theirs[1] / 5


@pytest.mark.python_front_end
def test_a_background_response_holds_its_slot_and_a_drain_and_has_its_whole_row(server):
    with server.worker.frozen(after_steps=5):
        queued = in_background(server, "one", 60)
        assert queued.json()["status"] == "queued"
        assert server.reached(queued, "first_token_produced")["outcome"] is None
        assert in_background(server, "one", 60).status_code == 429
        with server.draining() as drained:
            assert not drained.done()
            server.worker.thaw()
            assert drained.result(60).json()["finished"] == 1
    timeline = server.timeline(queued.json()["id"])
    told = server.http.get(f"{RESPONSES}/{queued.json()['id']}").json()["usage"]
    assert ending(timeline) == ("completed", "length")
    row = saved_usage(server, "one")
    for name in ("input_tokens", "output_tokens"):
        assert row[name] == timeline[name] == told[name]
    assert row["gpu_seconds"] == pytest.approx(timeline["gpu_seconds"], rel=0.05)
    assert row["gpu_seconds"] > 0.2


@pytest.mark.python_front_end
@pytest.mark.parametrize("by", ["its client", "a drain"])
def test_a_background_response_that_is_cancelled(server, by):
    queued = in_background(server, "canceller", 9000)
    server.reached(queued, "first_token_produced")
    url = f"{RESPONSES}/{queued.json()['id']}"
    if by == "its client":
        server.http.post(f"{url}/cancel")
    else:
        server.admin.post("/pulse/drain?timeout=0&wait=true")
        server.admin.delete("/pulse/drain")
    timeline = server.ended(queued)
    assert timeline["reason"] == ("work_cancelled" if by == "its client" else "drain_timeout")
    assert 0 < timeline["output_tokens"] < 9000
    wait_until(lambda: server.http.get(url).json()["status"] == "cancelled")


@pytest.mark.python_front_end
def test_a_background_stream_is_billed_for_all_that_it_makes_after_its_client_left(engine, server):
    body = {"input": HELLO, "background": True, "stream": True, "max_output_tokens": 200}
    timeline = server.ended(leave_after(server, "watcher-1", 5, RESPONSES, **body))
    # SGLang runs a background stream on its connection.
    assert timeline["outcome"] == ("completed" if engine.name == "vllm" else "cancelled")
    assert (timeline["output_tokens"] == 200) == (engine.name == "vllm")


def test_a_prompt_that_is_cancelled_in_the_queue_is_not_billed(server):
    streaming(server, SLOTS, "others")
    waiting = Call(server, "impatient", 2000, 5)
    assert server.reached(waiting.name, "request_queued")["input_tokens"] == 2000
    assert waiting.leave()["input_tokens"] == 0
    row = saved_usage(server, "impatient")
    assert (row["input_tokens"], row["output_tokens"], row["uncounted_requests"]) == (0, 0, 0)


@pytest.mark.parametrize("how", ["stream", "whole", "background"])
def test_a_bad_schema_is_not_billed_and_is_not_the_nodes_fault(server, how):
    schema = {"name": "s", "schema": {"type": "object", "properties": {"a": {"$ref": "#/none"}}}}
    if how == "background":
        text = {"format": {"type": "json_schema", **schema}}
        response = in_background(server, how, 9, text=text)
    else:
        format_ = {"type": "json_schema", "json_schema": schema}
        body = {"messages": HELLO, "response_format": format_, "stream": how == "stream"}
        response = ask(server, how, "/v1/chat/completions", max_tokens=9, **body)
    timeline = server.ended(response)
    assert timeline["outcome"] in ("failed", "rejected"), json.dumps(timeline)
    assert timeline["events"][-1]["data"].get("fault") != "node"
    row = server.usage().get(how, {})
    assert not any(map(row.get, ("input_tokens", "output_tokens", "uncounted_requests")))


def test_two_prompts_with_two_choices_have_one_set_of_counts(server):
    response = ask(server, "pairs", prompt=[prompt(30), prompt(3000)], n=2, max_tokens=3)
    timeline = server.ended(response)
    assert (timeline["input_tokens"], timeline["cached_tokens"]) == (3030, 0)
    assert "prefilled 3030 tokens in" in timeline["explanation"]


@pytest.mark.python_front_end
def test_every_method_of_an_inference_route_is_tracked(server):
    table, paths = RouteTable([]), server.http.get("/openapi.json").json()["paths"]
    served = [(path, m.upper()) for path in paths if table.match(path) for m in paths[path]]
    assert len(served) > 5
    for path, method in served:
        assert "x-pulse-request-id" in server.http.request(method, path, json={}).headers, path
