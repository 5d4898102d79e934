"""Tells what an error means by its class names and text, without importing any framework."""

import re
from collections.abc import Iterator
from decimal import Decimal

from inferpulse.common import cuda_errors as cuda
from inferpulse.common.error_origin import has_own_words, may_quote
from inferpulse.schema.codes import Cause, MemoryPool
from inferpulse.schema.devices import Diagnosis
from inferpulse.schema.text import clean_text

_MAX_CHAIN = 32
_MAX_SEARCHED_CHARS = 8192

# (pool, classes that may carry the text, text). The classes matter: a validation error can
# quote a prompt that talks about CUDA. The engines' own checks raise ValueError, so their texts
# must stand at the start, or follow the words with which a worker's error is passed on.
_NATIVE = ("RuntimeError", "MemoryError", "OSError", *cuda.ERROR_CLASSES)
_XLA = ("JaxRuntimeError", "XlaRuntimeError", "RuntimeError", "ValueError")
_SIGNATURES: tuple[tuple[MemoryPool, tuple[str, ...], str], ...] = (
    ("host", _NATIVE, r"DefaultCPUAllocator: (can't allocate|not enough) memory"),
    ("host", _NATIVE, r"std::bad_alloc|\[Errno 12\]"),
    ("host", _NATIVE, cuda.HOST_OUT_OF_MEMORY),
    # XLA's status also stands for a full disk or a quota, so the words after it count too.
    (
        "host",
        _XLA,
        r"^RESOURCE_EXHAUSTED: (Out of memory allocating \d+ bytes|[^\n]{0,200}host memory)",
    ),
    (
        "device",
        _XLA,
        r"^(RESOURCE_EXHAUSTED|INTERNAL|UNKNOWN|NOT_FOUND): [^\n]{0,300}"
        r"([Oo]ut of memory|[Ff]ailed to allocate|Attempting to (allocate|reserve))",
    ),
    # TensorFlow.
    ("host", ("ResourceExhaustedError",), r"OOM when allocating .{0,300}device:CPU:\d+ by"),
    ("device", ("ResourceExhaustedError",), r"OOM when allocating|[Ff]ailed to allocate|of memory"),
    ("device", _NATIVE, r"(XPU|MPS backend) out of memory"),
    *(("device", _NATIVE, text) for text in cuda.OUT_OF_MEMORY),
    (
        "device",
        ("ValueError", "RuntimeError"),
        r"^(Worker failed with error ')?Free memory on device .{0,80} on startup is less than",
    ),
    (
        "kv_cache",
        ("ValueError", "RuntimeError"),
        r"^(Worker failed with error ')?(No available memory for the cache blocks"
        r"|To serve at least one request .{0,200}larger than the available KV cache memory"
        r"|The model's max seq len .{0,120}that can be stored in KV cache)",
    ),
    (
        "kv_cache",
        ("ValueError", "RuntimeError"),
        r"^(Loaded weights leave no GPU memory for the KV cache"
        r"|Not enough memory\. Please try to increase --mem-fraction-static"
        r"|(Prefill o|Decode o|O)ut of memory\. Try to lower your batch size"
        r"|alloc_req_slots runs out of memory)",
    ),
)
_OOM_CLASSES = ("OutOfMemoryError", "MemoryError")
_LIBRARY_CLASSES = (*cuda.LIBRARY_CLASSES, *cuda.ERROR_CLASSES, "ResourceExhaustedError")
_DEVICE_ERROR = re.compile(cuda.DEVICE_ERROR)
_REQUESTED = re.compile(
    r"(?:(?:[Tt]ried|[Tt]rying|[Ff]ailed|Unable|Attempting) to (?:allocate|reserve)"
    rf"(?: request for)?|memory allocating|Requested(?: size)? *:|{cuda.REQUESTED_SIZE}) "
    r"(\d[\d,]{0,25}(?:\.\d*)?) ?(?:bytes|B|([KMGTPE])(?:iB)?)\b"
)


def diagnose(error: BaseException | None) -> Diagnosis:
    """Unlike the error, the result can be sent to another process."""
    return _diagnose(error, trusts_text=True)


def diagnose_request_error(error: BaseException) -> Diagnosis:
    """For an error that the process survives. Its message may quote a client, so the words of an
    OOM count only where they are a library's or the program's own."""
    return _diagnose(error, trusts_text=False)


def _diagnose(error: BaseException | None, *, trusts_text: bool) -> Diagnosis:
    if error is None:
        return Diagnosis()
    cause: Cause = "exception"
    for link in _chain(error):
        classes = {base.__name__ for base in type(link).__mro__}
        text = _text_of(link)
        pool, words = _find_oom(classes, text)
        if words is not None and not trusts_text and classes.isdisjoint(_OOM_CLASSES):
            is_native = not classes.isdisjoint(_LIBRARY_CLASSES)
            pool = None if may_quote(link, error, words, is_native=is_native) else pool
        if pool is not None:
            return Diagnosis("out_of_memory", clean_text(type(link).__name__), pool, _size(text))
        if cuda.FATAL_ERROR.match(text) and _is_from_library(link, classes):
            return Diagnosis("device_error", clean_text(type(link).__name__), context_lost=True)
        if "RuntimeError" in classes and _DEVICE_ERROR.search(text):
            cause = "device_error"
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return Diagnosis(cause, clean_text(type(error).__name__))


def _is_from_library(error: BaseException, classes: set[str]) -> bool:
    if not classes.isdisjoint(cuda.LIBRARY_CLASSES):
        return True
    return "RuntimeError" in classes and has_own_words(error, cuda.LIBRARY_PACKAGES)


def _size(text: str) -> int | None:
    if (found := _REQUESTED.search(text)) is None:
        return None
    unit = 1024 ** " KMGTPE".index(found[2] or " ")
    size = int(Decimal(found[1].replace(",", "")) * unit)
    return size if size < 2**63 else None  # it must fit the integers of every export


def _find_oom(classes: set[str], text: str) -> tuple[MemoryPool | None, re.Match[str] | None]:
    """The pool, and the words that name it unless the error's class does."""
    for pool, carriers, pattern in _SIGNATURES:
        if not classes.isdisjoint(carriers) and (words := re.search(pattern, text, re.DOTALL)):
            return pool, words
    if "OutOfMemoryError" in classes:
        return "device", None
    return "host" if "MemoryError" in classes else None, None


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
