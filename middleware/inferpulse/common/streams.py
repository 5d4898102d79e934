"""Writing to stdout and stderr, which may be pipes that nobody reads."""

import os
import select
from contextlib import suppress
from typing import IO, Any


def is_full(stream: Any) -> bool:
    """Whether a write would block. False for anything that has no file descriptor."""
    try:
        poller = select.poll()
        poller.register(stream.fileno(), select.POLLOUT)
    except (AttributeError, OSError, TypeError, ValueError):
        return False
    return not poller.poll(0)


def write_or_drop(stream: IO[str] | None, text: str) -> bool:
    """Returns whether it was written. It bypasses the stream's buffer, since bytes left there make
    Python hang or abort when it exits."""
    if stream is None or is_full(stream):
        return False
    with suppress(OSError, ValueError):  # it is closed, or its reader has gone
        try:
            descriptor = stream.fileno()
        except (AttributeError, OSError):  # it is not a file
            stream.write(text)
        else:
            os.write(descriptor, text.encode(errors="replace"))
        return True
    return False
