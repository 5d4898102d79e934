"""Records how an engine was started, and nothing that could be a secret.

A name cannot show that its value is safe. So numbers and switches are kept unless their name is a
secret's, and text only if its name is of a kind that is known to be harmless. Of other text, only
that it was set is kept.
"""

import json
import math
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice

from inferpulse.schema.runs import Launch, Value

WITHHELD = "(set)"
MAX_ENTRIES = 200

_VARIABLES = ("VLLM_", "SGLANG_", "SGL_", "NCCL_", "CUDA_", "PYTORCH_", "TORCH", "TRITON_", "OMP_")
_LIBRARIES = ("torch", "triton", "flashinfer", "transformers")
_is_secret = re.compile(
    r"key|secret|passw|passphrase|cred|auth|cookie|salt|header|bearer|signature|private|"
    r"(?<![a-z])(pass|pwd|pin|pat|sas|seed)(?![a-z])|token(?!s|iz|-threshold)"
).search
# These differ between two starts of one service.
_is_incidental = re.compile(
    r"(?<![a-z])(port|host|ip|uds|addr|dir|root|home|pid|id|rank|visible|middleware)(?![a-z])"
).search
_may_be_text = re.compile(
    r"(?<![a-z])(model|model-path|revision|backend|dtype|quantization|method|mode|policy|format|"
    r"impl|algo|algorithm|proto|parser|runner|device|level|role|version|connector)$"
).search
# No address with a password or a query has this shape.
_is_plain = re.compile(r"[\w./+,-]{1,200}", re.ASCII).fullmatch
_is_name = re.compile(r"[a-zA-Z][\w.-]{0,99}", re.ASCII).fullmatch
_is_short_flag = re.compile(r"-[a-zA-Z]").match
_MAX_DEPTH = 3


def record_launch(resolved: Mapping[str, object]) -> Launch:
    """`resolved` has the flags that matter most, with the values that the engine arrived at. They
    show a changed default, or a value from a file, which the command line does not."""
    flags = {**dict(_parse_flags(sys.argv[1:])), **resolved}
    variables = sorted(item for item in os.environ.items() if item[0].startswith(_VARIABLES))
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    return Launch(
        dict(islice(_without_secrets([*resolved.items(), *flags.items()]), MAX_ENTRIES)),
        dict(islice(_without_secrets(variables), MAX_ENTRIES)),
        {name: str(version) for name, version in versions.items() if version},
    )


def _parse_flags(words: Sequence[str]) -> Iterator[tuple[str, object]]:
    """Short flags and positional arguments are left out."""
    flags: list[tuple[str, list[str]]] = [("", [])]
    for word in words:
        name, _, value = word.removeprefix("--").partition("=")
        if word.startswith("--"):
            flags.append((name.replace("_", "-"), [value] if value else []))
        elif _is_short_flag(word):
            flags.append(("", []))
        else:
            flags[-1][1].append(word)
    for name, values in flags:
        if not values:
            yield name.removeprefix("no-"), not name.startswith("no-")
        else:
            yield name, ",".join(values)


def _without_secrets(
    entries: Iterable[tuple[str, object]], depth: int = 0
) -> Iterator[tuple[str, Value]]:
    """A JSON object gives an entry for each of its fields."""
    for name, value in entries:
        words = name.lower().replace("_", "-")
        if value is None or not _is_name(name) or _is_secret(words) or _is_incidental(words):
            continue
        if isinstance(value, str) and not depth and not _may_be_text(words):
            with suppress(ValueError, RecursionError):
                value = json.loads(value)
        if isinstance(value, dict) and depth < _MAX_DEPTH:
            yield from _without_secrets(((f"{name}.{k}", v) for k, v in value.items()), depth + 1)
        elif isinstance(value, int | float) and abs(value) < 2**53 and not math.isnan(value):
            yield name, value
        else:
            is_kept = isinstance(value, str) and _may_be_text(words) and _is_plain(value)
            yield name, str(value) if is_kept else WITHHELD
