import socket
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import grpc
import pytest
from fastapi import FastAPI, Request, Response
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tests.cli.running import nothing_listening, run, run_in_process
from tests.support.servers import ROOT, ThreadServer


@pytest.fixture
def driver(fake_nvml_library, tmp_path, monkeypatch):
    """Gives the fake driver to child processes, with `change` applied to it."""

    def install(change="driver.set(cards=0)"):
        folder = tmp_path / "site"
        folder.mkdir(exist_ok=True)
        (folder / "sitecustomize.py").write_text(
            "from tests.support.fake_nvml import FakeDriver\n"
            f"driver = FakeDriver({str(fake_nvml_library)!r})\n{change}\n"
        )
        monkeypatch.setenv("PYTHONPATH", f"{folder}:{ROOT}")
        monkeypatch.setenv("LD_LIBRARY_PATH", str(fake_nvml_library.parent), prepend=":")
        monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    install()
    return install


def findings(result, check):
    return [(f["status"], f["detail"]) for f in result.json["checks"] if f["check"] == check]


def test_a_route_that_is_not_tracked_is_a_warning_with_the_setting(serve, driver):
    node = serve()
    node.post()
    node.post("/predict", json={})
    result = run("doctor", "--json", "--url", node.url)
    (hint,) = (detail for status, detail in findings(result, "node") if "/predict" in detail)
    assert "inference_paths" in hint


def test_a_mig_container_is_shown_its_instance_whatever_its_name(serve, driver):
    driver(
        "driver.set(cards=1); card, ours = driver.gpus[0], driver.gpus[4]\n"
        "card.mig_instances, card.memory_total = 1, -4\n"
        "ours.memory_total, ours.memory_used, ours.name = 2**33, 2**30, b'MIG \\xff'"
    )
    server = serve(devices="off")
    _, (status, detail) = findings(run("doctor", "--url", server.url, "--json"), "gpus")
    assert (status, "1.0 GiB of 8.0 GiB" in detail, detail[-5:]) == ("ok", True, "MIG \ufffd")


def test_a_well_node_with_gpus_and_a_collector(serve, driver):
    driver("")
    app, received = FastAPI(), []

    @app.post("/v1/{signal}")
    async def export(signal: str, request: Request):
        received.append((signal, request.headers["api-key"], await request.body()))
        return Response(media_type="application/x-protobuf")

    server, collector = serve(devices="off"), ThreadServer(app)
    server.resources.callback(collector.close)
    settings = {"INFERPULSE_ENDPOINT": collector.url, "INFERPULSE_MAX_QUEUE": 3}
    settings |= dict.fromkeys(("INFERPULSE_METRICS_TOKEN", "INFERPULSE_TENANT_SECRET"), "q" * 32)
    result = run(
        "doctor", "--url", server.url, OTEL_EXPORTER_OTLP_HEADERS="Api-Key=k%3D", **settings
    )
    assert (result.code, result.err) == (0, "")
    assert f"fastapi {version('fastapi')}" in result.out
    assert "INFERPULSE_ADMIN_TOKEN=(hidden)" in result.out
    assert "qqqq" not in result.out
    assert "INFERPULSE_ENDPOINT=(hidden) INFERPULSE_MAX_QUEUE=3" in result.out
    assert "ok    gpus       driver 0.0-fake, 2 GPUs" in result.out
    assert f"ok    collector  traces to {collector.url}/v1/traces over HTTP: accepted" in result.out
    assert f"ok    node       127.0.0.1:{server.port} is accepting" in result.out
    assert sorted(received) == [(signal, "k=", b"") for signal in ("logs", "metrics", "traces")]


def test_every_problem_is_found_in_one_run(serve, driver):
    driver("driver.gpus[1].error = 15")
    server = serve()
    server.pulse.engine.died()
    settings = {"MAX_QUEUE": "lots", "SAMPLE_RATIO": "7", "MAX_CONCURENT": "8"}
    env = {f"INFERPULSE_{name}": value for name, value in settings.items()}
    result = run_in_process("doctor", "--url", server.url, "--json", VLLM_PLUGINS="other", **env)
    assert result.code == 1
    (_, queue), (_, ratio), (unknown, typo) = findings(result, "settings")
    assert "'lots' for INFERPULSE_MAX_QUEUE" in queue
    assert "'7' for INFERPULSE_SAMPLE_RATIO" in ratio
    assert (unknown, "INFERPULSE_MAX_CONCURRENT" in typo) == ("warn", True)
    assert [status for status, _ in findings(result, "gpus")] == ["ok", "ok", "fail"]
    assert "VLLM_PLUGINS lacks inferpulse" in findings(result, "hooks")[0][1]
    status, detail = findings(result, "node")[0]
    assert (status, "unavailable (engine_dead)" in detail) == ("fail", True)


def test_a_driver_and_a_node_that_hang_and_a_collector_that_is_down(driver):
    driver("driver.set(blocked=1)")
    with nothing_listening() as address, socket.create_server(("127.0.0.1", 0)) as silent:
        node = f"127.0.0.1:{silent.getsockname()[1]}"
        endpoint = {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"http://user:secret@{address}/in"}
        result = run_in_process("doctor", "--url", node, "--json", **endpoint)
    assert result.code == 1
    assert findings(result, "node") == [("fail", f"{node} did not answer in 5 s.")]
    assert findings(result, "gpus") == [("fail", "the NVIDIA driver did not answer in 5 s")]
    refused = f"traces to http://{address}/in over HTTP: connection refused"
    assert findings(result, "collector") == [("fail", refused)]


def test_a_grpc_collector_that_takes_only_traces(serve, driver):
    class Traces(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            return trace_service_pb2.ExportTraceServiceResponse()

    collector = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Traces(), collector)
    address = f"127.0.0.1:{collector.add_insecure_port('127.0.0.1:0')}"
    collector.start()
    try:
        settings = {"INFERPULSE_ENDPOINT": address, "INFERPULSE_PROTOCOL": "grpc"}
        settings["OTEL_LOGS_EXPORTER"] = "none"
        result = run(
            "doctor", "--url", serve().url, "--json", INFERPULSE_EXPORT_TIMEOUT=60, **settings
        )
    finally:
        collector.stop(None)
    assert findings(result, "collector") == [
        ("ok", f"traces to http://{address} over gRPC: accepted"),
        ("fail", f"metrics to http://{address} over gRPC: gRPC status UNIMPLEMENTED"),
    ]
    assert findings(result, "gpus") == [("info", "no NVIDIA driver here, so no GPU is monitored")]


def test_with_no_node_the_hooks_are_tried_on_the_installed_vllm(driver):
    # One target is changed, so this shows both that it is noticed and that all the others fit.
    driver(
        "import sys\ndriver.set(cards=0)\n"
        "if sys.orig_argv[-1].endswith('hook_probe'):\n"
        "    from vllm.v1.core.sched.scheduler import Scheduler\n"
        "    del Scheduler._preempt_request"
    )
    with nothing_listening() as address:
        result = run_in_process("doctor", "--url", address, "--json", VLLM_USE_RUST_FRONTEND="auto")
    assert findings(result, "front_end") == [
        ("ok", "vLLM chooses its front end as it would without inferpulse")
    ]
    assert findings(result, "hooks")[-1] == (
        "warn",
        "the API server and scheduler hooks fit this vLLM; "
        "missing or changed: Scheduler._preempt_request",
    )
    assert findings(result, "node") == [
        ("fail", f"{address} cannot be reached: connection refused.")
    ]


def test_a_vllm_that_would_take_python_because_of_us_gets_the_setting_that_prevents_it(driver):
    driver(
        "import sys\ndriver.set(cards=0)\n"
        "if sys.orig_argv[-1].endswith('hook_probe'):\n"
        "    from vllm.entrypoints.launchers import frontend_selection\n"
        "    frontend_selection._frontend_neutral = lambda plugin: False\n"
        "    from vllm.v1.engine.core import EngineCore\n"
        "    del EngineCore.preprocess_add_request"
    )
    variables = {"VLLM_USE_RUST_FRONTEND": "auto", "INFERPULSE_ADMIN_PORT": 9000}
    with nothing_listening() as address:
        result = run_in_process("doctor", "--url", address, "--json", **variables)
    (status, choice), (_, hooks) = findings(result, "front_end")
    assert (status, "Set VLLM_USE_RUST_FRONTEND=1" in choice) == ("warn", True)
    assert hooks.endswith("cannot be hooked: EngineCoreProc.preprocess_add_request")
    assert "ignore admin_port without engine_hooks" in findings(result, "settings")[-1][1]
