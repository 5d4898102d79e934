"""Ordinary mistakes on a real GPU, for a server in a process of its own. The body names one."""

import functools

from fastapi import FastAPI

import inferpulse
from tests.support.client import CHAT

ANSWER = {"choices": [{"index": 0, "finish_reason": "stop"}]}
_held = []


def torch_embedding(token):
    import torch

    torch.nn.Embedding(10, 4).cuda()(torch.tensor([token], device="cuda")).sum().item()


def cupy_store(offset):
    import cupy

    source = 'extern "C" __global__ void store(char* p, long n) { *(volatile int*)(p + n) = 1; }'
    array = cupy.zeros(8, dtype="int32")
    cupy.RawKernel(source, "store")((1,), (1,), (array, cupy.int64(offset)))
    array.get()


def triton_store(offset):
    import torch

    array = torch.zeros(8, device="cuda")
    _triton_kernel()[(1,)](array, offset)
    torch.cuda.synchronize()


@functools.cache
def _triton_kernel():
    import triton
    import triton.language as tl

    @triton.jit
    def store(array, offset):
        tl.store(array + offset, 1.0)

    return store


def jax_store(offset):
    import jax
    import jax.numpy as jnp
    from jax.experimental import pallas
    from jax.experimental.pallas import triton

    def store(offsets, array):
        array[offsets[0]] = jnp.float32(1)

    shape = jax.ShapeDtypeStruct((8,), jnp.float32)
    kernel = pallas.pallas_call(store, shape, compiler_params=triton.CompilerParams())
    kernel(jnp.array([offset], jnp.int32)).tolist()


def torch_allocate(size):
    import torch

    _held.append(torch.empty(size, dtype=torch.uint8, device="cuda"))


def cupy_allocate(size):
    import cupy

    _held.append(cupy.empty(size, dtype="uint8"))


def jax_allocate(size):
    import jax.numpy as jnp

    _held.append(jnp.zeros(size, dtype="uint8").block_until_ready())


def quote(text):
    raise RuntimeError(text)


def create_app():
    app = FastAPI()

    @app.post(CHAT)
    def infer(body: dict):
        globals()[body["run"]](body["value"])
        return ANSWER

    inferpulse.instrument(app)
    return app
