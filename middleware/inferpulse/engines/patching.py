"""Wrapping an engine's methods so that nothing of ours can raise into them.

An exception in its output handler or its scheduler kills the engine. Every wrapper therefore
passes its arguments on untouched and runs our code behind a guard.
"""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

Hook = Callable[..., object]
# By `module:Class`.
Fields = Mapping[str, Iterable[str]]


class Switch:
    """A hook that is on only when it is needed, so that a plain step pays for no wrapper."""

    def __init__(self, owner: object, name: str, plain: object) -> None:
        self._owner, self._name = owner, name
        self._plain, self._hooked = plain, getattr(owner, name, None)
        self.turn(False)

    def turn(self, on: bool) -> None:
        """It does nothing once somebody else has wrapped the method too."""
        old, new = (self._plain, self._hooked) if on else (self._hooked, self._plain)
        if old is not new and getattr(self._owner, self._name) is old:
            setattr(self._owner, self._name, new)


class Patcher:
    def __init__(self, on_error: Callable[[str, Exception], None]) -> None:
        self.missing: list[str] = []
        self._on_error = on_error

    def note_missing(self, *targets: str) -> None:
        self.missing += [target for target in targets if target not in self.missing]

    def find(self, module: str, name: str) -> Any:
        """A class by its import path, or `None`."""
        try:
            return getattr(importlib.import_module(module), name)
        except Exception:
            self.note_missing(name)
            return None

    def has(self, owner: object, name: str, parameters: Iterable[str] = ()) -> bool:
        """Whether the method exists and its first parameters are the ones that we read."""
        method = getattr(owner, name, None)
        try:
            found = [p for p in inspect.signature(method).parameters if p != "self"]  # type: ignore[arg-type]
        except (TypeError, ValueError):
            found = None
        wanted = list(parameters)
        fits = found is not None and (found[: len(wanted)] == wanted or found[:1] == ["args"])
        if not fits and owner is not None:
            self.note_missing(_target_name(owner, name))
        return fits

    def has_fields(self, fields: Fields) -> bool:
        """Whether instances of each class will have the attributes that a hook reads."""
        fits = True
        for path, names in fields.items():
            cls = self.find(*path.split(":"))
            absent = set() if cls is None else set(names) - _attribute_names(cls)
            self.note_missing(*(_target_name(cls, name) for name in sorted(absent)))
            fits &= cls is not None and not absent
        return fits

    def has_set(self, instance: object, names: Iterable[str]) -> bool:
        """As `has_fields`, for an object that exists."""
        absent = [_target_name(instance, name) for name in names if not hasattr(instance, name)]
        self.note_missing(*absent)
        return not absent

    def wrap(
        self,
        owner: object,
        name: str,
        parameters: Iterable[str] = (),
        *,
        before: Hook | None = None,
        after: Hook | None = None,
        failed: Hook | None = None,
    ) -> bool:
        """`before` gets the call's arguments; `after` gets the result first, and `failed` the
        exception. Returns false, and notes the target as missing, if it cannot be wrapped."""
        if not self.has(owner, name, parameters):
            return False
        original, target = getattr(owner, name), _target_name(owner, name)
        on_error = self._on_error

        # The guards are written out, since one more call at each step costs measurable time.
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if before is not None:
                try:
                    before(*args, **kwargs)
                except Exception as error:
                    on_error(target, error)
            try:
                result = original(*args, **kwargs)
            except Exception as error:
                run(failed, error, *args, **kwargs)
                raise
            if after is not None:
                try:
                    after(result, *args, **kwargs)
                except Exception as error:
                    on_error(target, error)
            return result

        async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
            run(before, *args, **kwargs)
            try:
                result = await original(*args, **kwargs)
            except Exception as error:
                run(failed, error, *args, **kwargs)
                raise
            run(after, result, *args, **kwargs)
            return result

        def run(hook: Hook | None, /, *args: Any, **kwargs: Any) -> None:
            try:
                if hook is not None:
                    hook(*args, **kwargs)
            except Exception as error:
                on_error(target, error)

        chosen = async_wrapper if inspect.iscoroutinefunction(original) else wrapper
        try:
            setattr(owner, name, functools.wraps(original)(chosen))
        except (AttributeError, TypeError):
            self.note_missing(target)
            return False
        return True

    def switch(self, owner: object, name: str, *, after: Hook) -> Switch:
        """As `wrap`, and turned off. If the method is missing, the switch does nothing."""
        plain = getattr(owner, name, None)
        if not self.wrap(owner, name, after=after):
            return Switch(None, name, None)
        return Switch(owner, name, plain)


def _target_name(owner: object, name: str) -> str:
    return f"{(owner if isinstance(owner, type) else type(owner)).__name__}.{name}"


def _attribute_names(cls: type) -> set[str]:
    """With no instance to ask: what a class declares, and the names that its constructor uses.
    A hook that still finds one missing is turned off by its guard."""
    names = set(dir(cls))
    for base in cls.__mro__:
        names.update(getattr(base, "__annotations__", ()))
        for method in filter(inspect.isfunction, vars(base).values()):
            if method.__name__ in ("__init__", "__post_init__"):
                names.update(inspect.unwrap(method).__code__.co_names)
    return names
