"""What our plugins share. An engine calls them in every process, if they are merely installed."""

import logging
from contextlib import suppress

from inferpulse.parsing.environment import read_environment
from inferpulse.parsing.values import is_none, parse_switch


def hooks_are_enabled() -> bool:
    with suppress(ValueError):  # the middleware reports a bad value; here it would be a crash
        return parse_switch(read_environment().get("engine_hooks", False))
    return False


def has_admin_port() -> bool:
    """A bad value counts, so that the server which is started for it says what is wrong."""
    return not is_none(read_environment().get("admin_port"))


def show_warnings() -> None:
    """A library that the engines load sets the root logger to ERROR, which hides our warnings."""
    logger = logging.getLogger("inferpulse")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.WARNING)
