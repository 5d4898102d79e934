"""Calls into NVML that never raise, and the check on what they answer."""

from collections.abc import Callable
from typing import Any, TypeVar

import pynvml

from inferpulse.schema.text import clean_text

# Codes, since `str(error)` calls into the driver.
NOT_SUPPORTED, NO_PERMISSION, TIMEOUT, LOST, RESET_REQUIRED, UNKNOWN = 3, 4, 10, 15, 16, 999
FUNCTION_NOT_FOUND = 13

Number = TypeVar("Number", int, float)


class Calls:
    """Remembers what went wrong since `begin`."""

    def __init__(self) -> None:
        self.errors: set[int] = set()
        # The readings whose values could not be true.
        self.invalid: list[str] = []

    def begin(self) -> None:
        self.errors, self.invalid = set(), []

    def get(self, name: str, *args: Any) -> Any:
        """`None` if it fails. By name, since an older binding lacks some of the functions."""
        call: Callable[..., Any] | None = getattr(pynvml, name, None)
        if call is None:
            self.errors.add(FUNCTION_NOT_FOUND)
            return None
        try:
            return call(*args)
        except pynvml.NVMLError as error:
            self.errors.add(error.value)
        except UnicodeDecodeError as error:  # the binding decodes strictly
            return error.object.decode(errors="replace")
        except Exception:  # the binding tripped over the answer
            self.errors.add(UNKNOWN)
        return None

    def text(self, name: str, *args: Any) -> str | None:
        return clean_text(self.get(name, *args))

    def within(self, reading: str, value: Number | None, low: float, high: float) -> Number | None:
        """Drivers answer with all ones, and other such markers, for a value that they lack."""
        if value is None or low <= value <= high:
            return value
        self.invalid.append(reading)
        return None
