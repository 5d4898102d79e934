"""Which processes are this node's, from `/proc`."""

import multiprocessing
import os
from pathlib import Path

_MAX_DEPTH = 64
# The kernel's fixed name for the first pid namespace, which is the host's.
_HOST_NAMESPACE = "pid:[4026531836]"
_FORKED_WITHOUT_EXEC = 0x40


class Processes:
    """The node is this process, or the supervisor whose worker it is, and all below that."""

    def __init__(self, root: Path = Path("/proc"), top: int | None = None) -> None:
        """A companion is told `top` by its server."""
        self._root = root
        self.in_container = self._link("self/ns/pid") != _HOST_NAMESPACE
        self.top = top or self._find_top()

    def _find_top(self) -> int:
        parent = multiprocessing.parent_process()
        top = (parent and parent.pid) or os.getpid()
        while (forked_from := self._forked_from(top)) is not None:
            top = forked_from
        return top

    def is_ours(self, pid: int) -> bool:
        """Some drivers name a thread in place of its process."""
        for _ in range(_MAX_DEPTH):
            status = dict(line.partition(":\t")[::2] for line in self._lines(f"{pid}/status"))
            if status.get("Tgid") == str(self.top):
                return True
            if not (pid := int(status.get("PPid", 0))):
                break
        return False

    def ours_that_map(self, file: str) -> frozenset[int] | None:
        """`None` if `/proc` does not say."""
        try:
            pids = [int(name) for name in os.listdir(self._root) if name.isdigit()]
            return frozenset(pid for pid in pids if self.is_ours(pid) and self._maps(pid, file))
        except OSError:
            return None

    def _maps(self, pid: int, file: str) -> bool:
        try:
            return file.encode() in (self._root / f"{pid}/maps").read_bytes()
        except (FileNotFoundError, ProcessLookupError):  # it has just ended
            return False

    def _forked_from(self, pid: int) -> int | None:
        """Its parent, if that runs the same program, as gunicorn's arbiter does."""
        fields = "".join(self._lines(f"{pid}/stat")).rpartition(")")[2].split()
        if len(fields) < 7 or not int(fields[6]) & _FORKED_WITHOUT_EXEC:
            return None
        program = self._link(f"{pid}/exe")
        return int(fields[1]) if program and program == self._link(f"{fields[1]}/exe") else None

    def _lines(self, name: str) -> list[str]:
        try:
            return (self._root / name).read_text(errors="replace").split("\n")
        except OSError:
            return []

    def _link(self, name: str) -> str | None:
        try:
            return os.readlink(self._root / name)
        except OSError:
            return None
