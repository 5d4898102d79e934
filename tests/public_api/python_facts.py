"""What can be imported and called."""

import importlib
import inspect

from pydantic_settings import BaseSettings

import inferpulse

MODULES = (
    "inferpulse",
    "inferpulse.engines",
    "inferpulse.testing",
    "inferpulse.training",
    "inferpulse.training.huggingface",
    "inferpulse.transformers",
)
# The docs say where to get one of these, and never to make one.
HANDED_OUT = ("PrefixCache", "StepLog")


def python_facts():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield from _facts(f"python {module.__name__}.{name}", getattr(module, name), [name])
    # The docs show these objects, and not the names of their classes.
    pulse = inferpulse.Pulse()
    yield from _member_facts("python pulse.engine", type(pulse.engine), ["engine"])
    with inferpulse.testing.capture_events(pulse) as events:
        yield from _member_facts("python capture_events()", type(events), ["capture_events"])
    for subject, value in [
        ("Pulse", pulse),
        ("Middleware", inferpulse.Middleware(None)),
        ("training.Job", inferpulse.training.Job()),
    ]:
        for name in {"pulse", "engine", "config"} & vars(value).keys():
            yield f"python inferpulse.{subject}.{name} exists", name


def _facts(subject, value, names, skip=0):
    yield f"{subject} exists", *names
    if inspect.isclass(value):
        if inspect.isfunction(value.__init__) and value.__name__ not in HANDED_OUT:
            yield from function_facts(subject, value.__init__, names, skip=1)
        # The docs show a handle as `request`, and a `Pulse` as `pulse`.
        owner = [value.__name__.lower()] if value.__name__ in ("Request", "Pulse") else names
        yield from _member_facts(subject, value, owner)
    elif inspect.isfunction(value):
        yield from function_facts(subject, value, names, skip)


def _member_facts(subject, cls, owner):
    ours = [base for base in reversed(cls.__mro__) if base.__module__.startswith("inferpulse.")]
    for name in {name for base in ours for name in vars(base)} - vars(BaseSettings).keys():
        if not name.startswith("_"):
            yield from _facts(f"{subject}.{name}", getattr(cls, name), [*owner, name], skip=1)


def function_facts(subject, function, names, skip):
    """Split so that a new optional argument only adds lines."""
    required = []
    for position, one in enumerate(list(inspect.signature(function).parameters.values())[skip:]):
        if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            continue
        about, needed = f"{subject}({one.name})", (*names, one.name)
        if one.kind is not one.KEYWORD_ONLY:
            yield f"{about} can be given at position {position}", *needed
        if one.kind is not one.POSITIONAL_ONLY:
            yield f"{about} can be given by name", *needed
        if one.default is one.empty:
            required.append(one.name)
    # One line for them all, so that a new required argument removes a line.
    yield f"{subject}() requires {len(required)}", *names
