"""What the kernel says of a server's processes, and the environment of those that we start."""

import hashlib
import os
import sys
import time
from contextlib import suppress
from pathlib import Path


def process_key(pid: int) -> str:
    """Tells a process from a later one with its pid, as in a restarted container."""
    facts: list[object] = [pid, _start_ticks(pid)]
    with suppress(OSError):
        facts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        facts.append(os.readlink("/proc/self/ns/pid"))
    return f"{pid}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:8]}"


def recent_children(pid: int, max_age_s: float) -> set[int]:
    """Those that still run. Empty where the system does not say."""
    try:
        children = map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())
    except OSError:
        return set()
    since = (time.clock_gettime(time.CLOCK_BOOTTIME) - max_age_s) * os.sysconf("SC_CLK_TCK")
    return {child for child in children if (_start_ticks(child) or 0) > max(since, 0)}


def _start_ticks(pid: int) -> int | None:
    """`None` for a process that has ended."""
    try:
        # The name before the bracket may hold spaces. The state and the start time follow it.
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        return None if fields[0] == b"Z" else int(fields[19])
    except (OSError, IndexError):
        return None


def is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def child_environment() -> dict[str, str]:
    # It must import this very copy of inferpulse, and has no use for a pool of threads in NumPy.
    path = os.pathsep.join(filter(None, map(str, sys.path)))
    package_parent = str(Path(__file__).parents[2])
    path = path if package_parent in sys.path else f"{package_parent}{os.pathsep}{path}"
    return {**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
