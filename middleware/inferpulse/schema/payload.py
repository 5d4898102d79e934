"""How a kind is declared: a struct for its `data`, and a decorator for the rest."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import msgspec

from inferpulse.schema.codes import Delivery, Source


class Payload(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    kind: ClassVar["Kind"]


@dataclass(frozen=True, slots=True)
class Kind:
    name: str
    family: str
    delivery: Delivery
    sources: tuple[Source, ...]
    meaning: str = ""
    payload: type[Payload] | None = None
    # Says that a condition no longer holds. Losing it would leave a reader with a stale alarm.
    clears: bool = False


P = TypeVar("P", bound=type[Payload])


def kind(delivery: Delivery, *sources: Source, clears: bool = False) -> Callable[[P], P]:
    """Name a kind after its class, and its family after its module."""

    def declare(payload: P) -> P:
        name = re.sub(r"(?<!^)(?=[A-Z])", "_", payload.__name__).lower()
        family = payload.__module__.rpartition(".")[2]
        meaning = " ".join(inspect.cleandoc(payload.__doc__ or "").split())
        payload.kind = Kind(name, family, delivery, sources, meaning, payload, clears)
        return payload

    return declare


def check_declared(payload: Payload, source: Source) -> None:
    if source not in payload.kind.sources:
        raise ValueError(f"{payload.kind.name} is not declared to come from {source}")
    msgspec.convert(msgspec.structs.asdict(payload), type(payload))
