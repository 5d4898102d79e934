"""The interface through which an engine reports on its prefix cache."""

import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from inferpulse.engines.prefixes import PrefixRecorder
from inferpulse.schema.cache import CacheReport, CacheShape, LookedUp
from inferpulse.schema.facts import CacheUsed
from inferpulse.server.requests.handle import Request


class PrefixCache:
    """From `Engine.prefix_cache`. Report from one thread, in the order that things happened. A
    report does not block or raise. `index` tells apart a request's prompts."""

    def __init__(
        self,
        shape: CacheShape,
        rank: int,
        record: Callable[[CacheUsed], object],
        now: Callable[[], float],
        guard: Callable[[], AbstractContextManager[object]],
    ) -> None:
        self._rank = rank
        self._record = record
        self._now = now
        self._guard = guard
        # The request and the index of the lookup that is being reported.
        self._about: tuple[str | None, int] = None, 0
        self._recorder = PrefixRecorder(shape, self._send)

    def looked_up(
        self,
        request: Request,
        token_ids: Sequence[int],
        cached_tokens: int,
        *,
        salt: str | None = None,
        index: int = 0,
    ) -> None:
        """The prompt is scheduled, and its first `cached_tokens` are reused. Prompts with another
        `salt`, such as an adapter's name, share nothing with it."""
        with self._guard():
            if not 0 <= (cached := operator.index(cached_tokens)) <= len(token_ids):
                raise ValueError(f"cached_tokens is {cached}, of {len(token_ids)} tokens")
            self._about = request.id, operator.index(index)
            self._recorder.looked_up(_key(request, index), self._now(), token_ids, cached, salt)

    def released(self, request: Request, token_ids: Sequence[int], *, index: int = 0) -> None:
        """The sequence has ended. `token_ids` are its prompt and output, as far as they stay in
        the cache."""
        with self._guard():
            self._recorder.released(
                _key(request, index), self._now(), len(token_ids), lambda start: token_ids[start:]
            )

    def evicted(self, tokens: int) -> None:
        """This many cached tokens were dropped to make room."""
        with self._guard():
            if (count := operator.index(tokens)) > 0:
                self._recorder.evicted(self._now(), count)

    def cleared(self) -> None:
        """Everything was dropped, on purpose."""
        self._recorder.cleared(self._now())

    def _send(self, report: CacheReport) -> None:
        about = self._about if isinstance(report, LookedUp) else (None, 0)
        self._record(CacheUsed(report.at, self._rank, report, *about))


def _key(request: Request, index: int) -> str:
    return f"{request.id or id(request)} {index}"
