"""Base worker: tracks the scheduler's batches. Subclasses run the model and sample."""

from collections import deque
from dataclasses import dataclass, fields
from typing import Any

import torch
from vllm.v1 import kv_cache_interface
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

DEFAULT_KV_CACHE_BYTES = 2**30


@dataclass
class Sequence:
    tokens: list[int]
    blocks: list[int]
    computed: int
    params: Any
    generator: torch.Generator | None


# Each sequence in a step, with the number of its tokens that the step computes.
ScheduledTokens = list[tuple[Sequence, int]]


class BatchWorker(WorkerBase):  # type: ignore[misc]
    def forward(self, batch: ScheduledTokens, scheduler_output: Any) -> Any:
        """One row of logits for each sequence."""
        raise NotImplementedError

    def choose_token(self, sequence: Sequence, logits: Any, row: int) -> int:
        raise NotImplementedError

    def init_device(self) -> None:
        self.device = torch.device("cpu")
        self.sequences: dict[str, Sequence] = {}
        self._unsampled: deque[tuple[list[str], ScheduledTokens, Any]] = deque()

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        specs = self._layer_specs(kv_cache_interface.AttentionSpec)
        return {name: FullAttentionManager.layer_config(spec) for name, spec in specs.items()}

    def get_kv_cache_spec(self) -> dict[str, Any]:
        """What vLLM asks for before 0.35."""
        return self._layer_specs(kv_cache_interface.FullAttentionSpec)

    def _layer_specs(self, spec_class: Any) -> dict[str, Any]:
        model, parallel = self.model_config, self.parallel_config
        self.spec = spec_class(
            block_size=self.cache_config.block_size,
            num_kv_heads=model.get_num_kv_heads(parallel),
            head_size=model.get_head_size(),
            dtype=model.dtype,
        )
        self.layers = model.get_num_layers(parallel)
        return {f"model.layers.{n}.self_attn.attn": self.spec for n in range(self.layers)}

    def get_supported_kv_cache_layouts(self) -> list[str]:
        from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts

        return [layout.name for layout in get_supported_kv_cache_layouts([])]

    def determine_available_memory(self) -> int:
        return int(self.cache_config.kv_cache_memory_bytes or DEFAULT_KV_CACHE_BYTES)

    def compile_or_warm_up_model(self) -> Any:
        return CompilationTimes(0.0, 0.0)

    def update_max_model_len(self, length: int) -> None:
        self.model_config.max_model_len = length

    def _not_needed(self, *args: Any, **kwargs: Any) -> None:
        """Only an accelerator, or a feature that this worker lacks, has anything to do here."""

    take_draft_token_ids = reset_encoder_cache = execute_dummy_batch = _not_needed
    get_kv_connector_handshake_metadata = synchronize_device = probe_forward = _not_needed
    sleep = wake_up = reset_mm_cache = _not_needed

    def execute_model(self, scheduler_output: Any) -> Any:
        self._update_sequences(scheduler_output)
        if not scheduler_output.total_num_scheduled_tokens:
            return EMPTY_MODEL_RUNNER_OUTPUT
        scheduled = scheduler_output.num_scheduled_tokens
        batch = [(self.sequences[request_id], count) for request_id, count in scheduled.items()]
        with torch.inference_mode():
            self._unsampled.append((list(scheduled), batch, self.forward(batch, scheduler_output)))
        return None  # as on a GPU, `sample_tokens` comes next

    def sample_tokens(self, grammar_output: Any) -> Any:
        request_ids, batch, logits = self._unsampled.popleft()
        sampled: list[list[int]] = []
        with torch.inference_mode():
            if grammar_output is not None and logits is not None:
                _apply_grammar(grammar_output, request_ids, logits)
            for row, (sequence, count) in enumerate(batch):
                prefilling = sequence.computed + count < len(sequence.tokens)
                sampled.append([] if prefilling else [self.choose_token(sequence, logits, row)])
                sequence.tokens += sampled[-1]
        return runner_output(request_ids, sampled)

    def _update_sequences(self, output: Any) -> None:
        for request_id in output.finished_req_ids:
            self.sequences.pop(request_id, None)
        # A resumed request comes back as a new one to vLLM's second model runner, and as a
        # cached one to its first.
        for new in output.scheduled_new_reqs:
            seed = getattr(new.sampling_params, "seed", None)
            self.sequences[new.req_id] = Sequence(
                list(new.prefill_token_ids or new.prompt_token_ids),
                list(new.block_ids[0]),
                new.num_computed_tokens,
                new.sampling_params,
                None if seed is None else torch.Generator().manual_seed(seed),
            )
        cached = output.scheduled_cached_reqs
        for request_id, blocks, computed in zip(
            cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True
        ):
            if request_id in getattr(cached, "resumed_req_ids", ()):
                self.sequences[request_id].blocks = []
            self.sequences[request_id].computed = computed
            self.sequences[request_id].blocks += blocks[0] if blocks else []


def runner_output(request_ids: list[str], sampled: list[list[int]]) -> Any:
    rows = {request_id: row for row, request_id in enumerate(request_ids)}
    values = {"req_ids": request_ids, "req_id_to_index": rows, "sampled_token_ids": sampled}
    taken = {field.name for field in fields(ModelRunnerOutput) if field.init}  # it varies
    return ModelRunnerOutput(**{name: values[name] for name in taken & values.keys()})


def _apply_grammar(grammar_output: Any, request_ids: list[str], logits: torch.Tensor) -> None:
    bits = torch.arange(32, dtype=torch.int32)
    masks = grammar_output.grammar_bitmask
    for request_id, mask in zip(grammar_output.structured_output_request_ids, masks, strict=False):
        allowed = ((torch.tensor(mask)[:, None] >> bits) & 1).flatten()[: logits.shape[1]]
        logits[request_ids.index(request_id), allowed == 0] = -torch.inf
