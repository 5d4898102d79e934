"""Follows one call to `generate`: as its streamer, and as one of its stopping criteria."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from inferpulse.common.internal_errors import InternalErrors
from inferpulse.server.requests.handle import Request
from inferpulse.transformers.settings import Settings

# A handler may call `generate` several times. Each answer is a sequence of its own.
_sequence_counts: WeakKeyDictionary[Request, int] = WeakKeyDictionary()
# Those whose last call raised.
_failed: WeakSet[Request] = WeakSet()
_errors = InternalErrors()


@dataclass(slots=True)
class _Answer:
    request: Request
    index: int
    prompt_index: int
    prompt_tokens: int | None
    tokens: int = 0
    # Once a criterion has stopped it: its tokens until then. The rest are padding.
    limit: float = math.inf
    ended: bool = False


class Progress:
    def __init__(self, requests: list[Request], settings: Settings, streamer: Any) -> None:
        """`streamer` is the caller's. It gets each token after that has been reported, since the
        response may end with it."""
        self._settings = settings
        self._streamer = streamer
        self._answers: list[_Answer] = []
        self._has_prompt = self._streamer_ended = False
        for row, prompt_tokens in enumerate(settings.prompt_tokens):
            request = requests[row % len(requests)]
            first = _sequence_counts.get(request, 0)
            _sequence_counts[request] = after = first + settings.answers_per_prompt
            indexes = range(first, after)
            self._answers += [_Answer(request, n, first, prompt_tokens) for n in indexes]

    def start(self) -> None:
        for one in self._answers:
            if one.request in _failed:
                _failed.discard(one.request)
                one.request._mark("retried")
            one.request.prefill_started(
                one.prompt_tokens, prompt_index=one.prompt_index, index=one.index
            )

    def should_stop(self, input_ids: Any, scores: Any = None, **_: Any) -> Any:
        """One flag for each row. Beams are candidates, so there a step counts as a token."""
        stops, rows = [False], len(input_ids)
        with _errors.guard("transformers"):
            stops = [answer.request.cancelled for answer in self._answers]
            for answer in self._answers if self._settings.searches_beams else ():
                answer.tokens += 1
                answer.request.tokens(index=answer.index)
        if not any(stops):
            return input_ids.new_zeros(rows).bool()
        is_by_row = len(stops) == rows and not self._settings.searches_beams
        return input_ids.new_tensor(stops if is_by_row else [all(stops)] * rows).bool()

    def watch(self, criterion: Callable[..., Any]) -> Callable[..., Any]:
        """The same stopping criterion, which also notes after how many tokens it stops each row."""
        steps = itertools.count(1)

        def watched(*args: Any, **kwargs: Any) -> Any:
            stops, step = criterion(*args, **kwargs), next(steps)
            with _errors.guard("transformers"):
                flags = stops.tolist() if hasattr(stops, "tolist") else stops
                for answer, stop in zip(
                    self._answers, flags if type(flags) is list else (), strict=False
                ):
                    answer.limit = min(answer.limit, step) if stop else answer.limit
            return stops

        return watched

    def put(self, value: Any) -> None:
        """First the prompt, and then each step's tokens."""
        if self._has_prompt:
            with _errors.guard("transformers"):
                rows = value.reshape(len(self._answers), -1).tolist()
                for answer, tokens in zip(self._answers, rows, strict=True):
                    self._add(answer, tokens)
        self._has_prompt = True
        if self._streamer is not None:
            self._streamer.put(value)

    def end(self) -> None:
        """A model that works in segments, as Whisper does, ends and begins again for each."""
        self._has_prompt = False
        if self._streamer is not None:
            self._end_all()
            self._streamer_ended = True
            self._streamer.end()

    def finish(self, output: Any) -> None:
        if self._settings.searches_beams:
            with _errors.guard("transformers"):
                self._end_beams(getattr(output, "sequences", output))
        self._end_all()

    def fail(self, error: BaseException) -> None:
        for request in {answer.request for answer in self._answers}:
            _failed.add(request)
            request.failed(error)
        # transformers does not, and whoever reads it would wait for ever.
        if self._streamer is not None and not self._streamer_ended:
            with _errors.guard("transformers"):
                self._streamer.end()

    def _add(self, answer: _Answer, tokens: list[int]) -> None:
        settings, count, reason = self._settings, 0, None
        for token in () if answer.ended else tokens:
            if answer.tokens + count >= answer.limit:
                reason = settings.other_ending
            elif token in settings.eos_tokens:
                count, reason = count + 1, "eos"
            elif token == settings.pad_token and self._can_be_padded():
                reason = settings.other_ending
            else:
                count += 1
                continue
            break
        answer.tokens += count
        answer.request.tokens(count, index=answer.index)
        if reason is not None:
            self._end(answer, reason)

    def _can_be_padded(self) -> bool:
        """A row that has been stopped is padded while the others go on."""
        return len(self._answers) > 1 and self._settings.other_ending != "length"

    def _end_beams(self, sequences: Any) -> None:
        for answer, tokens in zip(self._answers, sequences.tolist(), strict=True):
            if not self._settings.eos_tokens.isdisjoint(tokens[1:][-answer.tokens :]):
                self._end(answer, "eos")

    def _end_all(self) -> None:
        for answer in self._answers:
            at_limit = answer.tokens >= self._settings.max_new_tokens
            self._end(answer, "length" if at_limit else self._settings.other_ending)

    def _end(self, answer: _Answer, reason: str) -> None:
        if not answer.ended:
            answer.ended = True
            answer.request.finished(reason, index=answer.index)
