"""A vLLM worker with no model: `--worker-cls tests.support.scripted_worker.ScriptedWorker`.

It stands in for GPU hardware and model arithmetic. It never ends a sequence by itself, and it is
steered through files in the folder SCRIPTED_WORKER_DIR: see `vllm_server.Controls`.
"""

import dataclasses
import gc
import os
import time
from collections import deque
from pathlib import Path

import torch
import transformers
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.structured_output import StructuredOutputManager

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
        if self.folder:
            self.add_scheduler_faults()

    def add_scheduler_faults(self):
        """They reach the scheduler where it shares this process."""
        allocate, compile_ = KVCacheManager.allocate_slots, StructuredOutputManager._create_grammar

        def allocate_slots(*args, **kwargs):
            return None if self.read("refuse_blocks") else allocate(*args, **kwargs)

        def create_grammar(*args, **kwargs):
            while self.read("hold_grammar"):
                time.sleep(0.005)
            return compile_(*args, **kwargs)

        KVCacheManager.allocate_slots = allocate_slots
        StructuredOutputManager._create_grammar = staticmethod(create_grammar)

    def get_kv_cache_layer_configs(self):
        layers = super().get_kv_cache_layer_configs()
        if not self.read("hybrid_cache"):
            return layers
        # Narrower layers get more tokens in a block, so that all blocks have the same bytes.
        width = self.spec.head_size // 4
        narrow = dataclasses.replace(self.spec, head_size=width, head_size_v=width)
        configs = (
            SlidingWindowManager.layer_config(self.spec, sliding_window=256),
            FullAttentionManager.layer_config(narrow),
        )
        return {name: configs[n % 2] for n, name in enumerate(layers)}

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
        self.count("empty_steps")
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
            if self.read("break_step"):
                raise RuntimeError("a peer has gone")
            self.steps += 1
            self.count("steps")
        time.sleep(float(self.read("step_ms") or 0) / 1000 or self.step_s)

    def wake_up(self, tags=None):
        self.raise_if_told("fail_wake")

    def next_kv_transfer_poll_time(self):
        return 0.0 if self.is_told("fail_kv_poll") else None

    def poll_kv_transfers(self):
        self.raise_if_told("fail_kv_poll")

    def handle_ft_command(self, request):
        """There are no collectives to repair, only the failed step's leftovers."""
        self.transfers.clear()
        self._unsampled.clear()
        return {"mask": [0]}

    def shutdown(self):
        while self.read("hang_at_exit"):
            time.sleep(0.005)

    def read_variable(self, name):
        return os.environ.get(name)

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

    def count(self, name):
        if self.folder:
            with (self.folder / name).open("ab") as tally:
                tally.write(b".")

    def is_told(self, name):
        return self.read(name) and self.read("failing_rank") in (None, str(self.rank))

    def raise_if_told(self, name):
        if self.is_told(name):
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
