"""What the scripted vLLM worker and the scripted SGLang model share.

It stands in for GPU hardware and model arithmetic. It never ends a sequence by itself, and it is
steered through files in the folder SCRIPTED_WORKER_DIR: see `engine_server.Controls`. A step takes
SCRIPTED_STEP_MS, or with SCRIPTED_TIMING a time that depends on its make-up: see `step_times`.
With SCRIPTED_OVERLAP too, it runs beside the scheduler as a GPU does, and not in its calls. The
file `launch_hold` then keeps a call with a prompt from returning until that share of it has run.
SCRIPTED_SLOWDOWN multiplies those times.
"""

import json
import os
import time
from pathlib import Path

import torch

from tests.support.step_times import TIMINGS

TEXT = " one two three four five six seven eight nine ten"


class ScriptedDevice:
    def set_up_device(self):
        folder = os.environ.get("SCRIPTED_WORKER_DIR")
        self.folder = folder and Path(folder)
        self.step_s = float(os.environ.get("SCRIPTED_STEP_MS", "10")) / 1000
        self.timing = TIMINGS.get(os.environ.get("SCRIPTED_TIMING"))
        self.slowdown = float(os.environ.get("SCRIPTED_SLOWDOWN", "1"))
        self.overlaps = bool(os.environ.get("SCRIPTED_OVERLAP"))
        self.ready_at = 0.0
        self.steps = 0

    def run_step(self, request_ids, rows):
        """Each row is as `step_times` takes it."""
        began = time.monotonic()
        if self.folder:
            while (limit := self.read("last_step")) and self.steps >= int(limit):
                time.sleep(0.005)
            self.raise_if_told("fail_step")
            if self.read("break_step"):
                raise RuntimeError("a peer has gone")
            self.steps += 1
            self.count("steps")
        if self.timing is None:
            time.sleep(float(self.read("step_ms") or 0) / 1000 or self.step_s)
            return
        pause_s = self.take_pause(rows)
        began = max(began, self.ready_at)
        self.ready_at = max(time.monotonic(), began) + self.slowdown * self.timing(rows) + pause_s
        self.note_step(began, pause_s, request_ids, rows)
        if not self.overlaps:
            time.sleep(max(self.ready_at - time.monotonic(), 0))
        elif any(is_prefill for _, _, is_prefill in rows) and (held := self.read("launch_hold")):
            returns_at = self.ready_at - (1 - float(held)) * self.timing(rows)
            time.sleep(max(returns_at - time.monotonic(), 0))

    def take_pause(self, rows):
        """Seconds to add to this step alone: the next one, or the next that has a prompt."""
        has_prompt = any(is_prefill for _, _, is_prefill in rows)
        for name in ("pause", "pause_with_prompt") if has_prompt else ("pause",):
            if seconds := self.read(name):
                (self.folder / name).unlink(missing_ok=True)
                return float(seconds)
        return 0.0

    def note_step(self, began, pause_s, request_ids, rows):
        """What really ran, which a test can hold our account against."""
        if self.folder:
            step = [began, self.ready_at, pause_s, dict(zip(request_ids, rows, strict=True))]
            with (self.folder / f"truth-{os.getpid()}").open("a") as truth:
                print(json.dumps(step), file=truth)

    def read(self, name):
        try:
            return self.folder and (self.folder / name).read_text()
        except FileNotFoundError:
            return None

    def count(self, name):
        if self.folder:
            with (self.folder / name).open("ab") as tally:
                tally.write(b".")

    def is_told(self, name):
        return self.read(name) and self.read("failing_rank") in (None, str(self.rank))

    def raise_if_told(self, name):
        if self.is_told(name):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
