"""A journal or an incident, through `report` and `explain`: a page, or one clear error."""

import itertools
import json
from collections.abc import Iterator
from typing import NoReturn

from click.testing import CliRunner

import inferpulse_app.commands.explaining
import inferpulse_app.commands.reporting
import inferpulse_app.views.reports  # noqa: F401  (the commands import these too late for coverage)
from fuzz import seed_files
from fuzz.targets import take_header, with_header
from inferpulse_app.commands.explain import explain
from inferpulse_app.commands.report import report
from inferpulse_app.exits import Exit

MAX_INPUT_BYTES = 20_000
# The fixtures' requests, by each kind of id.
_IDS = ("d9407cd7e436186095a7", "3b09031e64eb186095a7", "first", "chatcmpl-1")
_CALLS = (
    (report, []),
    (explain, ["--file"]),
    *((explain, [any_id, "--events", "--file"]) for any_id in _IDS),
)


def seeds() -> Iterator[bytes]:
    files = [*seed_files.journals(), *seed_files.incidents()]
    for number, (content, call) in enumerate(itertools.product(files, range(len(_CALLS)))):
        yield with_header(content, call, number % 5 == 0)


def check(data: bytes) -> None:
    header, content = take_header(data)
    command, arguments = _CALLS[header[0] % len(_CALLS)]
    as_json = header[1] % 2
    arguments = [*arguments, str(seed_files.write(content)), *["--json"] * as_json]
    result = CliRunner().invoke(command, arguments, catch_exceptions=False)
    said = f"{command.name} {' '.join(arguments)}: {result.stderr}"
    assert result.exit_code in (Exit.OK, Exit.NOT_FOUND, Exit.BAD_FILE), said
    assert result.output.replace("\n", "").isprintable(), said
    if result.exit_code != Exit.OK:
        assert result.stderr.startswith("inferpulse: "), said
        assert not result.stdout, said
    elif as_json:
        json.loads(result.stdout, parse_constant=_refuse)


def _refuse(constant: str) -> NoReturn:
    raise AssertionError(f"{constant} is not JSON")
