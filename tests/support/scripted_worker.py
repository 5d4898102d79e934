"""A vLLM worker with no model: `--worker-cls tests.support.scripted_worker.ScriptedWorker`.

It stands in for GPU hardware and model arithmetic. It never ends a sequence by itself, and it is
steered through files in the folder SCRIPTED_WORKER_DIR: see `vllm_server.Controls`.
"""

import gc
import os
import time
from collections import deque
from pathlib import Path

import torch
import transformers
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput

from inferpulse.engines.vllm.scheduler_hooks import SchedulerHooks
from inferpulse_app.cpu_worker.batch_worker import BatchWorker

TEXT = " one two three four five six seven eight nine ten"


class ScriptedWorker(BatchWorker):
    def load_model(self, *, load_dummy_weights=False):
        folder = os.environ.get("SCRIPTED_WORKER_DIR")
        self.folder = folder and Path(folder)
        self.step_s = float(os.environ.get("SCRIPTED_STEP_MS", "10")) / 1000
        self.steps = 0
        self.adapters = set()
        self.transfers = deque()
        if self.read("ask_for_extensible_cache"):  # the default on CUDA
            self.cache_config.enable_extensible_kv_cache = True
        self.raise_if_told("fail_load")
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.model_config.tokenizer)
        self.script = tokenizer.encode(TEXT, add_special_tokens=False)

    def initialize_from_config(self, kv_cache_config):
        """There is no cache to allocate."""

    def extensible_kv_cache_unsupported_reason(self):
        return "this device cannot map memory on demand"

    def disable_extensible_kv_cache(self):
        self.cache_config.enable_extensible_kv_cache = False

    def execute_model(self, scheduler_output):
        results = scheduler_output.kv_connector_metadata
        transfers = results and KVConnectorOutput(**vars(results))
        if super().execute_model(scheduler_output) is None:
            self.transfers.append(transfers)
            return None
        return ModelRunnerOutput(req_ids=[], sampled_token_ids=[], kv_connector_output=transfers)

    def sample_tokens(self, grammar_output):
        output = super().sample_tokens(grammar_output)
        output.kv_connector_output = self.transfers.popleft()
        if self.read("nan_logits"):
            output.num_nans_in_logits = dict.fromkeys(output.req_ids, 1)
        if fact := self.read("send_fact"):  # as a later inferpulse in the engine core might
            (hooks,) = (found for found in gc.get_objects() if type(found) is SchedulerHooks)
            hooks._send_to_all(fact)
        return output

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
        if self.read(name):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
