"""Rewrites the parts of docs/ that are generated from the code. `--check` only compares."""

import json
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, get_args

import msgspec
from pydantic import BaseModel

from inferpulse import Config, Event, ExportConfig
from inferpulse.companion.export.metrics import device, node, request
from inferpulse.companion.export.prometheus.exposition import family_name
from inferpulse.schema import codes
from inferpulse.schema.catalogue import CUSTOM_NAME, FAMILIES, KINDS
from inferpulse.schema.event import SCHEMA_VERSION
from inferpulse.schema.series import Metric
from inferpulse.training import telemetry

DOCS = Path(__file__).parents[1] / "docs"
CODE_LISTS = {
    name: get_args(value)
    for name, value in vars(codes).items()
    if name[0].isupper() and get_args(value) and isinstance(get_args(value)[0], str)
}


def table(head: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    head = list(head)
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join("| " + " | ".join(cells) + " |" for cells in lines)


def as_code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def kinds_reference() -> str:
    sections = []
    for family in FAMILIES[:-1]:
        rows = [
            (
                f"`{kind.name}`",
                kind.delivery,
                ", ".join(kind.sources),
                as_code(kind.payload.__struct_fields__ if kind.payload else ()),
                kind.meaning,
            )
            for kind in KINDS.values()
            if kind.family == family
        ]
        head = "Kind", "Class", "Source", "Data", "Meaning"
        sections.append(f"## {family}\n\n{table(head, rows)}")
    lists = table(
        ("List", "Codes"), ((name, as_code(values)) for name, values in CODE_LISTS.items())
    )
    return "\n\n".join([*sections, f"## Codes\n\n{lists}"])


def event_schema() -> str:
    payloads = [kind.payload for kind in KINDS.values()]
    (envelope, *references), definitions = msgspec.json.schema_components([Event, *payloads])
    for definition in definitions.values():
        # Within a version fields are added, and a reader must accept them.
        definition.pop("additionalProperties", None)
    by_kind = [
        {
            "if": {"properties": {"kind": {"const": kind.name}}},
            "then": {"properties": {"family": {"const": kind.family}, "data": reference}},
        }
        for kind, reference in zip(KINDS.values(), references, strict=True)
    ]
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"inferpulse event, version {SCHEMA_VERSION}",
        "description": f"A kind that matches {CUSTOM_NAME.pattern} may hold any data.",
        "allOf": [envelope, *by_kind],
    }
    # One line for each definition, so that a change to one kind is a change to one line.
    entries = ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in definitions.items())
    head = json.dumps(schema).removesuffix("}").replace(', {"if"', ',\n{"if"')
    return f'{head},\n"$defs": {{\n{entries}\n}}}}\n'


def shown_default(value: Any) -> str:
    if value in (None, (), {}):
        return "none"
    return f"`{value:g}`" if isinstance(value, float) else f"`{str(value).lower()}`"


def settings_reference(settings: type[BaseModel]) -> str:
    rows = [
        (f"`{name}`", shown_default(field.default), field.description)
        for name, field in settings.model_fields.items()
        if field.description
    ]
    return table(("Setting", "Default", "Meaning"), rows)


def metrics_reference() -> str:
    rows = [
        (
            f"`{family_name(metric)}{'_total' if metric.kind == 'counter' else ''}`",
            "gauge" if metric.kind == "updown" else metric.kind,
            as_code(label.replace(".", "_") for label in metric.labels),
            metric.help,
        )
        for module in (request, node, device, telemetry)
        for metric in vars(module).values()
        if isinstance(metric, Metric)
    ]
    return table(("Series", "Type", "Labels", "Meaning"), rows)


def fill_page(page: str, **parts: str) -> tuple[Path, str]:
    text = (DOCS / page).read_text()
    for name, content in parts.items():
        start, end = f"<!-- generated: {name} -->", "<!-- end -->"
        before, after = re.split(f"{start}.*?{end}", text, maxsplit=1, flags=re.DOTALL)
        text = f"{before}{start}\n{content}\n{end}{after}"
    return DOCS / page, text


def outputs() -> Iterator[tuple[Path, str]]:
    yield fill_page("event-reference.md", kinds=kinds_reference())
    yield fill_page(
        "settings.md", settings=settings_reference(Config), export=settings_reference(ExportConfig)
    )
    yield fill_page("metrics.md", metrics=metrics_reference())
    yield DOCS / "events.schema.json", event_schema()


if __name__ == "__main__":
    for path, content in outputs():
        if "--check" not in sys.argv:
            path.write_text(content)
        elif path.read_text() != content:
            sys.exit(f"docs/{path.name} is out of date: run `make reference`.")
