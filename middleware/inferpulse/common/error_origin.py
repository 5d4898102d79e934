"""Whether an error's words are a library's or the program's own, and so cannot be a client's."""

import dis
import itertools
import re
import traceback
from collections.abc import Collection
from types import FrameType, TracebackType

_CALLS = frozenset(code for name, code in dis.opmap.items() if "CALL" in name)
_RAISES = frozenset(code for name, code in dis.opmap.items() if "RAISE" in name)
_QUOTATION_MARK = re.compile(r"(?<!\w)['\"`]")
# From here to whoever reported an error that was never raised.
_MAX_CALLERS = 10


def has_own_words(error: BaseException, packages: Collection[str]) -> bool:
    """True if native code raised it, called from one of `packages`, or if its message is a
    constant where it was raised. `raise RuntimeError(prompt)` is neither."""
    if (place := _place_of(error)) is None:
        return False
    if _is_at(place, _CALLS):
        return str(place.tb_frame.f_globals.get("__name__")).partition(".")[0] in packages
    constants = _constants(place.tb_frame)
    return any(message is constant for message in error.args[:1] for constant in constants)


def may_quote(
    error: BaseException, outermost: BaseException, words: re.Match[str], *, is_native: bool
) -> bool:
    """Whether those words of its message may be a client's. They are not if native code wrote
    them before any quotation, or if they are in a constant with which the message begins.
    `is_native` says that only a library makes errors of its class."""
    text, place = words.string, _place_of(error)
    if is_native or (place is not None and not _is_at(place, _RAISES)):
        return _QUOTATION_MARK.search(text, 0, words.start()) is not None
    if (place := place or _place_of(outermost)) is not None:
        frames = [place.tb_frame]
    else:
        frames = [frame for frame, _ in itertools.islice(traceback.walk_stack(None), _MAX_CALLERS)]
    return not any(
        len(constant) >= words.end() and text.startswith(constant)
        for frame in frames
        for constant in _constants(frame)
    )


def _place_of(error: BaseException) -> TracebackType | None:
    place = error.__traceback__
    while place is not None and place.tb_next is not None:
        place = place.tb_next
    return place


def _is_at(place: TracebackType, instructions: frozenset[int]) -> bool:
    # A slice, since a frame of Cython's has no instructions.
    code = place.tb_frame.f_code.co_code
    return not instructions.isdisjoint(code[place.tb_lasti : place.tb_lasti + 1])


def _constants(frame: FrameType) -> list[str]:
    code, names = frame.f_code, frame.f_globals
    found = [*code.co_consts, *(names.get(name) for name in code.co_names if name.isupper())]
    return [value for value in found if isinstance(value, str)]
