"""Starts the node's companion process, connects to it, and ends it if it hangs.

Whichever worker takes a file lock starts it. The companion inherits that lock, so the kernel frees
it when the companion ends.
"""

import fcntl
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from inferpulse.common.channel import Channel, listen
from inferpulse.common.processes import child_environment
from inferpulse.schema.messages import Alive, Hello, ToServer

# It says that it is alive four times a second. After this long, queries do not wait for it. Nor
# do they if it has been behind with its facts for as long.
SILENT_S = 3.0
HUNG_S = 10.0
# The same two limits, while it starts.
SLOW_START_S = 6.0
START_TIMEOUT_S = 30.0
MAX_RESTART_DELAY_S = 2.0
_STEADY_AFTER_S = 30.0
# A pause of our own process says nothing of the companion.
_LONGEST_TURN_S = 0.5
# Sent to a whole process group or service, these are for the server. The companion follows it.
SERVERS_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)

_decode = msgspec.msgpack.Decoder(ToServer).decode
# A child that was forked during a start would keep the lock and the socket for ever.
_starting = threading.Lock()
os.register_at_fork(
    before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_starting.release
)


class CompanionProcess:
    """For the link's thread."""

    def __init__(self, folder: Path, hello: Hello) -> None:
        self.channel: Channel | None = None
        # Set once it has answered.
        self.pid: int | None = None
        self.lost_facts = 0
        # Why it is not there, and how many starts in a row have failed.
        self.problem: str | None = None
        self.failed_starts = 0
        self._folder = folder
        self._hello = hello
        self._child: subprocess.Popen[bytes] | None = None
        self._silent_s = self._behind_s = self._away_s = self._retry_at = 0.0
        self._turned_at = self._connected_at = time.monotonic()
        self._short_lives = 0

    @property
    def is_answering(self) -> bool:
        """Or it is likely to, soon. Any thread may ask."""
        if self.pid is None:
            return self._away_s < SLOW_START_S
        return max(self._silent_s, self._behind_s) < SILENT_S

    def read(
        self, *, has_mail: bool, is_behind: bool, is_in_a_hurry: bool
    ) -> list[ToServer] | None:
        """Call it several times a second, with whether `channel` can be read. `None` says that the
        connection has just been lost."""
        now = time.monotonic()
        passed, self._turned_at = min(now - self._turned_at, _LONGEST_TURN_S), now
        self._away_s = self._away_s + passed if self.pid is None else 0.0
        self._behind_s = self._behind_s + passed if self.pid and is_behind else 0.0
        if (channel := self.channel) is None:
            if now >= self._retry_at:
                self._connect(now)
            return []
        read_before = channel.bytes_read
        messages: list[ToServer] = list(map(_decode, channel.read())) if has_mail else []
        self._silent_s = 0.0 if channel.bytes_read > read_before else self._silent_s + passed
        for message in messages:
            if isinstance(message, Alive):
                self.pid, self.lost_facts = message.pid, message.lost_facts
                self.problem, self.failed_starts = None, 0
        limit = SILENT_S if is_in_a_hurry else HUNG_S
        if channel.is_closed:
            self._give_up(now, "it has ended")
        elif self._silent_s > (START_TIMEOUT_S if self.pid is None else limit):
            self.kill()
            self._give_up(now, f"it did not answer for {self._silent_s:.0f} s")
        return messages if self.channel is not None else None

    def kill(self) -> None:
        with suppress(OSError, ValueError):
            os.kill(self.pid or int((self._folder / "companion.lock").read_text()), signal.SIGKILL)

    def close(self, exit_wait_s: float) -> None:
        """It exits once it has no worker."""
        if self.channel is not None:
            self.channel.close()
        if self._child is not None:
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(exit_wait_s)

    def _connect(self, now: float) -> None:
        if self._child is not None and self._child.poll() is not None:
            self._child = None
        address = str(self._folder / "companion.sock")
        try:
            try:
                self.channel = Channel.connect(address)
            except (FileNotFoundError, ConnectionRefusedError):
                if not self._start(address):
                    return None
                self.channel = Channel.connect(address)
        except OSError as error:
            return self._give_up(now, str(error))
        self._silent_s, self._connected_at = 0.0, now
        return self.channel.send(self._hello)

    def _start(self, address: str) -> bool:
        """False if another worker is doing so, or the last companion is still ending."""
        with _starting, (self._folder / "companion.lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            lock.truncate(0)
            Path(address).unlink(missing_ok=True)
            # The child inherits this thread's mask.
            signal.pthread_sigmask(signal.SIG_BLOCK, SERVERS_SIGNALS)
            with listen(address) as listener:
                descriptors = listener.fileno(), lock.fileno()
                arguments = str(self._folder), *map(str, descriptors)
                self._child = subprocess.Popen(
                    [sys.executable, "-P", "-m", "inferpulse.companion", *arguments],
                    stdin=subprocess.DEVNULL,
                    pass_fds=descriptors,
                    env=child_environment(),
                )
            lock.write(str(self._child.pid))
        return True

    def _give_up(self, now: float, problem: str) -> None:
        if self.channel is not None:
            self.channel.close()
        was_steady = self.pid is not None and now - self._connected_at > _STEADY_AFTER_S
        self._short_lives = 0 if was_steady else min(self._short_lives + 1, 16)
        self._retry_at = now + min(0.025 * 2**self._short_lives, MAX_RESTART_DELAY_S)
        self.failed_starts += self.pid is None
        self.channel, self.pid, self.problem = None, None, problem
