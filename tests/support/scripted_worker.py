"""A vLLM worker with no model: `--worker-cls tests.support.scripted_worker.ScriptedWorker`."""

import dataclasses
import gc
import json
import os
import time
from collections import deque

import transformers
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.outputs import (
    AsyncModelRunnerOutput,
    DraftTokenIds,
    KVConnectorOutput,
)
from vllm.v1.structured_output import StructuredOutputManager

from inferpulse.engines.vllm.scheduler_hooks import SchedulerHooks
from inferpulse.engines.vllm.step_recorder import StepRecorder
from inferpulse_app.cpu_worker.batch_worker import BatchWorker, runner_output
from tests.support.scripted_device import TEXT, ScriptedDevice


class OutputInProgress(AsyncModelRunnerOutput):
    def __init__(self, output, ready_at):
        self.output, self.ready_at = output, ready_at

    def get_output(self):
        time.sleep(max(self.ready_at - time.monotonic(), 0))
        return self.output

    def get_kv_connector_output(self):
        return self.output.kv_connector_output


class ScriptedWorker(ScriptedDevice, BatchWorker):
    def load_model(self, *, load_dummy_weights=False):
        self.set_up_device()
        self.drafts, self.decoded = {}, []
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

        def take_reports(recorder, now, take=StepRecorder.take):
            number, reports = take(recorder, now)
            if self.read("drop_step_reports"):
                return self.reports_sent, []
            self.reports_sent = number + len(reports)
            return number, reports

        def add_request(scheduler, request, add=Scheduler.add_request):
            with (self.folder / "sessions").open("a") as sessions:
                print(json.dumps(getattr(request, "session_id", None)), file=sessions)
            add(scheduler, request)

        Scheduler.add_request = add_request
        KVCacheManager.allocate_slots = allocate_slots
        StepRecorder.take, self.reports_sent = take_reports, 0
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
        self.drafts = scheduler_output.scheduled_spec_decode_tokens
        results = scheduler_output.kv_connector_metadata
        transfers = results and KVConnectorOutput(**vars(results))
        if super().execute_model(scheduler_output) is None:
            self.transfers.append(transfers)
            return None
        self.count("empty_steps")
        output = runner_output([], [])
        output.kv_connector_output = transfers
        return output

    def sample_tokens(self, grammar_output):
        output = super().sample_tokens(grammar_output)
        output.kv_connector_output = self.transfers.popleft()
        if self.read("nan_logits"):
            output.num_nans_in_logits = dict.fromkeys(output.req_ids, 1)
        if fact := self.read("send_fact"):  # as a later inferpulse in the engine core might
            (hooks,) = (found for found in gc.get_objects() if type(found) is SchedulerHooks)
            hooks._send_to_all(fact)
        if self.speculative_config is not None:
            self.accept_drafts(output)
        return OutputInProgress(output, self.ready_at) if self.overlaps else output

    def accept_drafts(self, output):
        """All but the last of each sequence's."""
        sampled = dict(zip(output.req_ids, output.sampled_token_ids, strict=True))
        self.decoded = [request_id for request_id, tokens in sampled.items() if tokens]
        for request_id, drafts in self.drafts.items():
            sampled[request_id] += drafts[:-1]
            self.sequences[request_id].tokens += drafts[:-1]

    def take_draft_token_ids(self):
        drafts = self.script[: self.speculative_config.num_speculative_tokens]
        return DraftTokenIds(self.decoded, [list(drafts) for _ in self.decoded])

    def forward(self, batch, scheduler_output):
        rows = [(count, one.computed, one.computed < len(one.tokens) - 1) for one, count in batch]
        self.run_step(scheduler_output.num_scheduled_tokens, rows)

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
        """With a stop token, an answer ends at its `min_tokens`."""
        params, sequence.made = sequence.params, getattr(sequence, "made", 0) + 1
        if params.stop_token_ids and 0 < params.min_tokens <= sequence.made:
            return params.stop_token_ids[0]
        return self.script[len(sequence.tokens) % len(self.script)]

    def add_lora(self, lora_request):
        self.adapters.add(lora_request.lora_int_id)
        return True

    def list_loras(self):
        return self.adapters
