"""The result of one check."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    check: Literal[
        "versions",
        "settings",
        "history",
        "hooks",
        "front_end",
        "gpus",
        "collector",
        "alerts",
        "node",
    ]
    # `info` is a fact that is neither good nor bad, or a check that was not made.
    status: Literal["ok", "info", "warn", "fail"]
    detail: str
