"""A GGUF of a few hundred kilobytes, with random weights, that real llama.cpp can serve.

Greedy sampling gives only whole words, so an answer ends where the request says it does.
"""

import string

import gguf
import numpy as np

WIDTH, HIDDEN, HEADS = 32, 64, 2
END_OF_SEQUENCE = 2
SPECIAL = ["<unk>", "<s>", "</s>", "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
WORDS = [f"▁{letter}" for letter in string.ascii_lowercase]
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def write_model(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(4096)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_block_count(1)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    _add_tokenizer(writer)
    for name, weights in _tensors().items():
        writer.add_tensor(f"{name}.weight", weights.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_tokenizer(writer):
    kinds = gguf.TokenType
    types = [kinds.UNKNOWN] + [kinds.CONTROL] * (len(SPECIAL) - 1)
    types += [kinds.BYTE] * len(BYTES) + [kinds.NORMAL] * len(WORDS)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(SPECIAL + BYTES + WORDS)
    writer.add_token_scores([0.0] * len(types))
    writer.add_token_types(types)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(END_OF_SEQUENCE)
    writer.add_chat_template(TEMPLATE)


def _tensors():
    random = np.random.default_rng(0).standard_normal
    # Each word has an opposite, so some word always scores above the other tokens' zero.
    half = random((len(WORDS) // 2, WIDTH))
    output = np.vstack([np.zeros((len(SPECIAL) + len(BYTES), WIDTH)), half, -half])
    return {
        "token_embd": random(output.shape),
        "output": output,
        **{name: np.ones(WIDTH) for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")},
        **{f"blk.0.attn_{name}": random((WIDTH, WIDTH)) / 8 for name in ("q", "k", "v", "output")},
        **{f"blk.0.ffn_{name}": random((HIDDEN, WIDTH)) / 8 for name in ("gate", "up")},
        "blk.0.ffn_down": random((WIDTH, HIDDEN)) / 8,
    }
