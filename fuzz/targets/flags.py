"""A command line is recorded without its secret, and `--set` gives a value or an error."""

from collections.abc import Iterator
from contextlib import suppress
from unittest.mock import patch

import msgspec

from fuzz.targets import take_header, with_header
from inferpulse.engines.launch_record import record_launch
from inferpulse.schema.runs import Launch, Setup
from inferpulse_app.planning.variant import BadChange, Variant

MAX_INPUT_BYTES = 200
_SECRET = "s3cr3t"
_TYPED = (
    *("--max-num-seqs=64", "max_num_batched_tokens 8K", "--no-enable-prefix-caching"),
    *("kv-capacity-tokens=2.5x", "tenants.chat.priority=high", 'tenants={"a":{"weight":2}}'),
    *('--speculative-config {"method":"ngram","n":[1,{"a":NaN}]}', "-tp 2", "max_queue=off"),
)


def seeds() -> Iterator[bytes]:
    return (with_header(text.encode(), engine) for text in _TYPED for engine in range(3))


def check(data: bytes) -> None:
    header, content = take_header(data)
    text = content.decode(errors="surrogateescape").replace(_SECRET, "")
    with patch("sys.argv", ["vllm", *text.split(), "--api-key", _SECRET, *text.split()]):
        saved = msgspec.json.encode(record_launch({}))
    assert _SECRET.encode() not in saved
    engine, flags = (
        ("vllm", "sglang", None)[header[0] % 3],
        msgspec.json.decode(saved, type=Launch).flags,
    )
    setup = Setup(engine=engine, flags=flags, sizes={"kv_capacity_tokens": 4096})
    with suppress(BadChange):
        shape = Variant.recorded(setup, 1).changed(text).shape
        assert min(shape.slots, shape.kv_tokens, shape.step_tokens) >= 1
