"""An exception's text: its diagnosis can be exported, and a quoted prompt is no device fault."""

from collections.abc import Iterator

import msgspec

from fuzz.targets import take_header, with_header
from inferpulse.common.diagnosis import diagnose
from inferpulse.schema.devices import Diagnosis

MAX_INPUT_BYTES = 8192
_CLASSES = [
    type(name, (RuntimeError,), {})
    for name in ("Error", "AcceleratorError", "XlaRuntimeError", "ResourceExhaustedError")
]
_TEXTS = (
    "CUDA out of memory. Tried to allocate 1,024.50 GiB. GPU 0 has a total capacity of 79 GiB",
    "RESOURCE_EXHAUSTED: Out of memory allocating 17179869184 bytes.",
    "OOM when allocating tensor on /job:localhost/device:CPU:0 by allocator cpu",
    "CUDA error: device-side assert triggered",
    "INTERNAL: Failed to launch 'kernel': CUDA_ERROR_ILLEGAL_ADDRESS",
    "Worker failed with error 'No available memory for the cache blocks. Requested: 1EiB'",
)


def seeds() -> Iterator[bytes]:
    return (with_header(text.encode(), number) for text in _TEXTS for number in range(4))


def check(data: bytes) -> None:
    header, content = take_header(data)
    text = content.decode(errors="surrogateescape")
    found = diagnose(_CLASSES[header[0] % len(_CLASSES)](text))
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(found), type=Diagnosis) == found
    assert found.requested_bytes is None or 0 <= found.requested_bytes < 2**63
    assert (found.pool is not None) == (found.cause == "out_of_memory")
    quoted = diagnose(ValueError(f"The prompt is not valid: {text}"))
    assert quoted == Diagnosis("exception", "ValueError"), quoted
