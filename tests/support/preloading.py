"""Starts an engine's commands from a fork server, in a few seconds instead of up to a minute."""

import atexit
import contextlib
import os
import signal
import subprocess
from multiprocessing import connection

from tests.support import fork_server
from tests.support.servers import ROOT


class ForkedProcess:
    """What the tests use of `subprocess.Popen`."""

    def __init__(self, reports):
        self._reports, self.returncode = reports, None
        pid = reports.recv(32)
        assert pid, "the fork server has ended; its output is on this process's stderr"
        self.pid = int(pid)

    def poll(self, timeout=0):
        # Not `select`, which takes no descriptor above 1023.
        if self.returncode is None and connection.wait([self._reports], timeout):
            with self._reports:
                self.returncode = int(self._reports.recv(32))
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(str(self.pid), timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class Preloaded:
    """`env` is for the imports. A variable that is read on import has no effect on a command."""

    def __init__(self, python, modules, env):
        self._channel, theirs = fork_server.socket_pair()
        with theirs:
            self._server = subprocess.Popen(
                [python, "-P", fork_server.__file__, str(theirs.fileno()), *modules],
                env={**os.environ, "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "", **env},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        atexit.register(self._close)

    def start(self, argv, *, cwd, env, stdout, stderr):
        """`argv` is a script, or `python -m`."""
        reports, theirs = fork_server.socket_pair()
        with theirs:
            descriptors = {-1: theirs.fileno(), 1: stdout.fileno(), 2: stderr.fileno()}
            fork_server.send_job(self._channel, argv, env, cwd, descriptors)
        return ForkedProcess(reports)

    def _close(self):
        self._channel.close()
        self._server.kill()
        self._server.wait()
