"""The types of settings, each with its parser."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator

from inferpulse.parsing.values import (
    is_none,
    list_of,
    one_of,
    parse_duration,
    parse_folder,
    parse_positive_duration,
    parse_route,
    parse_routes,
    parse_switch,
    whole_number,
)
from inferpulse.schema.codes import FAULT_CONDITIONS, Condition


def with_none_as(result: object, parse: Callable[[object], object]) -> BeforeValidator:
    def parse_or_none(value: object) -> object:
        if is_none(value):
            return result
        try:
            return parse(value)
        except ValueError as error:
            raise ValueError(f"{error}, or none") from None

    return BeforeValidator(parse_or_none)


def optional(parse: Callable[[object], object]) -> BeforeValidator:
    return with_none_as(None, parse)


def timeout(parse: Callable[[object], float]) -> BeforeValidator:
    """For a setting that is always a number. `none` is infinity, which never fires."""
    return with_none_as(math.inf, lambda value: value if value == math.inf else parse(value))


Duration = Annotated[float, BeforeValidator(parse_duration)]
PositiveDuration = Annotated[float, BeforeValidator(parse_positive_duration)]
Timeout = Annotated[float, timeout(parse_positive_duration)]
Deadline = Annotated[float | None, optional(parse_positive_duration)]
Switch = Annotated[bool, BeforeValidator(parse_switch)]
Count = Annotated[int, BeforeValidator(whole_number(0))]
Limit = Annotated[int | None, optional(whole_number(1))]
Route = Annotated[str, BeforeValidator(parse_route)]
Routes = Annotated[tuple[str, ...], BeforeValidator(parse_routes)]
Folder = Annotated[Path | None, optional(parse_folder)]
# A node that starts, drains or has stopped must not be restarted for it.
Conditions = Annotated[tuple[Condition, ...], BeforeValidator(list_of(one_of(*FAULT_CONDITIONS)))]
