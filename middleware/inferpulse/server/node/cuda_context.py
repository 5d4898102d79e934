"""Asks whether this process's CUDA contexts still work. It loads and initialises nothing."""

import ctypes
import os
import sys

from inferpulse.common.cuda_errors import FATAL_CODES

LIBRARY = "libcuda.so.1"
# They all work in each device's primary context, through one copy of the driver's library.
_FRAMEWORKS = ("torch", "cupy", "jax", "triton")


def framework_is_loaded() -> bool:
    return any(name in sys.modules for name in _FRAMEWORKS)


def context_is_lost() -> bool:
    """Can block in the driver. False also where there is no context to ask."""
    try:
        cuda = ctypes.CDLL(LIBRARY, mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    count = ctypes.c_int()
    if (code := cuda.cuDeviceGetCount(ctypes.byref(count))) != 0:
        return code in FATAL_CODES
    return any(_ask(cuda, ordinal) in FATAL_CODES for ordinal in range(count.value))


def _ask(cuda: ctypes.CDLL, ordinal: int) -> int:
    """After a fatal error every call in a context returns it. This one queues and waits for no
    work, so it cannot disturb a kernel that runs or a graph that is being captured."""
    device, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    context, free, total = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
    code: int = cuda.cuDeviceGet(ctypes.byref(device), ordinal)
    code = code or cuda.cuDevicePrimaryCtxGetState(
        device, ctypes.byref(flags), ctypes.byref(active)
    )
    # Retaining a context that is not active would create it, and take the card's memory.
    if code or not active.value:
        return code
    code = int(cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device))
    if code:
        return code
    try:
        code = int(cuda.cuCtxPushCurrent_v2(context))
        if not code:
            code = int(cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)))
            cuda.cuCtxPopCurrent_v2(ctypes.byref(context))
        return code
    finally:
        cuda.cuDevicePrimaryCtxRelease_v2(device)
