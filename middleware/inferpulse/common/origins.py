"""Lets the copies of one object find each other when they are unpickled in another process.

Ray Serve pickles an app apart from the class that serves it, and a replica may also import the
module that made them. That gives up to three copies, of which only one sees any requests.
"""

import importlib
import os
import secrets
import sys
import weakref
from contextlib import suppress
from types import FrameType
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Origin(NamedTuple):
    # The module whose import made it. Importing that again makes its counterpart.
    module: str | None
    # Its place among those that the module made, or else a random number.
    number: int


class Origins(Generic[T]):
    def __init__(self) -> None:
        self._here: weakref.WeakValueDictionary[Origin, T] = weakref.WeakValueDictionary()
        self._counts: dict[str, tuple[object, int]] = {}
        self._salt = secrets.randbits(64)

    @property
    def process(self) -> tuple[int, int]:
        """A pid alone repeats across containers, and the salt alone across forks."""
        return os.getpid(), self._salt

    def add(self, original: T) -> Origin:
        if (name := _module_being_imported()) is None:
            origin = Origin(None, secrets.randbits(64))
        else:
            spec = sys.modules[name].__spec__  # a reload has a new one, and counts from zero
            counted, count = self._counts.get(name, (spec, 0))
            origin = Origin(name, count if counted is spec else 0)
            self._counts[name] = spec, origin.number + 1
        self._here[origin] = original
        return origin

    def find(self, origin: Origin, fallback: T) -> T:
        """This process's one object of that origin. If there is none, `fallback` becomes it."""
        if origin.module is not None:
            # What cannot be imported here holds no counterpart, and the pickle does not need it.
            with suppress(Exception):
                importlib.import_module(origin.module)
        return self._here.setdefault(origin, fallback)


def _module_being_imported() -> str | None:
    """From the stack: neither the import system nor Ray has a public way to say."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    if frame is None:
        return None
    name: str = frame.f_globals.get("__name__", "")
    is_module = getattr(sys.modules.get(name), "__dict__", None) is frame.f_globals
    return name if is_module and name not in ("__main__", "__mp_main__") else None
