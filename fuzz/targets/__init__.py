"""Each module here has `seeds()`, and `check(data)`, which raises when a promise is broken.

An input is `HEADER_BYTES` bytes that choose how it is read, and then the bytes to read.
"""

NAMES = (
    *("response", "request", "headers", "metrics", "errors", "handles", "sglang"),
    *("journal", "records", "history", "times", "settings", "tenants", "session", "flags"),
)
HEADER_BYTES = 4


def with_header(content: bytes, *choices: int) -> bytes:
    return bytes(choices).ljust(HEADER_BYTES, b"\0") + content


def take_header(data: bytes) -> tuple[bytes, bytes]:
    return data[:HEADER_BYTES].ljust(HEADER_BYTES, b"\0"), data[HEADER_BYTES:]
