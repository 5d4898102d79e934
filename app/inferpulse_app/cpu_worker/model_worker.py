"""Real tokens from the transformers model, over a paged KV cache that the scheduler addresses."""

import os
from typing import Any

import torch
import transformers

from inferpulse_app.cpu_worker.batch_worker import BatchWorker, ScheduledTokens, Sequence

_ATTENTION_NAME = "inferpulse_paged"


class ModelWorker(BatchWorker):
    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        # One core is left to the API server.
        torch.set_num_threads(min(max((os.cpu_count() or 1) - 1, 1), 8))
        transformers.AttentionInterface.register(_ATTENTION_NAME, self._attend)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            self.model_config.model,
            revision=self.model_config.revision,
            dtype=self.model_config.dtype,
            attn_implementation=_ATTENTION_NAME,
        ).eval()

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        spec = self.spec
        slots = kv_cache_config.num_blocks * spec.block_size
        shape = self.layers, 2, slots, spec.num_kv_heads, spec.head_size
        self._cache = torch.empty(shape, dtype=spec.dtype)

    def forward(self, batch: ScheduledTokens, scheduler_output: Any) -> torch.Tensor:
        size = self.spec.block_size
        for copy in getattr(scheduler_output, "kv_cache_block_copies", None) or ():
            source, target = copy.src_block_id * size, copy.dst_block_id * size
            self._cache[:, :, target : target + size] = self._cache[:, :, source : source + size]
        tokens: list[int] = []
        positions, writes = [], []
        # The batch is packed into one row: (start, end, cache slots, causal mask) for each part.
        self._parts: list[tuple[int, int, torch.Tensor, torch.Tensor | None]] = []
        for sequence, count in batch:
            all_positions = torch.arange(sequence.computed + count)
            slots = (
                torch.tensor(sequence.blocks)[all_positions // size] * size + all_positions % size
            )
            mask = None if count == 1 else all_positions[None, :] <= all_positions[-count:, None]
            self._parts.append((len(tokens), len(tokens) + count, slots, mask))
            tokens += sequence.tokens[sequence.computed : sequence.computed + count]
            positions.append(all_positions[-count:])
            writes.append(slots[-count:])
        self._writes = torch.cat(writes)
        output = self.model(
            input_ids=torch.tensor([tokens]),
            position_ids=torch.cat(positions)[None],
            use_cache=False,
            logits_to_keep=torch.tensor([end - 1 for _, end, _, _ in self._parts]),
        )
        return output.logits[0].float()

    def choose_token(self, sequence: Sequence, logits: torch.Tensor, row: int) -> int:
        """Temperature, top-k and top-p. Penalties and `min_tokens` are ignored."""
        params = sequence.params
        if params.temperature == 0:
            return int(logits[row].argmax())
        weights, tokens = (logits[row] / params.temperature).softmax(-1).sort(descending=True)
        if params.top_k > 0:
            weights = weights[: params.top_k]
        weights = weights[weights.cumsum(0) - weights < params.top_p * weights.sum()]
        return int(tokens[torch.multinomial(weights, 1, generator=sequence.generator)])

    def _attend(
        self,
        module: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: Any,
        scaling: float | None = None,
        **_: Any,
    ) -> tuple[torch.Tensor, None]:
        keys, values = self._cache[module.layer_idx]
        keys[self._writes] = key[0].transpose(0, 1)
        values[self._writes] = value[0].transpose(0, 1)
        attended = [
            torch.nn.functional.scaled_dot_product_attention(
                query[:, :, start:end],
                keys.index_select(0, slots).transpose(0, 1)[None],
                values.index_select(0, slots).transpose(0, 1)[None],
                attn_mask=mask,
                scale=scaling,
                enable_gqa=True,
            )
            for start, end, slots, mask in self._parts
        ]
        return torch.cat(attended, dim=2).transpose(1, 2).contiguous(), None
