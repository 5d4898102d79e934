"""A Llama that computes nothing: see `scripted_device`."""

import time

import torch
import transformers
from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.disaggregation.fake.conn import FakeKVReceiver
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.models import llama
from sglang.srt.runtime_context import get_model, get_parallel

from inferpulse.engines.sglang.scheduler_hooks import SchedulerHooks
from tests.support.scripted_device import TEXT, ScriptedDevice


class LlamaForCausalLM(ScriptedDevice, llama.LlamaForCausalLM):
    def __init__(self, config, quant_config=None, prefix=""):
        super().__init__(config, quant_config, prefix)
        self.set_up_device()
        self.rank = get_parallel().tp_rank
        self.raise_if_told("fail_load")
        tokenizer = transformers.AutoTokenizer.from_pretrained(get_model().model_path)
        self.script = torch.tensor(tokenizer.encode(TEXT, add_special_tokens=False))
        if self.overlaps:
            self.run_beside_scheduler()
        if self.folder:
            self.add_hook_faults()
            self.add_peer_faults()

    def run_beside_scheduler(self):
        """As on a GPU, the scheduler waits only when it reads a step's result."""
        torch.cpu.Event.record = lambda event, *_: setattr(event, "ready_at", self.ready_at)
        torch.cpu.Event.synchronize = lambda event: time.sleep(
            max(getattr(event, "ready_at", 0) - time.monotonic(), 0)
        )
        SchedulerHooks._on_computed = lambda *_, **__: None

    def add_hook_faults(self):
        flush = SchedulerHooks._flush

        def flush_unless_told(hooks, steps, now, **options):
            if self.read("break_hook"):
                raise AttributeError("as if SGLang had changed")
            if self.read("drop_step_reports"):
                publisher = hooks._publisher  # as it does when a worker's backlog is full
                publisher._behind.update(publisher._channels)
                publisher._steps_sent += len(steps.reports)
                steps.reports, steps.events = [], []
            else:
                flush(hooks, steps, now, **options)

        SchedulerHooks._flush = flush_unless_told

    def add_peer_faults(self):
        """For a decode node on SGLang's own stand-in for a prefill node."""
        poll = FakeKVReceiver.poll

        def poll_unless_told(receiver):
            while self.read("hang_scheduler"):
                time.sleep(0.005)
            if self.read("peer_fails"):
                return KVPoll.Failed
            return KVPoll.Bootstrapping if self.read("peer_is_silent") else poll(receiver)

        FakeKVReceiver.poll = poll_unless_told

    def forward(self, input_ids, positions, forward_batch, *_, **__):
        lengths = forward_batch.seq_lens.tolist()
        new = [1] * len(lengths)
        if forward_batch.forward_mode.is_extend():
            new = list(forward_batch.extend_seq_lens_cpu)
        rows = [(n, length - n, n > 1) for n, length in zip(new, lengths, strict=True)]
        logits = torch.full((len(rows), self.config.vocab_size), -1e4)
        logits[range(len(rows)), self.script[forward_batch.seq_lens % len(self.script)]] = 0
        self.run_step(forward_batch.rids, rows)
        return LogitsProcessorOutput(next_token_logits=logits)


EntryClass = LlamaForCausalLM
