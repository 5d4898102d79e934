"""Who holds a device's memory: this node's processes, or a neighbour."""

from typing import NamedTuple

from inferpulse.common.process_tree import Processes

# Memory that no listed process holds is the driver's own up to here. Beyond, it is that of
# processes which the driver hides, as newer ones do with other containers'.
DRIVER_BYTES = 2**30
# A process that begins to use a device takes at least this much.
_CONTEXT_BYTES = 2**26


class Held(NamedTuple):
    own_bytes: int | None = None
    neighbour_bytes: int | None = None
    # The neighbour that holds most, as the driver numbers it.
    neighbour_pid: int | None = None


class MemoryHolders:
    def __init__(self, processes: Processes, context_file: str) -> None:
        """A process maps `context_file` once it can hold a device's memory."""
        self._processes = processes
        self._context_file = context_file
        self._listed: dict[str, frozenset[int]] = {}
        self._used_when_asked: dict[str, int] = {}
        self._ours: frozenset[int] | None = None
        # Our processes, and the host's ids for them, from when nobody else was listed.
        self._alone: tuple[frozenset[int], frozenset[int]] | None = None

    def split(self, device: str, listed: list[tuple[int, int | None]], used: int | None) -> Held:
        """`listed` is the driver's (pid, bytes). `/proc` is read only after a change."""
        pids = frozenset(pid for pid, _ in listed)
        moved = abs((used or 0) - self._used_when_asked.get(device, 0)) >= _CONTEXT_BYTES
        # We may have begun to use the device without being listed. A host has too many processes
        # to go through each time, and there the list is whole unless it is empty.
        may_be_unlisted = not self._ours and (self._processes.in_container or not pids)
        if pids != self._listed.get(device) or (moved and may_be_unlisted):
            self._listed[device], self._used_when_asked[device] = pids, used or 0
            self._ours = self._find_ours(frozenset().union(*self._listed.values()))
        sizes = [(size, pid) for pid, size in listed if size is not None]
        if self._ours is None or len(sizes) < len(listed):
            return Held()
        others = [(size, pid) for size, pid in sizes if pid not in self._ours]
        total, theirs = sum(size for size, _ in sizes), sum(size for size, _ in others)
        hidden = used - total if used is not None and used - total > DRIVER_BYTES else 0
        largest, pid = max(others, default=(0, 0))
        return Held(total - theirs, theirs + hidden, pid if pid and largest > hidden else None)

    def _find_ours(self, listed: frozenset[int]) -> frozenset[int] | None:
        processes = self._processes
        if ours := frozenset(filter(processes.is_ours, listed)):
            return ours
        users = processes.ours_that_map(self._context_file)
        if not users:
            return users
        # We use a device, yet none of the ids is ours: they are the host's. Nothing in a container
        # translates those, so they are known only from a time when the count left no doubt.
        if processes.in_container and len(listed) == len(users):
            self._alone = users, listed
        if self._alone is not None and self._alone[0] == users and self._alone[1] <= listed:
            return self._alone[1]
        return None
