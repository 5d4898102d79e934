"""Gives each sequence that a scheduler reports to a request, and ends it. It runs in the server.

A sequence with a tag belongs to a request that passed through our proxy. Any other is a request of
its own, together with the other choices of its prompt.
"""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from inferpulse.engines.bindings import Binding, Bindings
from inferpulse.engines.detached.events import DROPPED, REFUSALS, Arrival
from inferpulse.engines.engine import Engine
from inferpulse.engines.receiver import Handler
from inferpulse.engines.schedulers import READ_EVERY_S
from inferpulse.engines.tokens import TokenCounter
from inferpulse.schema.facts import Admitted, BodyRead, Key, PolicyChosen
from inferpulse.schema.text import clean_name, clean_text
from inferpulse.server.handles.served import ServedRequest
from inferpulse.server.requests.state import RequestState, Verdict
from inferpulse.server.requests.verdict import verdict_for_response

# A prompt's first choice can end before its last has arrived, so its request waits this long.
_LAST_CHOICE_S = 0.1
_ABORTED = Verdict("cancelled", "aborted", "engine")


class _Request(msgspec.Struct, eq=False):
    handle: ServedRequest
    state: RequestState
    # Its prompt, if it is a request that only the engine has seen.
    own_prompt: str | None = None
    bindings: list[Binding] = []
    # By prompt, the index of its first choice.
    first_choices: dict[str, int] = {}
    # When the front end dropped each of these. The response will show why.
    dropped: dict[int, float] = {}
    handed_over_at: float = 0.0


class Sequences:
    def __init__(self, engine: Engine, catch_up: Callable[[], None], *, is_alone: bool) -> None:
        """`catch_up` applies the schedulers' updates so far."""
        self.bindings = Bindings(engine, keeps_finished=True)
        # By key, whether or not it has a request.
        self.open: set[Key] = set()
        # Behind the proxy, a token that we read late has reached its client late too.
        self._tokens = TokenCounter(
            self.bindings, dates_back_s=math.inf if is_alone else READ_EVERY_S
        )
        self.handlers: dict[str, Handler] = {
            **self._tokens.handlers,
            "arrived": self._arrived,
            "ended": self._ended,
            "lost": lambda rank, at: self.give_up(),
        }
        self._runtime = runtime = engine._runtime()
        self._catch_up = catch_up
        self._by_id: dict[str, _Request] = {}
        self._by_prompt: dict[str, _Request] = {}
        self._call_later = runtime.clock.call_later
        runtime.requests.on_ended.append(lambda state, _: self._by_id.pop(state.id, None))

    def expect(self, state: RequestState) -> None:
        """The proxy is about to hand the request to the front end."""
        request = self._by_id[state.id] = self._new_request(state)
        state.catch_up = lambda: bool(self._catch_up())
        state.on_answer = partial(self._settle, request)

    def end_all(self, verdict: Verdict | None = None) -> None:
        """Nothing more will be heard of what is open. With no verdict, the engine has died."""
        for binding in list(self.bindings.by_key.values()):
            self.bindings.release(binding)
        self.open.clear()
        for request in list(self._by_prompt.values()):
            self._end(request, time.monotonic(), verdict if request.state.open_sequences else None)

    def give_up(self) -> None:
        """Updates have been lost, and endings may be among them."""
        self._runtime.requests.note_reports_lost()
        self.end_all(_ABORTED)

    def _new_request(self, state: RequestState, own_prompt: str | None = None) -> _Request:
        handle = ServedRequest(state, self._runtime.requests, self._runtime.handles)
        return _Request(handle, state, own_prompt, handed_over_at=time.monotonic())

    def _arrived(self, rank: int, at: float, values: Any) -> None:
        arrival = msgspec.convert(values, Arrival)
        if arrival.key in self.open:  # the next input of a realtime session
            return
        self.open.add(arrival.key)
        if arrival.request is None:
            request = self._by_prompt.get(arrival.prompt) or self._open_own(arrival, at)
        elif (tagged := self._by_id.get(arrival.request)) is None:
            return  # it has ended, and the front end's abort will follow
        else:
            request = tagged
        state, handle, index = request.state, request.handle, len(request.bindings)
        sent_at = arrival.received_at if request.own_prompt else request.handed_over_at
        if index == 0 and sent_at is not None:
            # Only now is it known that the front end accepted the request, and tokenized it.
            size = arrival.prompt_tokens if state.response.prompts_requested == 1 else None
            handle._report("tokenization_started", at=min(sent_at, at))
            handle._report("tokenization_completed", size, at=at)
        first = request.first_choices.setdefault(arrival.prompt, index)
        binding = Binding(arrival.key, handle, state, index, first, arrival.prompt_tokens)
        request.bindings.append(binding)
        self.bindings.add(binding)
        self.bindings.name_in_steps(binding, arrival.key, at)
        self.bindings.queued(binding, len(self.open) - 1, arrival.priority, at)

    def _open_own(self, arrival: Arrival, at: float) -> _Request:
        runtime, at = self._runtime, arrival.received_at or at
        client_id, session = clean_text(arrival.client_id), clean_name(arrival.session or "")
        state = runtime.requests.open(None, arrival.operation, client_id, session=session, at=at)
        state.admitted_at, state.response.model = at, clean_text(arrival.model)
        state.response.response_id = clean_text(arrival.response_id)
        state.response.choices_requested = 1 + arrival.is_choice
        runtime.link.record(BodyRead(at, state.id, state.response.model, None, session))
        if runtime.node.policies.has_targets:
            policy = runtime.node.policies.policy_for(None, None, None)
            runtime.link.record(PolicyChosen(at, state.id, None, policy.priority, policy.targets))
        runtime.link.record(Admitted(at, state.id))
        runtime.requests.tell_response(state)  # so that it can be found by that id while it runs
        request = self._new_request(state, arrival.prompt)
        self._by_id[state.id] = self._by_prompt[arrival.prompt] = request
        return request

    def _ended(self, rank: int, at: float, key: Key, reason: str | None) -> None:
        self.open.discard(key)
        if (binding := self.bindings.by_key.get(key)) is None:
            return
        self.bindings.release(binding)
        state = binding.state
        if (request := self._by_id.get(state.id)) is None:
            return
        if reason == DROPPED:
            request.dropped[binding.index] = at
            if request.own_prompt is None and state.answered_at is None:
                return
        elif reason in REFUSALS:
            state.refusal = reason
        elif reason == "error":
            binding.request.emit("recoverable_native_failure", cause="unknown")
        is_abort = reason == DROPPED or reason in REFUSALS
        failure = state.failure
        when = self._tokens.date(at)
        self.bindings.report(binding, "finished", "abort" if is_abort else reason, at=when)
        if request.own_prompt is None:
            return
        if reason == DROPPED:
            state.failure = failure
        if state.response.choices_requested > 1 and not state.open_sequences:
            self._call_later(_LAST_CHOICE_S, partial(self._end_if_done, request, at))
        else:
            self._end_if_done(request, at)

    def _settle(self, request: _Request, verdict: Verdict) -> None:
        """The response has ended. If it is whole, the front end stopped what the engine did not."""
        is_whole, state = verdict.outcome == "completed", request.state
        stop = "stop_string" if state.response.stop_condition == "stop_string" else "stop"
        for binding in request.bindings:
            if binding.index in request.dropped or (is_whole and not binding.is_released):
                self.bindings.release(binding)
                at = request.dropped.get(binding.index)
                self.bindings.report(binding, "finished", stop if is_whole else "abort", at=at)

    def _end_if_done(self, request: _Request, at: float) -> None:
        if not request.state.open_sequences:
            self._end(request, at, None)

    def _end(self, request: _Request, at: float, verdict: Verdict | None) -> None:
        state = request.state
        if self._by_prompt.get(request.own_prompt or "") is not request:
            return
        del self._by_prompt[request.own_prompt or ""]
        if state.refusal is not None and not state.is_executing:
            verdict = Verdict("rejected", state.refusal, "engine")
        elif request.dropped and state.failure is None:
            verdict = _ABORTED
        verdict = verdict or verdict_for_response(state)._replace(source="engine")
        self._runtime.requests.end_in_engine(state, verdict, at)
