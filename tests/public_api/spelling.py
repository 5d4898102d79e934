"""Types as text that is the same on every Python version, which their `repr` is not."""

from types import NoneType, UnionType
from typing import Annotated, Literal, Union, get_args, get_origin


def alternatives(annotation):
    """The members of a union. A `Literal` counts as its values' type: see `codes_in`."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        return {name for member in arguments for name in alternatives(member)}
    if origin is Annotated:
        return alternatives(arguments[0])
    if origin is Literal:
        return {spell(type(value)) for value in arguments}
    if isinstance(annotation, list):
        return {f"[{', '.join(map(spell, annotation))}]"}
    if arguments:
        return {f"{origin.__name__}{spell(list(arguments))}"}
    if annotation in (None, NoneType):
        return {"None"}
    if annotation is ...:
        return {"..."}
    # `Any` and `Self` are classes on some versions only, but have a name on all.
    return {annotation.__name__}


def spell(annotation):
    return " | ".join(sorted(alternatives(annotation), key=lambda name: (name == "None", name)))


def codes_in(annotation):
    """The values of each `Literal` in it. Each is a fact of its own, since a list may grow."""
    if get_origin(annotation) is Literal:
        return set(get_args(annotation))
    return {code for argument in get_args(annotation) for code in codes_in(argument)}
