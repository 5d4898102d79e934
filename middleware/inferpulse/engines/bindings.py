"""Which of our requests each of an engine's sequences belongs to. It runs in the server.

An adapter binds a sequence where the engine takes it, in its HTTP request's context, or else by a
tag that the request carried. What an adapter of ours reports is not validated again.
"""

from collections import OrderedDict
from typing import Any

import msgspec

from inferpulse.engines.engine import Engine
from inferpulse.schema.facts import Bound, Key, ReportName
from inferpulse.server.requests.handle import Request
from inferpulse.server.requests.state import RequestState

MAX_BINDINGS = 65536
# A connector reports the end of an export after the request has finished.
MAX_FINISHED_BINDINGS = 4096


class Binding(msgspec.Struct, eq=False, gc=False):
    """An adapter adds its own fields in a subclass."""

    key: Key
    request: Request
    state: RequestState
    index: int
    # Choices of one prompt have the same.
    prompt_index: int
    prompt_tokens: int | None
    # Its prefill has been reported, or its prompt's size.
    is_started: bool = False
    is_released: bool = False
    # The engine has refused it, and runs a prompt of one token in its place.
    is_stub: bool = False
    # It only puts a prompt in the cache, for the choices that follow.
    is_primer: bool = False
    # Its output so far, where the scheduler reports that.
    tokens: int = 0
    # While it waits under priority scheduling, where a lower number goes first.
    priority: int | None = None
    overtaken_by: int = 0


class Bindings:
    def __init__(self, engine: Engine, *, keeps_finished: bool = False) -> None:
        # Oldest first. The values are of the adapter's subclass.
        self.by_key: dict[Key, Any] = {}
        runtime = engine._runtime()
        # It takes (state, index, tokens) for a whole step.
        self.add_tokens = runtime.requests.reports.add_tokens
        self._report = runtime.requests.reports.apply
        self._link = runtime.link
        self._keeps_finished = keeps_finished
        self._finished: OrderedDict[Key, Binding] = OrderedDict()
        self._by_priority: set[Binding] = set()

    def add(self, binding: Binding) -> None:
        self.by_key[binding.key] = binding
        if len(self.by_key) > MAX_BINDINGS:
            self.release(next(iter(self.by_key.values())))

    def name_in_steps(self, binding: Binding, key: Key, sent_at: float) -> None:
        """The scheduler's steps call it by that key."""
        self._link.record(Bound(sent_at, binding.state.id, key, binding.prompt_index))

    def queued(
        self, binding: Binding, ahead: int | None, priority: int | None, at: float | None = None
    ) -> None:
        """With a `priority`, it passes those that have a worse one."""
        if priority is not None:
            passed = [other for other in self._by_priority if (other.priority or 0) > priority]
            for other in passed:
                other.overtaken_by += 1
            binding.priority, ahead = priority, None if ahead is None else ahead - len(passed)
            self._by_priority.add(binding)
        self._report(binding.state, "queued", (binding.index, ahead), at)

    def start(
        self,
        binding: Binding,
        at: float | None,
        prompt_tokens: int | None,
        cached_tokens: int | None = None,
        external_tokens: int | None = None,
    ) -> None:
        """Its prefill begins. With no time, that is over, and only the counts are known."""
        if binding.is_started:
            return
        binding.is_started = True
        if binding.priority is not None:
            self._leave_queue(binding)
        counts = binding.index, prompt_tokens, cached_tokens, external_tokens, binding.prompt_index
        self._report(
            binding.state, "prompt_counted" if at is None else "prefill_started", counts, at
        )

    def report(
        self, binding: Binding, name: ReportName, *values: Any, at: float | None = None
    ) -> None:
        """`values` are those that follow the sequence's index."""
        self._report(binding.state, name, (binding.index, *values), at)

    def find_finished(self, key: Key) -> Binding | None:
        return self._finished.pop(key, None)

    def release(self, binding: Binding) -> None:
        binding.is_released = True
        self.by_key.pop(binding.key, None)
        if binding.priority is not None:
            self._leave_queue(binding)
        if self._keeps_finished:
            self._finished[binding.key] = binding
            if len(self._finished) > MAX_FINISHED_BINDINGS:
                self._finished.popitem(last=False)

    def _leave_queue(self, binding: Binding) -> None:
        binding.priority = None
        self._by_priority.discard(binding)
        if binding.overtaken_by:
            self.report(binding, "overtaken", binding.overtaken_by)
