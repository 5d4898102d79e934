"""Rewrites an app's metrics from Prometheus's text format to OpenMetrics, which has exemplars.

vLLM answers in the text format whatever it is asked for. prometheus_client could convert it, but
its parser renames some counters and is slow, so only the comments are rewritten here.
"""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import chain

_COMMENT = re.compile(rb"# (HELP|TYPE) ([a-zA-Z_:][\w:]*)(?: (.*))?")
_SAMPLE = re.compile(rb'[a-zA-Z_:][\w:]*(\{(?:\w+="(?:[^"\\]|\\.)*"(?:,(?!\})|(?=\})))*\})? \S+')


@dataclass(slots=True)
class _Family:
    name: bytes
    type: bytes = b"unknown"
    help: bytes = b""
    # Each line, with its labels.
    samples: list[tuple[bytes, bytes | None]] = field(default_factory=list)


def to_openmetrics(text: bytes) -> bytes | None:
    """Without the closing line. `None` if it is not in the plain form that libraries write, as
    with timestamps. Every series keeps its name."""
    if (families := _read(text)) is None:
        return None
    # All are merged before any is written, since creation times may come before their family.
    for name, family in list(families.items()):
        if name not in families:
            continue
        if family.type == b"counter":
            if name.endswith(b"_total") and name.removesuffix(b"_total") not in families:
                family.name = name.removesuffix(b"_total")
            else:
                family.type = b"unknown"
        if family.type in (b"counter", b"histogram", b"summary"):
            _add_creation_times(family, families.pop(family.name + b"_created", _Family(b"")))
    lines = []
    for family in families.values():
        lines.append(b"# HELP %s %s" % (family.name, family.help.replace(b'"', b'\\"')))
        lines.append(b"# TYPE %s %s" % (family.name, family.type))
        lines += [line for line, _ in family.samples]
    return b"\n".join(lines)


def _read(text: bytes) -> dict[bytes, _Family] | None:
    families: dict[bytes, _Family] = {}
    name = None
    for line in text.split(b"\n"):
        if comment := _COMMENT.fullmatch(line):
            keyword, name, rest = comment.groups(b"")
            family = families.setdefault(name, _Family(name))
            if keyword == b"HELP":
                family.help = rest
            elif rest in (b"counter", b"gauge", b"histogram", b"summary"):
                family.type = rest
        elif name is not None and line.startswith(name) and (sample := _SAMPLE.fullmatch(line)):
            families[name].samples.append((line, sample[1]))
        elif line and not line.startswith(b"#"):
            return None
    return families


def _add_creation_times(family: _Family, created: _Family) -> None:
    """The text format has them as a family of their own. Here each follows its own series."""
    by_labels = defaultdict(list)
    for sample in created.samples:
        by_labels[sample[1]].append(sample)
    merged: list[tuple[bytes, bytes | None]] = []
    for sample in reversed(family.samples):
        merged += *by_labels.pop(sample[1], ()), sample
    family.samples = [*reversed(merged), *chain.from_iterable(by_labels.values())]
