"""Settings, commands, metrics and events, from their declarations."""

import importlib
import pkgutil
from typing import Literal, get_args, get_origin

import click
import msgspec

import inferpulse
from inferpulse import training
from inferpulse.companion import export
from inferpulse.companion.export.prometheus.exposition import family_name
from inferpulse.schema.catalogue import KINDS
from inferpulse.schema.event import SCHEMA_VERSION
from inferpulse.schema.series import Metric
from inferpulse_app.cli import main
from inferpulse_app.exits import Exit


def codes_in(annotation):
    """The values of each `Literal` in it. Each is a fact of its own, since a list may grow."""
    if get_origin(annotation) is Literal:
        return set(get_args(annotation))
    return {code for argument in get_args(annotation) for code in codes_in(argument)}


def setting_facts():
    for settings in (inferpulse.Config, inferpulse.ExportConfig):
        for name, field in settings.model_fields.items():
            subject = f"setting {settings.__name__}.{name}"
            yield f"{subject} exists", name
            if field.default_factory is None:
                yield f"{subject} defaults to {field.default!r}", name
            yield from ((f"{subject} takes {code}", code) for code in codes_in(field.annotation))


def command_facts():
    yield from ((f"command exit code {code.value} exists",) for code in Exit)
    for name, command in main.commands.items():
        yield f"command {name} exists", name
        for option in (one for one in command.params if isinstance(one, click.Option)):
            form = "is a switch" if option.is_flag else "takes a value"
            for flag in (*option.opts, *option.secondary_opts):
                yield f"command {name} {flag} {form}", name, flag


def declared_metrics():
    return {
        value
        for package in (export, training)
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
        for value in vars(importlib.import_module(found.name)).values()
        if isinstance(value, Metric)
    }


def metric_facts():
    for metric in declared_metrics():
        name = f"{family_name(metric)}{'_total' if metric.kind == 'counter' else ''}"
        yield f"metric {name} is a {metric.kind}", name
        for label in (label.replace(".", "_") for label in metric.labels):
            yield f"metric {name} has label {label}", name, label


def event_facts():
    yield (f"event version {SCHEMA_VERSION}",)
    for name, kind in KINDS.items():
        yield f"event {name} is in family {kind.family}", name
        for field in msgspec.structs.fields(kind.payload):
            key = field.encode_name
            yield f"event {name} has data.{key}", name, key
            yield from ((f"code {code} is a value of {key}", code) for code in codes_in(field.type))
