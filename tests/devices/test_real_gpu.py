"""Run these on a machine with an NVIDIA GPU: `pytest -m gpu`."""

import contextlib
import importlib.util
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from fastapi import FastAPI

from inferpulse.companion.store.incident_files import read_incident
from inferpulse.server.node.cuda_context import context_is_lost
from tests.devices.watching import without_keep_alive
from tests.support.client import CHAT, ending
from tests.support.fake_nvml import GIB
from tests.support.servers import ProcessServer
from tests.support.waiting import wait_until

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]

SERVER = [
    *(sys.executable, "-m", "uvicorn", "--factory", "tests.devices.gpu_app:create_app"),
    *("--port", "{port}", "--no-access-log"),
]
# Takes all but 2 GiB, and holds it until its input ends.
NEIGHBOUR = """
import sys, torch
held = torch.empty(torch.cuda.mem_get_info()[0] - 2**31, dtype=torch.uint8, device="cuda")
print(held.numel(), flush=True)
sys.stdin.read()
"""


def using(library, *values):
    missing = importlib.util.find_spec(library) is None
    return pytest.param(
        *values, marks=pytest.mark.skipif(missing, reason=f"needs a GPU, and {library}")
    )


@pytest.fixture
def server(tmp_path):
    env = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with ProcessServer(SERVER, tmp_path, env=env, gpu_interval="50ms") as server:
        server.http.timeout = 120
        server.events = server.wait_until_ready().follow_events()
        server.events.wait_for("device_ready", timeout=60)
        yield without_keep_alive(server)


def incident_of(server):
    return read_incident(wait_until(lambda: list(server.state_dir.glob("incidents/*.json")))[0])


@contextlib.contextmanager
def repeating(work):
    done = threading.Event()

    def repeat():
        while not done.is_set():
            work()
            torch.cuda.synchronize()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_readings_agree_with_cuda_and_follow_an_allocation(serve):
    properties = torch.cuda.get_device_properties(0)
    torch.zeros(1, device="cuda")
    node = serve(gpu_interval="50ms")
    node.events.wait_for("device_ready", timeout=60)

    def device():
        return next(d for d in node.state()["devices"] if d["id"].endswith(str(properties.uuid)))

    before = wait_until(lambda: device()["memory_used_bytes"])
    assert device()["status"] == "ok"
    assert device()["memory_total_bytes"] == pytest.approx(properties.total_memory, rel=0.05)
    assert 0 < device()["temperature_celsius"] < 110
    held = torch.ones(2**30, dtype=torch.uint8, device="cuda")
    wait_until(lambda: device()["memory_used_bytes"] >= before + held.numel())
    assert node.health() == (200, "accepting", [])


def test_a_real_cuda_oom_is_attributed(serve):
    app, too_much = FastAPI(), 2 * torch.cuda.get_device_properties(0).total_memory
    app.post(CHAT)(lambda: torch.empty(too_much, dtype=torch.uint8, device="cuda").numel())
    node = serve(app)
    node.events.wait_for("device_ready", timeout=60)
    assert ending(node.ended(node.post())) == ("failed", "out_of_memory")
    (event,) = node.events.of(
        "out_of_memory_condition", pool="device", error_type="OutOfMemoryError"
    )
    assert event.data["requested_bytes"] == pytest.approx(too_much, rel=0.01)
    assert event.data["total_bytes"]


@pytest.mark.parametrize(
    ("run", "bad_value"),
    [
        using("torch", "torch_embedding", 99),
        using("cupy", "cupy_store", 2**44),
        using("cupy", "cupy_store", 1),
        using("triton", "triton_store", 2**42),
        using("jax", "jax_store", 2**29 - 1),
    ],
    ids=["torch assert", "cupy illegal", "cupy misaligned", "triton illegal", "jax illegal"],
)
def test_one_bad_request_loses_the_context_and_fails_liveness(server, run, bad_value):
    assert server.post(run=run, value=0).status_code == 200, server.log
    first = server.ended(server.post(run=run, value=bad_value))
    assert first["outcome"] == "failed"
    server.events.wait_for("compute_failure", trigger="context_lost")
    assert server.health("/health/live") == (503, "unavailable", ["device_context_lost"])
    assert server.post(run=run, value=0).status_code == 503
    incident = incident_of(server)
    assert (incident["cause"], incident["first_failed_request"]) == (
        "device_context_lost",
        first["id"],
    )


def test_a_clients_text_does_not_condemn_a_context_that_works(server):
    assert server.post(run="torch_embedding", value=0).status_code == 200
    for _ in range(4):
        server.ended(server.post(run="quote", value="CUDA error: device-side assert triggered"))
    assert server.post(run="torch_embedding", value=0).status_code == 200
    assert server.health("/health/live") == (200, "accepting", [])


@pytest.mark.parametrize("run", [using(name, f"{name}_allocate") for name in ("cupy", "jax")])
def test_each_librarys_oom_has_its_size_and_leaves_the_context_alive(server, run):
    assert ending(server.ended(server.post(run=run, value=1000 * GIB)))[1] == "out_of_memory"
    oom = server.events.wait_for("out_of_memory_condition", pool="device").data
    assert oom["requested_bytes"] == pytest.approx(1000 * GIB, rel=0.01)
    assert server.post(run=run, value=GIB).status_code == 200
    assert server.health() == (200, "accepting", [])


def test_asking_the_driver_does_not_disturb_a_graph_that_is_being_captured():
    counter, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with ThreadPoolExecutor(1) as thread, torch.cuda.graph(graph):
        counter += 1
        lost = thread.submit(context_is_lost).result()
        counter += 1
    graph.replay()
    assert (lost, counter.item()) == (False, 2)


def test_an_oom_names_the_neighbour_that_filled_the_card(server):
    def held(by):
        return max(device[f"memory_{by}_bytes"] or 0 for device in server.state()["devices"])

    server.post(run="torch_allocate", value=GIB).raise_for_status()
    wait_until(lambda: held("own") >= GIB)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], **pipes) as neighbour:
        taken = int(neighbour.stdout.readline())
        wait_until(lambda: held("neighbour") >= taken)
        server.post(run="torch_allocate", value=4 * GIB)
        oom = server.events.wait_for("out_of_memory_condition").data
    assert GIB <= oom["own_bytes"] < 3 * GIB
    assert taken <= oom["neighbour_bytes"] <= oom["used_bytes"] - GIB
    assert oom["neighbour_pid"] != server.process.pid
    assert "and neighbours" in incident_of(server)["summary"]


def test_gpm_tells_an_idle_card_from_one_bound_by_memory_or_by_arithmetic(serve):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs a GPU with GPM")
    matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
    source, target = torch.ones(2, GIB, dtype=torch.uint8, device="cuda")
    own = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    node = serve(gpu_interval="250ms", devices=own)

    def busy_and(workload):
        found = [d for d in node.state()["devices"] if (d["utilization_ratio"] or 0) > 0.8]
        return found and found[0]["workload"] == workload and found[0]

    with repeating(lambda: matrix @ matrix):
        assert wait_until(lambda: busy_and("compute_bound"))["sm_activity_ratio"] > 0.5
    with repeating(lambda: target.copy_(source)):
        assert wait_until(lambda: busy_and("memory_bound"))["tensor_activity_ratio"] < 0.5
    with repeating(lambda: torch.cuda._sleep(10**8)):
        assert wait_until(lambda: busy_and("idle"))["invalid_readings"] == {}
