"""The base class of each part whose state a replacement takes over. See `snapshot.py`."""

from typing import Any, ClassVar


class Restorable:
    # The attributes that hold that state. No other part may keep a reference to their values.
    SAVED: ClassVar[tuple[str, ...]]

    def save(self) -> list[Any]:
        return [getattr(self, name) for name in self.SAVED]

    def restore(self, values: list[Any]) -> None:
        for name, value in zip(self.SAVED, values, strict=True):
            setattr(self, name, value)
