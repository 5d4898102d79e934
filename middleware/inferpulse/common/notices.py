"""Warnings and fallbacks: each is published and logged when it begins, not while it lasts."""

import logging
from collections.abc import Callable
from typing import Any

from inferpulse.common.log import Logger
from inferpulse.schema.codes import Source
from inferpulse.schema.kinds.diagnostic import FallbackApplied, WarningCleared, WarningRaised
from inferpulse.schema.payload import Payload

MAX_NOTICES = 128
KINDS = ("warning_raised", "warning_cleared", "fallback_applied")


class Notices:
    def __init__(self, publish: Callable[[Payload, Source], object], log: Logger) -> None:
        # The text of each, by its key.
        self.warnings: dict[str, str | None] = {}
        self.fallbacks: dict[str, str | None] = {}
        self._publish = publish
        self._log = log

    def warn(self, key: str, message: str, source: Source) -> None:
        if key not in self.warnings:
            self.warnings[key] = message
            self._publish(WarningRaised(key, message), source)
            self._log.write(logging.WARNING, message)

    def clear(self, key: str, source: Source) -> None:
        if key in self.warnings:
            self.warnings.pop(key, None)
            self._publish(WarningCleared(key), source)

    def fallback(
        self, feature: str, message: str, source: Source, level: int = logging.INFO
    ) -> None:
        if feature not in self.fallbacks:
            self.fallbacks[feature] = message
            self._publish(FallbackApplied(feature, message), source)
            self._log.write(level, message)

    def note_event(self, kind: str, data: dict[str, Any]) -> None:
        """One of `KINDS`, which an app can emit too."""
        is_fallback = kind == "fallback_applied"
        notices = self.fallbacks if is_fallback else self.warnings
        key = data["feature" if is_fallback else "key"] or ""
        if kind == "warning_cleared":
            notices.pop(key, None)
        elif key in notices or len(notices) < MAX_NOTICES:
            notices[key] = data["message"]
        else:
            raise OverflowError(f"more than {MAX_NOTICES} notices")
