"""Reads the commands out of a shell block."""

import re
import shlex
from typing import NamedTuple

LANGUAGES = ("sh", "console")


class Command(NamedTuple):
    line: str
    variables: dict[str, str]
    words: list[str]
    # The output that the page shows for it.
    shown: str


def commands_of(block):
    text = block.text.replace("\\\n", " ")
    if block.language == "console":
        before, *entries = re.split(r"^\$ ", text, flags=re.MULTILINE)
        assert not before, f"{block.place} does not begin with a prompt"
    else:
        entries = [line for line in text.splitlines() if shlex.split(line, comments=True)]
    return [_parse(entry) for entry in entries]


def _parse(entry):
    line, _, shown = entry.partition("\n")
    words, variables = shlex.split(line, comments=True), {}
    assert not {"&&", "||", "|", ";"} & set(words), f"write one command a line: {line}"
    while assignment := re.fullmatch(r"(\w+)=(.*)", words[0]):
        variables[assignment[1]] = assignment[2]
        del words[0]
    return Command(line, variables, words, shown)
