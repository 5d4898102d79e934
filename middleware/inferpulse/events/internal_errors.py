"""The one guard for our own errors: count them, log each site once, and let serving go on."""

import logging
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("inferpulse")


class InternalErrors:
    def __init__(self, *, strict: bool = False) -> None:
        self.strict = strict
        self.counts: Counter[str] = Counter()

    def record(self, site: str, error: Exception) -> None:
        """Note a fault in our code. Strict mode raises it."""
        self.note(site, error)
        if self.strict:
            raise error

    def note(self, site: str, error: Exception) -> None:
        """Note a fault that has no caller to be raised to, or that is in a user's callback."""
        self.counts[site] += 1
        if self.counts[site] == 1:
            # The error's text is left out, since it may quote a request.
            logger.error(
                "inferpulse: %s in %s; serving goes on, and repeats are only counted\n%s",
                type(error).__name__,
                site,
                "".join(traceback.format_tb(error.__traceback__)).rstrip(),
            )

    @contextmanager
    def guard(self, site: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.record(site, error)
