import asyncio

import pytest
from fastapi import FastAPI, HTTPException

import inferpulse
from inferpulse.common.diagnosis import diagnose
from inferpulse.common.host_memory import HostMemory
from tests.support.client import CHAT, ending
from tests.support.fake_nvml import GIB, uuid
from tests.support.frames import TOKEN
from tests.support.inside import companion_of, server_of
from tests.support.scripted_app import OutOfMemoryError
from tests.support.waiting import wait_until

CUDA_OOM = "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 80 GiB"


def named(name, base):
    return type(name, (base,), {})


def caused(outer, inner):
    outer.__cause__ = inner
    return outer


@pytest.mark.parametrize(
    ("error", "pool", "size"),
    [
        (RuntimeError(CUDA_OOM), "device", 2 * GIB),
        (type("OutOfMemoryError", (RuntimeError,), {})("in other words"), "device", None),
        (RuntimeError("CUDA error: out of memory"), "device", None),
        (RuntimeError("Prefill out of memory. Try to lower your batch size."), "kv_cache", None),
        (ValueError("Loaded weights leave no GPU memory for the KV cache under"), "kv_cache", None),
        (RuntimeError("cuMemCreate: CUDA_ERROR_OUT_OF_MEMORY"), "device", None),
        (
            RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"),
            "device",
            None,
        ),
        (RuntimeError("NCCL error: Cuda failure 2 'out of memory'"), "device", None),
        (RuntimeError("NCCL error: Failed to CUDA calloc 6291456 bytes"), "device", 6291456),
        (RuntimeError(f"Worker failed with error '{CUDA_OOM}'"), "device", 2 * GIB),
        (
            ValueError("Free memory on device cuda:0 (1/80 GiB) on startup is less than x"),
            "device",
            None,
        ),
        (ValueError("No available memory for the cache blocks. Try more."), "kv_cache", None),
        (MemoryError(), "host", None),
        (caused(KeyError("wrapped"), RuntimeError(CUDA_OOM)), "device", 2 * GIB),
        (ExceptionGroup("tasks", [KeyError(), RuntimeError(CUDA_OOM)]), "device", 2 * GIB),
        (RuntimeError("NCCL error: unhandled cuda error"), None, None),
        (RuntimeError("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED"), None, None),
        (ValueError(f"invalid prompt: 'why {CUDA_OOM}?'"), None, None),
        (
            RuntimeError("Worker failed with error 'No available memory for the cache blocks'"),
            "kv_cache",
            None,
        ),
        (
            ValueError("bad: failed with error 'No available memory for the cache blocks"),
            None,
            None,
        ),
    ],
)
def test_oom_in_each_form_and_what_only_resembles_it(error, pool, size):
    found = diagnose(error)
    assert (found.cause == "out_of_memory", found.pool, found.requested_bytes) == (
        bool(pool),
        pool,
        size,
    )


JAX = named("JaxRuntimeError", RuntimeError)
CUPY = named("OutOfMemoryError", MemoryError)
TORCH = named("OutOfMemoryError", RuntimeError)
EXHAUSTED = "RESOURCE_EXHAUSTED: "


@pytest.mark.parametrize(
    ("kind", "text", "pool", "size"),
    [
        # As seen on a card.
        (JAX, f"{EXHAUSTED}Out of memory while trying to allocate 200.00GiB", "device", 200 * GIB),
        (CUPY, "Out of memory allocating 214,748,364,800 bytes", "device", 200 * GIB),
        (RuntimeError, "cudaErrorMemoryAllocation: out of memory", "device", None),
        (TORCH, "CUDA out of memory. Tried to allocate more than 1EB memory.", "device", None),
        (
            TORCH,
            "Allocation on device 0 would exceed allowed memory. (out of memory)\n"
            "Currently allocated     : 0 bytes\nRequested               : 200.00 GiB",
            "device",
            200 * GIB,
        ),
        (
            named("CudaAPIError", Exception),
            "[<CUresult.CUDA_ERROR_OUT_OF_MEMORY: 2>] Call to cuMemAlloc results in ...",
            "device",
            None,
        ),
        # From the libraries' sources and their users' reports.
        (RuntimeError, "Triton Error [CUDA]: out of memory", "device", None),
        (RuntimeError, "CUDA Error: out of memory at csrc/cumem_allocator.cpp:62", "device", None),
        (RuntimeError, "CUDA driver error: out of memory", "device", None),
        (
            TORCH,
            "CUDA out of memory. Allocation was ... Requested size: 3.00 GiB",
            "device",
            3 * GIB,
        ),
        (JAX, f"{EXHAUSTED}Out of memory while trying to allocate 4096 bytes.", "device", 4096),
        (JAX, f"{EXHAUSTED}Failed to allocate request for 2.00GiB on device", "device", 2 * GIB),
        (JAX, "INTERNAL: Failed to allocate 512 bytes for new constant", "device", 512),
        (
            JAX,
            "INTERNAL: a.cc:33: operation gpuGetLastError() failed: out of memory",
            "device",
            None,
        ),
        (JAX, f"{EXHAUSTED}Out of memory allocating 4096 bytes.", "host", 4096),
        (named("ResourceExhaustedError", Exception), "failed to allocate memory", "device", None),
        (RuntimeError, "NCCL error: Failed to CUDA malloc 2048 bytes", "device", 2048),
        (RuntimeError, "cuFFT error: CUFFT_ALLOC_FAILED", "device", None),
        (RuntimeError, "cusolver error: CUSOLVER_STATUS_ALLOC_FAILED", "device", None),
        (RuntimeError, "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "device", None),
        (RuntimeError, "CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED", "host", None),
        (MemoryError, "Unable to allocate 745. GiB for an array with shape", "host", 745 * GIB),
        (MemoryError, "Unable to allocate 999999999 EiB", "host", None),
        (JAX, f"{EXHAUSTED}failed to write to file", None, None),
        (RuntimeError, f"{EXHAUSTED}Quota exceeded", None, None),
        (RuntimeError, f"bad prompt: {EXHAUSTED}Out of memory", None, None),
    ],
)
def test_each_librarys_oom_with_its_size(kind, text, pool, size):
    found = diagnose(kind(text))
    assert (found.pool, found.requested_bytes) == (pool, size)


def test_a_real_host_allocation_failure_in_torch():
    import torch

    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**55, dtype=torch.uint8)
    found = diagnose(caught.value)
    assert (found.pool, found.requested_bytes) == ("host", 2**55)


def test_a_chain_that_loops_ends():
    first = KeyError()
    assert diagnose(caused(first, caused(OSError(), first))).cause == "exception"


@pytest.mark.parametrize("where", ["before", "script"], ids=["before headers", "in mid-stream"])
def test_an_oom_in_an_app_names_the_requests_and_the_last_reading(
    fake_driver, serve, caplog, where
):
    node = serve(devices="0")
    node.events.wait_for("device_ready")
    bystander = node.stream(script=[TOKEN, {"gate": "go"}, "data: [DONE]\n\n"])
    victim = node.stream(**{where: [TOKEN, {"oom": CUDA_OOM}]})
    assert ending(node.ended(victim)) == ("failed", "out_of_memory")
    wait_until(lambda: caplog.records)
    assert repr(caplog.records[0].exc_info[1]) == repr(OutOfMemoryError(CUDA_OOM))
    (event,) = node.events.of("out_of_memory_condition")
    assert event.data == {
        "device": uuid(0),
        "pool": "device",
        "used_bytes": 60 * GIB,
        "total_bytes": 80 * GIB,
        "own_bytes": None,
        "neighbour_bytes": None,
        "neighbour_pid": None,
        "requested_bytes": 2 * GIB,
        "error_type": "OutOfMemoryError",
        "requests": [response.headers["x-pulse-request-id"] for response in (bystander, victim)],
    }
    assert node.health() == (200, "degraded", ["out_of_memory"])
    node.open_gate("go")
    assert node.ended(bystander)["outcome"] == "completed"
    assert node.health() == (200, "accepting", [])


def test_an_oom_that_the_app_turns_into_its_own_503_is_still_seen(serve):
    app = FastAPI()

    @app.post(CHAT)
    async def chat():
        await asyncio.sleep(0)
        raise HTTPException(503) from RuntimeError(CUDA_OOM)

    node = serve(app)
    assert ending(node.ended(node.post())) == ("failed", "out_of_memory")


def quote_in_a_sentence(text):
    raise RuntimeError(f"cannot answer: {text}")


def raise_as_it_is(text):
    raise RuntimeError(text)


def raise_beside_a_check_for_the_words(text):
    if "CUDA out of memory" not in "the last error":
        raise RuntimeError(f"cannot answer: {text}")


def pass_to_torch(text):
    import torch

    torch.device(text)


def wrap_in_a_503(text):
    raise HTTPException(503) from RuntimeError(text)


def report(text):
    inferpulse.current_request().failed(RuntimeError(text))


@pytest.mark.parametrize(
    "handle",
    [
        *(quote_in_a_sentence, raise_as_it_is, raise_beside_a_check_for_the_words),
        *(pass_to_torch, open, wrap_in_a_503, report),
    ],
)
def test_a_clients_words_are_no_oom(serve, tmp_path, handle):
    app = FastAPI()
    app.post(CHAT)(lambda prompt: handle(prompt))
    node = serve(app, state_dir=tmp_path, restart_on="out_of_memory")
    for prompt in (
        CUDA_OOM,
        "std::bad_alloc",
        "Prefill out of memory. Try to lower your batch size",
    ):
        timeline = node.ended(node.http.post(CHAT, params={"prompt": prompt}))
        assert timeline["outcome"] == "failed"
        assert timeline["reason"] != "out_of_memory"
    assert node.health("/health/live") == (200, "accepting", [])
    assert not node.events.of("out_of_memory_condition")
    assert not node.state()["incidents"]


def allocate_too_much():
    import torch

    torch.empty(2**55, dtype=torch.uint8)


def raise_own_words():
    raise RuntimeError(f"CUDA out of memory on {'card'.upper()}")


def report_own_words():
    inferpulse.current_request().failed(RuntimeError("CUDA out of memory."))


@pytest.mark.parametrize("handler", [allocate_too_much, raise_own_words, report_own_words])
def test_a_librarys_words_or_the_programs_own_are_an_oom(serve, handler):
    app = FastAPI()
    app.post(CHAT)(handler)
    node = serve(app)
    assert ending(node.ended(node.post())) == ("failed", "out_of_memory")
    assert node.health() == (200, "degraded", ["out_of_memory"])


class Cgroup:
    """The kernel's files for a group under a parent that has the limit."""

    def __init__(self, root, version):
        self.root, self.version = root, version
        self.parent = root / "sys/fs/cgroup" / ("memory/pod" if version == 1 else "pod")
        membership = "4:memory:/pod/app\n0::/\n" if version == 1 else "0::/pod/app\n"
        self.write(root / "proc/self/cgroup", membership)
        self.write(root / "proc/meminfo", "MemTotal: 1000000 kB\nMemAvailable: 900000 kB\n")
        self.set(used=500, cache=0, kills=3)

    def set(self, used, cache, kills):
        v1 = self.version == 1
        for folder, limit in (
            (self.parent, 1000),
            (self.parent / "app", 2**63 - 4096 if v1 else "max"),
        ):
            self.write(folder / "memory.stat", f"{'total_' if v1 else ''}inactive_file {cache}\n")
            self.write(folder / ("memory.limit_in_bytes" if v1 else "memory.max"), limit)
            self.write(folder / ("memory.usage_in_bytes" if v1 else "memory.current"), used)
            self.write(
                folder / ("memory.oom_control" if v1 else "memory.events"),
                f"oom 9\noom_kill {kills}\n",
            )

    def write(self, path, text):
        path.parent.mkdir(parents=True, exist_ok=True)
        (self.root / "staged").write_text(str(text))
        (self.root / "staged").rename(path)


def serve_in(serve, cgroup, **settings):
    def use_cgroup(pulse):
        companion_of(pulse).hardware.host = HostMemory(cgroup.root)
        server_of(pulse).failures.host = HostMemory(cgroup.root)

    node = serve(prepare=use_cgroup, **settings)
    wait_until(
        lambda: node.state()["host"] == {"memory_used_bytes": 500, "memory_total_bytes": 1000}
    )
    return node


@pytest.mark.parametrize("version", [1, 2])
def test_cgroup_pressure_leaves_out_page_cache_and_only_new_kills_count(serve, tmp_path, version):
    cgroup = Cgroup(tmp_path, version)
    node = serve_in(serve, cgroup, gpu_interval="5ms")
    cgroup.set(used=990, cache=400, kills=3)
    wait_until(lambda: node.metric("inferpulse_host_memory_used_bytes") == 590)
    assert not {"memory_pressure_crossed", "out_of_memory_condition"} & set(node.events.kinds())
    cgroup.set(used=990, cache=0, kills=3)
    node.events.wait_for("memory_pressure_crossed", pool="host", used_bytes=990)
    cgroup.set(used=300, cache=0, kills=4)
    assert node.events.wait_for("out_of_memory_condition", pool="host").source == "host"
    node.events.wait_for("memory_pressure_cleared", pool="host")


@pytest.mark.parametrize(("kills", "cause"), [(4, "out_of_memory"), (3, "unknown")])
def test_an_engine_that_vanishes_is_an_oom_only_if_the_kernel_says_so(
    serve, tmp_path, kills, cause
):
    cgroup = Cgroup(tmp_path, 2)
    node = serve_in(serve, cgroup, gpu_interval="1h")
    cgroup.set(used=100, cache=0, kills=kills)
    node.pulse.engine.died()
    assert node.events.of("fatal_native_failure", cause=cause)
    assert len(node.events.of("out_of_memory_condition")) == kills - 3


def test_this_machines_own_memory_can_be_read():
    host = HostMemory()
    host.read_pressure()
    assert 0 < host.last.used_bytes <= host.last.total_bytes
