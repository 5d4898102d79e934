"""Run these on a machine with an NVIDIA GPU: `pytest -m gpu`."""

import pytest
import torch
from fastapi import FastAPI

from tests.support.client import CHAT, ending
from tests.support.waiting import wait_until

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]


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
