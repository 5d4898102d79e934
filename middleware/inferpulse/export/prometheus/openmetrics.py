"""Rewrites an app's metrics from Prometheus's text format to OpenMetrics, which has exemplars.

vLLM answers in the text format whatever it is asked for. prometheus_client could convert it, but
its parser renames some counters and is slow, so only the comments are rewritten here.
"""

import re
from dataclasses import dataclass, field

_COMMENT = re.compile(rb"# (HELP|TYPE) ([a-zA-Z_:][\w:]*)(?: (.*))?")
_SAMPLE = re.compile(rb'[a-zA-Z_:][\w:]*(\{(?:\w+="(?:[^"\\]|\\.)*"(?:,(?!\})|(?=\})))*\})? \S+')


@dataclass(slots=True)
class _Family:
    type: bytes = b"unknown"
    help: bytes = b""
    # Each line, with its labels.
    samples: list[tuple[bytes, bytes | None]] = field(default_factory=list)


def to_openmetrics(text: bytes) -> bytes | None:
    """Without the closing line. `None` if it is not in the plain form that libraries write, as
    with timestamps. Every series keeps its name."""
    if (families := _read(text)) is None:
        return None
    lines = []
    for name, family in list(families.items()):
        if name not in families:
            continue
        if family.type == b"counter":
            if name.endswith(b"_total") and name.removesuffix(b"_total") not in families:
                name = name.removesuffix(b"_total")
            else:
                family.type = b"unknown"
        if family.type in (b"counter", b"histogram", b"summary"):
            _add_creation_times(family, families.pop(name + b"_created", _Family()))
        lines.append(b"# HELP %s %s" % (name, family.help.replace(b'"', b'\\"')))
        lines.append(b"# TYPE %s %s" % (name, family.type))
        lines += [line for line, _ in family.samples]
    return b"\n".join(lines)


def _read(text: bytes) -> dict[bytes, _Family] | None:
    families: dict[bytes, _Family] = {}
    name = None
    for line in text.split(b"\n"):
        if comment := _COMMENT.fullmatch(line):
            keyword, name, rest = comment.groups(b"")
            family = families.setdefault(name, _Family())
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
    by_labels = {labels: line for line, labels in created.samples}
    merged = []
    for line, labels in reversed(family.samples):
        if labels in by_labels:
            merged.append((by_labels.pop(labels), labels))
        merged.append((line, labels))
    family.samples = [*reversed(merged), *((line, labels) for labels, line in by_labels.items())]
