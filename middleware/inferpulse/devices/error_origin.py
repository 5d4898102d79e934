"""Whether an error's words are a library's or the program's own, and so cannot be a client's."""

import dis
from collections.abc import Collection

_CALLS = frozenset(code for name, code in dis.opmap.items() if "CALL" in name)


def has_own_words(error: BaseException, packages: Collection[str]) -> bool:
    """True if native code raised it, called from one of `packages`, or if its message is a
    constant where it was raised. `raise RuntimeError(prompt)` is neither."""
    if (place := error.__traceback__) is None:
        return False
    while place.tb_next is not None:
        place = place.tb_next
    code, names = place.tb_frame.f_code, place.tb_frame.f_globals
    # A slice, since a frame of Cython's has no instructions.
    if not _CALLS.isdisjoint(code.co_code[place.tb_lasti : place.tb_lasti + 1]):
        return str(names.get("__name__")).partition(".")[0] in packages
    constants = [*code.co_consts, *(names.get(name) for name in code.co_names if name.isupper())]
    return any(message is constant for message in error.args[:1] for constant in constants)
