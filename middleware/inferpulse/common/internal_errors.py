"""The one guard for our own errors: count them, log each site once, and let serving go on."""

import logging
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from inferpulse.common.log import Log, Logger


class InternalErrors:
    def __init__(self, log: Logger | None = None, *, strict: bool = False) -> None:
        self._log = log or Log()
        self.strict = strict
        self.counts: Counter[str] = Counter()

    def record(self, site: str, error: Exception) -> None:
        """Count an error in our code. Strict mode raises it."""
        self.note(site, error)
        if self.strict:
            raise error

    def note(self, site: str, error: Exception) -> None:
        """Count an error that has no caller to be raised to, or that is in a user's callback."""
        self.counts[site] += 1
        if self.counts[site] == 1:
            # The error's text is left out, since it may quote a request.
            frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
            summary = f"{type(error).__name__} in {site}"
            self._log.write(
                logging.ERROR, f"{summary}; serving goes on, and repeats are only counted\n{frames}"
            )

    @contextmanager
    def guard(self, site: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.record(site, error)
