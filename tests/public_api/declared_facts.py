"""Settings, commands, metrics and events, from their declarations."""

import importlib
import pkgutil
from typing import get_args

import click
import msgspec

import inferpulse
from inferpulse import export, training
from inferpulse.events import codes
from inferpulse.events.catalogue import FAMILIES, KINDS
from inferpulse.events.event import SCHEMA_VERSION
from inferpulse.export.metrics.series import Metric
from inferpulse.export.prometheus.exposition import family_name
from inferpulse_app.cli import main
from inferpulse_app.exits import Exit
from tests.public_api.spelling import codes_in, spell


def setting_facts():
    for settings in (inferpulse.Config, inferpulse.ExportConfig):
        for name, field in settings.model_fields.items():
            subject = f"setting {settings.__name__}.{name}"
            default = field.default_factory
            shown = f"{default.__name__}()" if default else repr(field.default)
            yield f"{subject} defaults to {shown}"
            yield f"{subject} has type {spell(field.annotation)}"
            yield from (f"{subject} takes {code!r}" for code in codes_in(field.annotation))


def command_facts():
    yield from (f"command exit code {code.value} is {code.name}" for code in Exit)
    yield from _command_facts("command inferpulse", click.Context(main, **main.context_settings))


def _command_facts(subject, context):
    parameters = [one.to_info_dict() for one in context.command.params]
    yield from (f"{subject} {flag} is a switch" for flag in context.help_option_names)
    required = [one["opts"][0] for one in parameters if one["required"]]
    yield f"{subject} requires {', '.join(required) or 'nothing'}"
    arguments = [one for one in parameters if one["param_type_name"] == "argument"]
    for position, argument in enumerate(arguments):
        many = " and all that follow" if argument["nargs"] == -1 else ""
        yield f"{subject} takes argument {position}{many}"
    for option in (one for one in parameters if one not in arguments):
        for flag in (*option["opts"], *option["secondary_opts"]):
            yield f"{subject} {flag} {'is a switch' if option['is_flag'] else 'takes a value'}"
            if option["multiple"]:
                yield f"{subject} {flag} can be repeated"
            if option["default"] is not None and not option["is_flag"]:
                yield f"{subject} {flag} defaults to {option['default']!r}"
    for name, command in getattr(context.command, "commands", {}).items():
        yield from _command_facts(f"{subject} {name}", click.Context(command, context))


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
        subject = f"metric {family_name(metric)}{'_total' if metric.kind == 'counter' else ''}"
        yield f"{subject} has type {metric.kind}"
        yield f"{subject} is {metric.name} in OTLP, with unit {metric.unit!r}"
        yield from (f"{subject} has label {label}" for label in metric.labels)


def event_facts():
    yield f"event version {SCHEMA_VERSION}"
    yield from (f"event family {family}" for family in FAMILIES)
    for name, value in vars(codes).items():
        if get_args(value):
            yield from (f"code {name} {code}" for code in codes_in(value))
    for kind in KINDS.values():
        subject = f"event {kind.name}"
        yield f"{subject} is in family {kind.family}"
        yield f"{subject} has class {kind.delivery}"
        yield from (f"{subject} has source {source}" for source in kind.sources)
        fields = msgspec.structs.fields(kind.payload)
        # For `emit`, which would refuse what it takes today if a new field had no default.
        required = sorted(field.name for field in fields if field.required)
        yield f"{subject} requires {', '.join(required) or 'nothing'}"
        for field in fields:
            about = f"{subject} data.{field.encode_name}"
            yield f"{about} has type {spell(field.type)}"
            yield from (f"{about} can be {code}" for code in codes_in(field.type))
