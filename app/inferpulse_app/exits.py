"""The exit codes, and the one-line error that carries one."""

import unicodedata
from enum import IntEnum

import click


class Exit(IntEnum):
    OK = 0
    # The command worked, and what it found is not well.
    UNWELL = 1
    USAGE = 2
    NO_NODE = 3
    NO_ACCESS = 4
    NOT_FOUND = 5
    BAD_FILE = 6
    UNEXPECTED = 70
    INTERRUPTED = 130
    PIPE_CLOSED = 141


class CommandError(Exception):
    def __init__(self, code: Exit, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.message = message


def print_error(message: str) -> None:
    """One line on stderr, so that stdout holds only the result."""
    click.echo(f"inferpulse: {printable(message)}", err=True)


def printable(text: str) -> str:
    """Without what a terminal would act on: escapes, line ends and direction marks."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else _replacement(char) for char in text)


def _replacement(char: str) -> str:
    return " " if unicodedata.category(char) == "Zs" else "\ufffd"
