"""Tells an out-of-memory error from others by class names and text, without importing torch."""

import re
from collections.abc import Iterator

import msgspec

from inferpulse.devices.nvidia import errors as cuda
from inferpulse.events.codes import Cause, MemoryPool
from inferpulse.events.text import clean_text

_MAX_CHAIN = 32
_MAX_SEARCHED_CHARS = 8192

# (pool, classes that may carry the text, text). The classes matter: a validation error can
# quote a prompt that talks about CUDA. vLLM's start-up checks raise ValueError, so their texts
# must stand at the start, or follow the words with which a worker's error is passed on.
_NATIVE = ("RuntimeError", "MemoryError", "OSError")
_SIGNATURES: tuple[tuple[MemoryPool, tuple[str, ...], str], ...] = (
    ("host", _NATIVE, r"DefaultCPUAllocator: (can't allocate|not enough) memory"),
    ("host", _NATIVE, r"std::bad_alloc|\[Errno 12\]"),
    ("device", _NATIVE, r"(XPU|MPS backend) out of memory"),
    *(("device", _NATIVE, text) for text in cuda.OUT_OF_MEMORY),
    (
        "device",
        ("ValueError", "RuntimeError"),
        r"(^|failed with error ')Free memory on device .{0,80} on startup is less than",
    ),
    (
        "kv_cache",
        ("ValueError", "RuntimeError"),
        r"(^|failed with error ')(No available memory for the cache blocks"
        r"|To serve at least one request .{0,200}larger than the available KV cache memory"
        r"|The model's max seq len .{0,120}that can be stored in KV cache)",
    ),
)
_DEVICE_ERROR = re.compile(cuda.DEVICE_ERROR)
_REQUESTED = re.compile(
    rf"(?:[Tt]ried to allocate|Unable to allocate|{cuda.REQUESTED_SIZE}) "
    r"(\d{1,18}(?:\.\d+)?) ?(bytes|[KMGT]iB)"
)
_BYTES_PER_UNIT = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}


class Diagnosis(msgspec.Struct, frozen=True):
    """What may be kept of an error. Its text is not: that may quote a request."""

    cause: Cause = "unknown"
    error_type: str | None = None
    pool: MemoryPool | None = None
    requested_bytes: int | None = None


def diagnose(error: BaseException | None) -> Diagnosis:
    """Unlike the error, the result can be sent to another process."""
    if error is None:
        return Diagnosis()
    cause: Cause = "exception"
    for link in _chain(error):
        classes = {base.__name__ for base in type(link).__mro__}
        text = _text_of(link)
        if (pool := _pool_of(classes, text)) is not None:
            size = _REQUESTED.search(text)
            requested = int(float(size[1]) * _BYTES_PER_UNIT[size[2]]) if size else None
            return Diagnosis("out_of_memory", clean_text(type(link).__name__), pool, requested)
        if "RuntimeError" in classes and _DEVICE_ERROR.search(text):
            cause = "device_error"
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return Diagnosis(cause, clean_text(type(error).__name__))


def _pool_of(classes: set[str], text: str) -> MemoryPool | None:
    for pool, carriers, pattern in _SIGNATURES:
        if not classes.isdisjoint(carriers) and re.search(pattern, text, re.DOTALL):
            return pool
    if "OutOfMemoryError" in classes:
        return "device"
    return "host" if "MemoryError" in classes else None


def _chain(error: BaseException) -> Iterator[BaseException]:
    pending = [error]
    seen: set[int] = set()  # by id: some errors, such as NVML's, cannot be hashed or compared
    while pending and len(seen) < _MAX_CHAIN:
        link = pending.pop(0)
        if id(link) not in seen:
            seen.add(id(link))
            yield link
            pending += [inner for inner in (link.__cause__, link.__context__) if inner is not None]
            if isinstance(link, BaseExceptionGroup):
                pending += link.exceptions


def _text_of(error: BaseException) -> str:
    try:
        return str(error)[:_MAX_SEARCHED_CHARS]
    except Exception:
        return ""
