"""Any bytes as `tenants_file`: tenants, or an error that names a line."""

import re
from collections.abc import Iterator
from pathlib import Path

from fuzz.targets import take_header, with_header
from inferpulse.config import ConfigError
from inferpulse.config.tenants_file import parse_tenants_file

MAX_INPUT_BYTES = 2048


def seeds() -> Iterator[bytes]:
    yield with_header(
        b'chat: &a\n  priority: high\n  weight: 2\n"*": {<<: *a, max_concurrent: 8}\n'
    )
    yield with_header(b'{"a": {"key_sha256": ["%b"], "first_token_target": "1s"}}' % (b"ab" * 32))
    yield with_header("---\n? a\n: !!map {}\nb: |\n  \u00e9".encode("utf-16"))
    yield with_header(b"{a:" + b"[" * 2000)


def check(data: bytes) -> None:
    try:
        parse_tenants_file(take_header(data)[1], Path("t"))
    except ConfigError as error:
        why = str(error)
        assert re.match(r"Bad tenants_file t, line [1-9]\d*: ", why), why
        assert why.isprintable(), ascii(why)
