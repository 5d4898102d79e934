"""Runs each variant in its own process, in alternating rounds."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import psutil

_MARK = "result "


@contextmanager
def variant_processes(
    module: str, names: Iterable[str], *arguments: str
) -> Iterator[dict[str, Callable[..., Any]]]:
    """For each name, a function that runs one round in `python -m module NAME ARGUMENTS`."""

    def rounds_of(process: subprocess.Popen[str]) -> Callable[..., Any]:
        def run_round(*values: object) -> Any:
            print(json.dumps(values), file=process.stdin, flush=True)
            line = next(line for line in process.stdout or () if line.startswith(_MARK))
            return json.loads(line.removeprefix(_MARK))

        return run_round

    with ExitStack() as stack:
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        processes = {
            name: subprocess.Popen([sys.executable, "-m", module, name, *arguments], **pipes)
            for name in names
        }
        for process in processes.values():
            stack.callback(process.communicate)
        yield {name: rounds_of(process) for name, process in processes.items()}


def serve_rounds(run_round: Callable[..., Any]) -> None:
    """Runs in the child: reads each round's arguments, and prints its result."""
    for line in sys.stdin:
        print(_MARK + json.dumps(run_round(*json.loads(line))), flush=True)


def resident_bytes(pid: int | None = None) -> int:
    return int(psutil.Process(pid).memory_info().rss)


def cpu_seconds(pid: int) -> float:
    """Of all its threads, in nanoseconds' resolution: this is Linux's `clock_getcpuclockid`."""
    return time.clock_gettime(~pid << 3 | 2)
