"""A lost CUDA context restarts the node, and nothing that a client can write does."""

import asyncio
import ctypes
import sys
import types

import pytest
from fastapi import FastAPI, HTTPException
from fastapi.responses import StreamingResponse

from inferpulse.common.diagnosis import diagnose
from inferpulse.companion.store.incident_files import read_incident
from inferpulse.server.node import cuda_context as context
from tests.devices.watching import HEALTHY, without_keep_alive
from tests.support.client import CHAT, ending
from tests.support.frames import TOKEN
from tests.support.waiting import wait_until

ASSERT = "CUDA error: device-side assert triggered\nSearch for `cudaErrorAssert' in https://..."
ILLEGAL = "an illegal memory access was encountered"
DEAD = (503, "unavailable", ["device_context_lost"])
AcceleratorError, CUDARuntimeError, CUDADriverError, JaxRuntimeError = (
    type(name, (RuntimeError,), {})
    for name in ("AcceleratorError", "CUDARuntimeError", "CUDADriverError", "JaxRuntimeError")
)


def caught(call, *args):
    try:
        call(*args)
    except Exception as error:
        return error


def throw(error):
    raise error


def native_error(module, text):
    """As a C extension raises it, when that module calls it."""
    names = {"__name__": module, "fail": ctypes.pythonapi.PyErr_SetString}
    call = eval("lambda *args: fail(*args)", names)
    return caught(call, ctypes.py_object(RuntimeError), text.encode())


def constant_error():
    raise RuntimeError(ASSERT)


def model_app():
    app, batch_error = FastAPI(), AcceleratorError(ASSERT)
    app.state.batch, full = [], asyncio.Event()

    @app.post(CHAT)
    async def infer(body: dict):
        if (how := body.get("fail")) == "batch":
            app.state.batch.append(body)
            if len(app.state.batch) == 4:
                full.set()
            await full.wait()
            raise batch_error
        if how == "raise":
            raise AcceleratorError(ASSERT)
        if how == "hide":
            raise HTTPException(500) from AcceleratorError(ASSERT)
        if how == "stream":
            return StreamingResponse(stream(), media_type="text/event-stream")
        return {"choices": [{"index": 0, "finish_reason": "stop"}]}

    async def stream():
        yield TOKEN
        raise AcceleratorError(ASSERT)

    return app


@pytest.fixture
def serve(serve):
    return lambda *args, **settings: without_keep_alive(serve(*args, **settings))


@pytest.fixture
def cuda(fake_driver, monkeypatch):
    """A framework that has loaded the fake driver, and has a context."""
    monkeypatch.setattr(context, "LIBRARY", str(fake_driver.path))
    monkeypatch.setitem(sys.modules, "cupy", types.ModuleType("cupy"))
    fake_driver.set(context_active=1)
    yield fake_driver
    wait_until(lambda: fake_driver.get("context_holds") == 0)


@pytest.mark.parametrize(
    "error",
    [
        AcceleratorError(ASSERT),
        AcceleratorError(f"CUDA error: {ILLEGAL}"),
        AcceleratorError("CUDA error: an illegal instruction was encountered"),
        AcceleratorError("CUDA error: misaligned address"),
        AcceleratorError("CUDA error: unspecified launch failure"),
        AcceleratorError("CUDA error: uncorrectable ECC error encountered"),
        CUDARuntimeError(f"cudaErrorIllegalAddress: {ILLEGAL}"),
        CUDADriverError("CUDA_ERROR_MISALIGNED_ADDRESS: misaligned address"),
        JaxRuntimeError(
            "INTERNAL: CUDA error: Failed to launch CUDA kernel: loop_add_fusion; block dims: "
            f"4x1x1: CUDA_ERROR_ILLEGAL_ADDRESS: {ILLEGAL} [executable_name='jit__lambda']"
        ),
        native_error("triton.backends.nvidia.driver", f"Triton Error [CUDA]: {ILLEGAL}"),
        native_error("torch.nn.functional", ASSERT),
        caught(constant_error),
        ExceptionGroup("tasks", [KeyError(), AcceleratorError(ASSERT)]),
    ],
)
def test_a_fatal_error_in_each_librarys_words(error):
    found = diagnose(error)
    assert (found.cause, found.context_lost) == ("device_error", True)


@pytest.mark.parametrize(
    "error",
    [
        caught(throw, RuntimeError(ASSERT)),
        caught(throw, RuntimeError(f"cannot answer {ASSERT}")),
        caught(throw, ValueError(ASSERT)),
        caught({}.pop, ASSERT),
        RuntimeError(ASSERT),
        native_error("my_app", ASSERT),
        native_error("torch.cuda", f"Invalid device string: '{ASSERT}'"),
        native_error("torch.cuda", f"Unknown name\n{ASSERT}"),
        JaxRuntimeError("INTERNAL: CpuCallback error: ValueError: CUDA_ERROR_ILLEGAL_ADDRESS"),
        JaxRuntimeError("INTERNAL: no kernel [executable_name='x CUDA_ERROR_ILLEGAL_ADDRESS']"),
        JaxRuntimeError("INVALID_ARGUMENT: CUDA_ERROR_ILLEGAL_ADDRESS"),
        AcceleratorError("CUDA error: invalid configuration argument"),
        AcceleratorError("CUDA error: out of memory"),
    ],
)
def test_quoted_words_and_errors_that_pass_are_not_fatal(error):
    assert not diagnose(error).context_lost


def test_real_torch_that_raises_a_clients_text_is_not_fatal():
    import torch

    errors = [caught(torch._check, False, lambda: ASSERT), caught(torch.device, ASSERT)]
    assert [(type(e), ASSERT in str(e), diagnose(e).context_lost) for e in errors] == [
        (RuntimeError, True, False)
    ] * 2


@pytest.mark.parametrize("how", ["raise", "hide", "stream"])
def test_three_in_a_row_fail_liveness_and_the_incident_names_the_first(serve, tmp_path, how):
    node, failed = serve(model_app(), state_dir=tmp_path), []
    for _ in range(3):
        assert node.health("/health/live") == HEALTHY
        failed.append(node.ended(node.stream(fail=how))["id"])
    assert node.health() == node.health("/health/live") == DEAD
    assert ending(node.ended(node.post())) == ("rejected", "unavailable")
    node.close()
    (incident,) = map(read_incident, tmp_path.glob("incidents/*.json"))
    assert (incident["cause"], incident["first_failed_request"]) == (DEAD[2][0], failed[0])
    assert incident["requests"][0]["id"] == failed[0]
    assert incident["summary"] == (
        f"The GPU context was lost with AcceleratorError, and request {failed[0]} was the first "
        "to fail; 1 request was in flight."
    )
    assert "device-side" not in str(incident)


def test_a_success_clears_the_suspicion(serve):
    node = serve(model_app())
    for how in ["raise", "raise", None] * 2 + ["raise"] * 2:
        node.ended(node.post(fail=how))
    assert node.health("/health/live") == HEALTHY


def test_a_batch_that_shares_one_error_counts_once_and_later_requests_each_count(serve):
    node = serve(model_app())
    for number in range(4):
        node.send_raw(f"batch-{number}", fail="batch")
    wait_until(lambda: node.state()["totals"]["failed"] == 4)
    assert node.health("/health/live") == HEALTHY
    for _ in range(2):
        node.ended(node.post(fail="batch"))
    assert node.health("/health/live")[0] == 503


@pytest.mark.parametrize("where", ["before", "script"])
@pytest.mark.parametrize("active", [0, 1], ids=["no context", "a context that works"])
def test_a_client_whose_text_is_the_whole_error_cannot_restart_the_node(cuda, serve, where, active):
    cuda.set(context_active=active)
    node = serve()
    for _ in range(6):
        asked = cuda.get("context_asked")
        node.ended(node.stream(**{where: [TOKEN, {"raise": ASSERT}]}))
        wait_until(lambda asked=asked: cuda.get("context_asked") > asked)
    assert node.health("/health/live") == (200, "degraded", ["failure_streak"])
    assert (node.post().status_code, cuda.get("context_active")) == (200, active)


@pytest.mark.parametrize(
    "failure",
    [
        {"before": [{"raise": "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"}]},
        {"json": {}, "status": 500},
        {"script": [TOKEN, 'data: {"error": {"message": "sorry"}}\n\n']},
    ],
    ids=["other words", "a bare 500", "an error frame"],
)
def test_the_drivers_word_is_enough_after_one_failure_of_any_kind(cuda, serve, failure):
    node = serve()
    node.ended(node.post(json={}, status=500))
    wait_until(lambda: cuda.get("context_asked"))
    node.ended(node.post())
    cuda.set(context_error=710)
    first = node.ended(node.post(**failure))["id"]
    node.events.wait_for("compute_failure", trigger="context_lost", first_failed_request=first)
    assert node.health("/health/live") == DEAD


def test_an_answer_of_the_driver_that_is_not_fatal_proves_nothing(cuda):
    verdicts = []
    for code in (2, 900, 999, 700):
        cuda.set(context_error=code)
        verdicts.append(context.context_is_lost())
    assert verdicts == [False, False, False, True]


def test_a_driver_that_hangs_when_asked_holds_up_no_request(cuda, serve):
    node = serve(model_app(), devices="off")
    cuda.set(blocked=1)
    for _ in range(3):
        node.ended(node.post(fail="raise"))
    assert node.health("/health/live") == DEAD
    assert cuda.get("context_asked") == 0
