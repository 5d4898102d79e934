"""Warnings and fallbacks: each is published and logged when it begins, not while it lasts."""

from inferpulse.events.bus import Bus
from inferpulse.events.codes import Source
from inferpulse.events.internal_errors import logger
from inferpulse.events.kinds.diagnostic import FallbackApplied, WarningCleared, WarningRaised


class Notices:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._warnings: set[str] = set()
        self._fallbacks: set[str] = set()

    def warn(self, key: str, message: str, source: Source) -> None:
        if key not in self._warnings:
            self._warnings.add(key)
            self._bus.publish(WarningRaised(key, message), source)
            logger.warning("inferpulse: %s", message)

    def clear(self, key: str, source: Source) -> None:
        if key in self._warnings:
            self._warnings.discard(key)
            self._bus.publish(WarningCleared(key), source)

    def fallback(self, feature: str, message: str, source: Source) -> None:
        if feature not in self._fallbacks:
            self._fallbacks.add(feature)
            self._bus.publish(FallbackApplied(feature, message), source)
            logger.info("inferpulse: %s", message)
