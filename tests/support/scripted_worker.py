"""A vLLM worker with no model: `--worker-cls tests.support.scripted_worker.ScriptedWorker`.

It stands in for GPU hardware and model arithmetic. It never ends a sequence by itself, and it is
steered through files in the folder SCRIPTED_WORKER_DIR: see `vllm_server.Controls`.
"""

import os
import time
from pathlib import Path

import torch
import transformers

from inferpulse_app.cpu_worker.batch_worker import BatchWorker

TEXT = " one two three four five six seven eight nine ten"
FAULTS = {
    "oom": lambda: torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB."),
    "error": lambda: RuntimeError("CUDA error: an illegal memory access was encountered"),
}


class ScriptedWorker(BatchWorker):
    def load_model(self, *, load_dummy_weights=False):
        folder = os.environ.get("SCRIPTED_WORKER_DIR")
        self.folder = folder and Path(folder)
        self.step_s = float(os.environ.get("SCRIPTED_STEP_MS", "10")) / 1000
        self.steps = 0
        self.adapters = set()
        self.raise_if_told("fail_load")
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.model_config.tokenizer)
        self.script = tokenizer.encode(TEXT, add_special_tokens=False)

    def initialize_from_config(self, kv_cache_config):
        self.raise_if_told("fail_cache")

    def forward(self, batch, scheduler_output):
        if self.folder:
            while (limit := self.read("last_step")) and self.steps >= int(limit):
                time.sleep(0.005)
            self.raise_if_told("fail_step")
            self.steps += 1
            with (self.folder / "steps").open("ab") as tally:
                tally.write(b".")
        time.sleep(self.step_s)

    def choose_token(self, sequence, logits, row):
        return self.script[len(sequence.tokens) % len(self.script)]

    def add_lora(self, lora_request):
        self.adapters.add(lora_request.lora_int_id)
        return True

    def list_loras(self):
        return self.adapters

    def read(self, name):
        try:
            return self.folder and (self.folder / name).read_text()
        except FileNotFoundError:
            return None

    def raise_if_told(self, name):
        if fault := self.read(name):
            raise FAULTS[fault]()
