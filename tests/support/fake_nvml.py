"""Builds and steers the fake NVIDIA driver. Use it through the `fake_driver` fixture."""

import ctypes
import mmap
import platform
import subprocess
import sys
from pathlib import Path

GIB = 2**30
UNSUPPORTED, NO_PERMISSION, UNKNOWN = -3, -4, -999
LOST, RESET_REQUIRED = 15, 16
ALL_ONES = -1
_HEALTHY = {
    "error": 0,
    "model": 1,
    "memory_total": 80 * GIB,
    "memory_used": 60 * GIB,
    "utilization": 85,
    "power_mw": 350_000,
    "power_limit_mw": 700_000,
    "energy_mj": 1_000_000,
    "temperature": 61,
    "clock_reasons": 0,
    "ecc_corrected": 2,
    "ecc_uncorrected": 0,
    "remap_pending": 0,
    "remap_failed": 0,
    "recovery_action": 0,
    "event_types": 8,
    "mig_instances": 0,
    "registered": 0,
    "xid": 0,
    "xid_instance": 0xFFFFFFFF,
    "uuid_failures": 0,
    "energy_reads": 0,
    "gpm": 1,
    "sm": 79,
    "tensor": 76,
    "bandwidth": 14,
    "processes": UNSUPPORTED,
}


class _Device(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_longlong) for name in _HEALTHY),
        ("pids", ctypes.c_longlong * 4),
        ("process_bytes", ctypes.c_longlong * 4),
        ("name", ctypes.c_char * 64),
    )

    def run(self, held):
        """Lists these processes, given as pid: bytes."""
        self.processes = UNSUPPORTED
        for slot, (pid, size) in enumerate(held.items()):
            self.pids[slot], self.process_bytes[slot] = pid, size
        self.processes = len(held)


def build(folder):
    """Put `folder` in LD_LIBRARY_PATH to give the fake to another process."""
    library, source = folder / "libnvidia-ml.so.1", Path(__file__).with_suffix(".c")
    # Zig's C compiler comes from pip. Given a target, it uses its own headers, not the system's.
    compiler = [sys.executable, "-m", "ziglang", "cc", f"--target={platform.machine()}-linux-gnu"]
    subprocess.run([*compiler, "-O1", "-shared", "-fPIC", "-o", library, source], check=True)
    return library


def uuid(number):
    """Numbers from 4 on are card 0's MIG instances."""
    return f"{'GPU' if number < 4 else 'MIG'}-{number * 11111111:08}-0000-0000-0000-000000000000"


class FakeDriver:
    """Two healthy cards to begin with. Set fields of `gpus[n]` to change what they report."""

    def __init__(self, path):
        self.path = path
        self.library = ctypes.CDLL(str(path))
        self.gpus = (_Device * 8).in_dll(self.library, "fake_devices")
        for number in range(8):
            self.gpus[number] = _Device(**_HEALTHY)
        self.set(cards=2, init_error=0, count_error=0, blocked=0)
        self.set(context_active=0, context_error=0, context_asked=0)

    def get(self, name):
        return ctypes.c_longlong.in_dll(self.library, f"fake_{name}").value

    def set(self, **values):
        """Any of the C file's `fake_*` numbers, such as `cards` or `blocked`."""
        for name, value in values.items():
            ctypes.c_longlong.in_dll(self.library, f"fake_{name}").value = value


class SharedCards:
    """Two healthy cards that are steered from here, and read by whatever is started with `env`."""

    def __init__(self, library, folder):
        path = folder / "cards"
        path.write_bytes(bytes(mmap.PAGESIZE))
        with path.open("r+b") as file:
            devices = (_Device * 9).from_buffer(mmap.mmap(file.fileno(), 0))
        self.gpus, self._control = devices, devices[8]
        for number in range(8):
            devices[number] = _Device(**_HEALTHY)
        self.env = {"LD_LIBRARY_PATH": str(library.parent), "FAKE_NVML_SHARED": str(path)}

    def set(self, *, blocked):
        self._control.error = blocked
