"""The host's memory, by this process's cgroup (v1 or v2) where that has a limit."""

import threading
import time
from pathlib import Path
from typing import NamedTuple

from inferpulse.schema.devices import Diagnosis
from inferpulse.schema.kinds.resource import Memory, MemoryPressureCleared, MemoryPressureCrossed

HIGH_MARK = 0.95
LOW_MARK = 0.9
# A process that dies this soon after an OOM kill is taken to be its victim.
KILL_RECENT_S = 5.0
KILLED = Diagnosis("out_of_memory", pool="host")


class _Files(NamedTuple):
    usage: str
    limit: str
    kills: str
    # Page cache that the kernel takes back before it kills anything.
    reclaimable: str


_V1 = _Files(
    "memory.usage_in_bytes", "memory.limit_in_bytes", "memory.oom_control", "total_inactive_file"
)
_V2 = _Files("memory.current", "memory.max", "memory.events", "inactive_file")


class HostMemory:
    def __init__(self, root: Path = Path("/")) -> None:
        self.last = Memory(pool="host")
        self._root = root
        self._group: tuple[_Files, list[Path]] | None = None
        self._kills: int | None = None
        self._killed_at: float | None = None
        self._under_pressure = False
        self._lock = threading.Lock()

    @property
    def killed_recently(self) -> bool:
        return self._killed_at is not None and time.monotonic() - self._killed_at < KILL_RECENT_S

    def count_new_kills(self) -> int:
        """Since the last call; the first one sets the baseline. Reads one kernel file."""
        files, folders = self._find_group()
        with self._lock:
            kills = _read_key_values(folders[0] / files.kills).get("oom_kill") if folders else None
            before, self._kills = self._kills, self._kills if kills is None else kills
            if kills is None or before is None or kills <= before:
                return 0
            self._killed_at = time.monotonic()
            return kills - before

    def read_pressure(self) -> Memory | None:
        """Take a reading. Returns an event if it crossed a mark."""
        if (reading := self._read()) is None:
            return None
        used, total = reading
        self.last = Memory(None, "host", used, total)
        under_pressure = used >= total * (LOW_MARK if self._under_pressure else HIGH_MARK)
        if under_pressure == self._under_pressure:
            return None
        self._under_pressure = under_pressure
        return (MemoryPressureCrossed if under_pressure else MemoryPressureCleared)(
            None, "host", used, total
        )

    def _read(self) -> tuple[int, int] | None:
        """Used and total bytes of whichever is fullest: the machine, or a cgroup above us."""
        pools = [machine] if (machine := machine_memory(self._root)) else []
        files, folders = self._find_group()
        for folder in folders:
            limit = _number(folder / files.limit)
            # v1 writes "no limit" as a number near 2**63.
            if limit and limit < 2**60 and (usage := _number(folder / files.usage)) is not None:
                reclaimable = _read_key_values(folder / "memory.stat").get(files.reclaimable, 0)
                pools.append((max(usage - reclaimable, 0), limit))
        return max(pools, key=lambda pool: pool[0] / pool[1], default=None)

    def _find_group(self) -> tuple[_Files, list[Path]]:
        """Our cgroup's folder and those above it."""
        if self._group is None:
            lines = _text(self._root / "proc/self/cgroup").splitlines()
            paths = {
                controller: parts[2]
                for parts in (line.split(":", 2) for line in lines if line.count(":") >= 2)
                for controller in parts[1].split(",")
            }
            files, name = (_V1, "memory") if "memory" in paths else (_V2, "")
            mount = self._root / "sys/fs/cgroup" / name
            own = mount / paths.get(name, "").lstrip("/")
            # In a container the path can be the host's, with our own group mounted as the top.
            chain = [own, *own.parents]
            folders = [f for f in chain if f.is_relative_to(mount) and _text(f / files.usage)]
            self._group = files, folders
        return self._group


def machine_memory(root: Path = Path("/")) -> tuple[int, int] | None:
    """Used and total bytes, whatever a cgroup allows."""
    sizes = _read_key_values(root / "proc/meminfo")
    total, available = sizes.get("MemTotal:"), sizes.get("MemAvailable:")
    return ((total - available) * 1024, total * 1024) if total and available is not None else None


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    text = _text(path).strip()
    return int(text) if text.isdigit() else None


def _read_key_values(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _text(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}
