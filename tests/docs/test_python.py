"""The `python` blocks, executed."""

import asyncio
import threading
from types import SimpleNamespace

import httpx
import pytest
import torch
import transformers
from fastapi import FastAPI

import inferpulse
from inferpulse.testing import capture_events
from tests.docs.pages import covers
from tests.support.client import TOKEN, ending
from tests.support.scripted_app import create_app
from tests.support.servers import ROOT, ProcessServer, ThreadServer
from tests.support.waiting import free_port, wait_until


@pytest.fixture(autouse=True)
def _settings(monkeypatch):
    monkeypatch.setenv("INFERPULSE_ADMIN_TOKEN", TOKEN)
    monkeypatch.setenv("INFERPULSE_STRICT", "1")


@pytest.fixture
def serve_as_it_is():
    """Unlike `serve`, it does not wrap an app that the example failed to wrap."""
    servers = []
    yield lambda app: servers.append(ThreadServer(app)) or servers[-1]
    for server in servers:
        server.close()


@covers("pulse = inferpulse.instrument(app", "README.md", "docs/wrapping.md")
def test_one_call_wraps_an_app(block, serve_as_it_is):
    names = block.execute(inferpulse=inferpulse, app=create_app())
    node = serve_as_it_is(names["app"])
    with capture_events(names["pulse"]) as events:
        assert ending(node.ended(node.post(stream=True))) == ("completed", "stop")
    assert events.of("request_completed")


@covers("inferpulse.Middleware(app", "docs/wrapping.md")
def test_the_middleware_wraps_an_app_with_its_limit(block, serve_as_it_is):
    names = block.execute(inferpulse=inferpulse, app=create_app())
    node = serve_as_it_is(names["app"])
    with capture_events(names["pulse"]) as events:
        answers = [node.stream(script=[{"gate": "open"}]) for _ in range(9)]
        assert [answer.status_code for answer in answers] == [200] * 8 + [429]
        events.wait_for("request_rejected", reason="overloaded")
    node.open_gate("open")


@covers("model.decode(prompt)", "docs/engines.md")
def test_an_engine_of_ones_own_reports_its_phases_and_tokens(block, serve_as_it_is):
    model = SimpleNamespace(decode=lambda prompt: [7, 8, 9])
    names = block.execute(inferpulse=inferpulse, asyncio=asyncio, app=FastAPI(), model=model)
    node = serve_as_it_is(names["app"])
    answer = node.http.post("/predict", json=[1, 2])
    assert answer.json() == [7, 8, 9]
    timeline = node.ended(answer)
    assert ending(timeline) == ("completed", "stop")
    assert [phase["name"] for phase in timeline["phases"]] == ["queue", "prefill", "decode"]
    assert (timeline["input_tokens"], timeline["output_tokens"]) == (2, 3)


@covers("TextIteratorStreamer", "docs/transformers.md")
def test_the_transformers_server_is_short_and_gives_a_full_timeline(block, serve_as_it_is):
    assert len(block.text.splitlines()) < 35
    names = block.execute()
    names["model"].float()  # most CPUs only emulate the 16-bit types
    node = serve_as_it_is(names["app"])
    answer = node.post("/ask", question="What is the capital of France?")
    assert "Paris" in answer.text
    timeline = node.ended(answer)
    assert ending(timeline) == ("completed", "stop")
    assert [phase["name"] for phase in timeline["phases"]] == ["tokenize", "prefill", "decode"]
    assert 0 < timeline["ttft_s"] < timeline["duration_s"]
    assert timeline["input_tokens"] == 37
    assert timeline["output_tokens"] == len(names["tokenizer"].encode(answer.text)) + 1
    names["model"].forward = lambda **_: 1 / 0
    with pytest.raises(httpx.RemoteProtocolError):
        node.post("/ask", question="And of Spain?")


@covers("litserve.LitServer", "docs/engines.md")
def test_a_litserve_worker_reports_through_the_handle_that_it_is_sent(block, tmp_path):
    port = free_port()
    (tmp_path / "server.py").write_text(block.text.replace("8000", str(port)))
    with ProcessServer(
        [ROOT / ".venv-newest/bin/python", "server.py"], tmp_path, port=port
    ) as node:
        answer = node.wait_until_ready().post("/predict", text="three short words")
        assert answer.text == "three short words "
        timeline = node.ended(answer)
        assert ending(timeline) == ("completed", "stop")
        assert (timeline["input_tokens"], timeline["output_tokens"]) == (3, 3)
        assert [phase["name"] for phase in timeline["phases"]] == ["prefill", "decode"]
        assert node.state()["events"]["internal_errors"] == {}


@covers("pulse.engine.step(", "docs/engines.md")
def test_a_listed_batch_is_charged_its_steps(block, serve, clock):
    node = serve(clock=clock)
    for cached in range(3):
        clock.advance(0.5)
        job = SimpleNamespace(request=inferpulse.Request(), new_tokens=1, cached_tokens=cached)
        block.execute(pulse=node.pulse, batch=[job], queue=[])
    assert node.usage()[None]["gpu_seconds"] == pytest.approx(1)


@covers("pulse.engine.prefix_cache(", "docs/engines.md")
def test_a_reported_cache_explains_a_miss(block, serve):
    app, prompt = FastAPI(), list(range(64))

    @app.post("/v1/completions")
    async def complete():
        request = inferpulse.current_request()
        request.prefill_started(64, 0)
        names = {"request": request, "prompt": prompt, "output": [7], "cached_tokens": 0}
        block.execute(pulse=node.pulse, dropped_tokens=16, **names)
        request.finished("stop")
        return {"choices": [{"index": 0, "text": "word", "finish_reason": "stop"}]}

    node = serve(app)
    first, second = (node.ended(node.post("/v1/completions"))["cache"] for _ in range(2))
    assert (first["new"], second["new"], second["other"]) == (64, 0, 64)


@covers("class MyAdapter", "docs/engines.md")
def test_an_adapter_hooks_its_engine_and_no_other(block):
    pulse, app = inferpulse.Pulse(), FastAPI()
    adapter = block.execute()["MyAdapter"](pulse.engine)
    assert not asyncio.run(adapter.attach(app))
    app.state.my_engine = SimpleNamespace(slots=4)
    assert asyncio.run(adapter.attach(app))
    app.state.my_engine.on_token()
    engine = pulse._get_runtime().status().as_state("", "", 0)["engine"]
    assert (engine["name"], engine["hooks"], engine["batch_slots"]) == ("my_engine", "scheduler", 4)


@covers("pulse.add_check", "docs/guarantees.md")
def test_a_check_holds_readiness_back(block, serve):
    node, model = serve(), SimpleNamespace(is_loaded=False)
    block.execute(pulse=node.pulse, model=model)
    wait_until(lambda: node.state()["node"]["failed_checks"] == ["weights"])
    assert node.health() == (503, "unavailable", ["check_failed"])
    model.is_loaded = True
    wait_until(lambda: node.health()[0] == 200)


@covers("pulse.subscribe", "docs/events.md")
def test_a_subscriber_hears_of_a_failure_and_a_custom_event_is_published(block, serve):
    node, printed = serve(), []
    names = block.execute(
        inferpulse=inferpulse, pulse=node.pulse, print=lambda *words: printed.append(words)
    )
    node.events.wait_for("custom.batch_flushed", size=12)
    node.post(stream=True)
    failed = node.ended(node.post(json={}, status=500))
    assert wait_until(lambda: printed) == [(failed["id"], "server_error")]
    names["stop"]()


@covers("capture_events(pulse)", "docs/events.md")
def test_the_testing_helpers_capture_a_request(block):
    names = block.execute(inferpulse=inferpulse, app=create_app())
    assert len(names["events"].of("request_completed")) == 1
    assert names["clock"].monotonic() == 60


@covers("request_timeout=", "docs/settings.md")
def test_a_duration_takes_a_unit(block):
    config = block.execute(inferpulse=inferpulse)["config"]
    assert (config.max_concurrent, config.request_timeout) == (8, 120)


@covers("with_endpoint", "docs/settings.md")
def test_the_export_builders_chain(block):
    export = block.execute(inferpulse=inferpulse)["config"].export
    assert (export.endpoint, export.sample_ratio) == ("http://localhost:4317", 0.1)


@pytest.fixture
def job_events(collector, monkeypatch):
    """Looks up the events of one kind that a job exported."""
    monkeypatch.setenv("INFERPULSE_ENDPOINT", collector.endpoint)
    return lambda kind: [
        data for span in collector.spans() for name, data in span.events if name == kind
    ]


@covers("job.training_loop()", "docs/training.md")
def test_a_training_loop_reports_its_windows_validation_and_checkpoint(block, job_events):
    saved = threading.Event()
    block.execute(
        inferpulse=inferpulse,
        data=range(100),
        train_step=lambda batch: 2.0,
        evaluate=lambda: 0.5,
        save=saved.set,
    )
    assert saved.is_set()
    windows = job_events("training_metrics_update")
    assert [window["current_iteration"] for window in windows] == [49, 99]
    assert len(job_events("validation_metrics_update")) == 1
    assert len(job_events("save_checkpoint_success")) == 1


@covers("JobCallback(job)", "docs/training.md")
def test_the_callback_reports_a_real_trainer(block, job_events, tmp_path):
    tiny = transformers.GPT2Config(
        vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (8, 8))]
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    block.execute(
        inferpulse=inferpulse,
        Trainer=transformers.Trainer,
        model=transformers.GPT2LMHeadModel(tiny),
        args=transformers.TrainingArguments(tmp_path, max_steps=50, use_cpu=True, **quiet),
        data=rows,
        test_data=rows,
    )
    assert [window["num_iterations"] for window in job_events("training_metrics_update")] == [50]
    assert len(job_events("testing_metrics_update")) == 1
