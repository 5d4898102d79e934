"""Runs a probe in a process of its own, since one that is stuck in a driver cannot even exit."""

import asyncio
import json
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

START_TIMEOUT_S = 60.0


class ProbeFailed(Exception):
    pass


async def run_probe(module: str, timeout: float) -> Any:
    """The clock starts once the probe says that it has begun. Raises `TimeoutError` after it."""
    # Not asyncio's own subprocess, which waits for the child when the loop closes.
    process = subprocess.Popen(  # noqa: ASYNC220
        [sys.executable, "-P", "-m", module],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )
    reader = asyncio.StreamReader(limit=2**20)
    pipe, _ = await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), process.stdout
    )
    try:
        try:
            await asyncio.wait_for(reader.readline(), START_TIMEOUT_S)
        except TimeoutError:
            raise ProbeFailed(f"it did not start in {START_TIMEOUT_S:.0f} s") from None
        answer = await asyncio.wait_for(reader.readline(), timeout)
    finally:
        pipe.close()
        process.kill()
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.5)
    try:
        reply = json.loads(answer)
    except ValueError:
        raise ProbeFailed("its process died") from None
    if "error" in reply:
        raise ProbeFailed(reply["error"])
    return reply["result"]


def run_as_probe(probe: Callable[[], Any]) -> None:
    """Runs in the child. Redirects stdout, so that library output cannot corrupt the result."""
    with os.fdopen(os.dup(1), "w", buffering=1) as parent:
        os.dup2(2, 1)
        parent.write("begun\n")
        try:
            reply = {"result": probe()}
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {str(error)[:200]}"}
        parent.write(json.dumps(reply) + "\n")
