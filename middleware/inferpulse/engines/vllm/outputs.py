"""Hooks in the engine core that report arrivals, tokens and endings, for a front end that has no
hooks of ours. With Python's API server, `sequences` learns the same things there."""

import re
import time
from collections.abc import Callable
from typing import Any

from inferpulse.engines.detached.events import DROPPED, Arrival, remove_tag
from inferpulse.engines.patching import Patcher
from inferpulse.engines.updates import SchedulerEvent
from inferpulse.engines.vllm import fields
from inferpulse.schema.codes import Operation
from inferpulse.schema.text import MAX_TEXT_LENGTH

# What each route puts before the caller's `X-Request-Id`.
_OPERATIONS: dict[str, Operation] = {
    **dict.fromkeys(("chatcmpl-", "resp_", "msg_"), "chat"),
    **dict.fromkeys(("cmpl-", "generate-tokens-"), "text_completion"),
    "embd-": "embeddings",
}
_match_route = re.compile("|".join(_OPERATIONS)).match
_match_choice = re.compile(r"\d+_").match
_PROMPT_NUMBER = re.compile(r"-\d+$")


def untag(run: str, request: Any) -> str | None:
    """Gives the request back the session that its client sent. Returns our request's id."""
    request_id, session = remove_tag(run, getattr(request, "session_id", None))
    if request_id is not None:
        # With no other session, a front end takes the one in `vllm_xargs`.
        extra = (getattr(request.sampling_params, "extra_args", None) or {}).get("session_id")
        request.session_id = session or (extra if extra and isinstance(extra, str) else None)
    return request_id


def finish_reason(output: Any) -> str:
    """In the words of `Request.finished`."""
    reason: str = output.finish_reason.name.lower()
    if reason == "stop":
        return "eos" if output.stop_reason is None else "stop_token"
    return reason


class OutputHooks:
    def __init__(
        self,
        core: Any,
        patcher: Patcher,
        send: Callable[[list[SchedulerEvent]], None],
        flush: Callable[[list[SchedulerEvent]], None],
    ) -> None:
        """`send` is safe on any thread. `flush` first sends the scheduler's own events."""
        from vllm import envs

        config, self._scheduler = core.vllm_config, core.scheduler
        self._send, self._flush = send, flush
        self._model = config.model_config.served_model_name
        self._by_priority = config.scheduler_config.policy == "priority"
        self._caches = bool(core.scheduler.connector or config.cache_config.enable_prefix_caching)
        # Python's numbers the prompt of every completion, and Rust's only those of a batch.
        self._numbers_prompts = not getattr(envs, "VLLM_USE_RUST_FRONTEND", False)
        # A request's time of arrival is by its front end's clock, which may be another machine's.
        inputs = getattr(getattr(core, "addresses", None), "inputs", ())
        self._shares_clock = not any(address.startswith("tcp:") for address in inputs)
        # Each running sequence's output before the last `_plain_steps`, in which the sequences
        # of `_last_keys` got one token each.
        self._lengths: dict[str, int] = {}
        self._last_keys: list[str] = []
        self._plain_steps = 0
        self._open: set[str] = set()
        self._corrupted: set[str] = set()
        self._adapters: dict[int, str] = {}
        self.working = patcher.has_fields(fields.OUTPUTS) and patcher.wrap(
            core, "abort_requests", ["request_ids"], before=self._on_abort
        )
        if hasattr(core, "output_queue"):  # else the engine core is in its caller's process
            ending = "_send_finish_outputs_to_client", ["req_ids", "client_index", "finish_reason"]
            patcher.wrap(core, *ending, before=self._on_ending)
        patcher.wrap(core, "add_lora", ["lora_request"], after=self._on_adapter_added)
        patcher.wrap(core, "remove_lora", ["lora_id"], after=self._on_adapter_removed)

    def on_arrival(self, request: Any, request_id: str | None) -> None:
        """On the thread that reads requests, so that a long step does not hide their wait."""
        if getattr(request, "abort_immediately", False):  # it only frees a prefill node's blocks
            return
        now, key, tokens = time.monotonic(), request.request_id, request.prompt_token_ids
        named = request.external_req_id or key
        # A choice's id is its number, and then its prompt's.
        choice = None if f"{key}-".startswith(f"{named}-") else _match_choice(key)
        arrival = Arrival(
            key,
            None if tokens is None else len(tokens),
            request.priority if self._by_priority else None,
            key[choice.end() :] if choice else key,
            request_id,
        )
        if request_id is None:
            arrival.is_choice = choice is not None
            self._describe(arrival, request, named, now)
        self._open.add(key)
        self._send([("arrived", None, now, arrival)])

    def on_step(self, messages: dict[int, Any], now: float) -> list[SchedulerEvent]:
        outputs = [output for message in messages.values() for output in message.outputs]
        keys = [output.request_id for output in outputs]
        notable = [
            output
            for output in outputs
            if len(output.new_token_ids) != 1
            or output.finish_reason is not None
            or output.num_nans_in_logits
        ]
        if not notable and keys == self._last_keys:
            self._plain_steps += 1
            return [("token", None, now)] if keys else []
        lengths, events = self._lengths, list[SchedulerEvent]()
        for key in self._last_keys if self._plain_steps else ():
            if key in lengths:
                lengths[key] += self._plain_steps
        self._last_keys, self._plain_steps = keys, 0
        for key, output in zip(keys, outputs, strict=True):
            if key not in lengths and (stats := output.prefill_stats) is not None:
                events.append(("first_output", key, now, *self._prompt_counts(stats)))
            lengths[key] = lengths.get(key, 0) + len(output.new_token_ids)
        events.append(("lengths", None, now, keys, [lengths[key] for key in keys], True))
        for output in notable:
            key = output.request_id
            if output.num_nans_in_logits and key not in self._corrupted:
                self._corrupted.add(key)
                events.append(("compute_failure", key, now, {"trigger": "nan_logits"}))
            if output.finish_reason is not None:
                events.append(self._end(key, finish_reason(output), now))
        return events

    def on_removed(self, keys: set[str], now: float) -> list[SchedulerEvent]:
        """In case vLLM has ended one in some way that has no hook."""
        return [self._end(key, "abort", now) for key in keys & self._open]

    def _describe(self, arrival: Arrival, request: Any, named: str, now: float) -> None:
        """A request that did not pass through us is only what the engine knows of it."""
        if route := _match_route(named):
            arrival.operation = _OPERATIONS[route[0]]
            if route[0] == "embd-" or (route[0] == "cmpl-" and self._numbers_prompts):
                named = _PROMPT_NUMBER.sub("", named)
        arrival.response_id = named[:MAX_TEXT_LENGTH]
        arrival.client_id = named[route.end() if route else 0 :][:MAX_TEXT_LENGTH]
        arrival.session = getattr(request, "session_id", None)
        arrival.model = request.lora_request.lora_name if request.lora_request else self._model
        if self._shares_clock and 0 <= (age := time.time() - request.arrival_time) < now:
            arrival.received_at = now - age

    def _prompt_counts(self, stats: Any) -> tuple[int | None, ...]:
        """As for `scheduled`, and the tokens that it has written to the cache."""
        cached = stats.num_cached_tokens, stats.num_external_cached_tokens
        written = getattr(stats, "num_cache_creation_tokens", 0)
        return stats.num_prompt_tokens, *(cached if self._caches else (None, None)), written

    def _end(self, key: str, reason: str, now: float) -> SchedulerEvent:
        self._lengths.pop(key, None)
        self._open.discard(key)
        self._corrupted.discard(key)
        return "ended", None, now, key, reason

    def _on_abort(self, request_ids: list[str], *_: Any, **__: Any) -> None:
        now, requests = time.monotonic(), self._scheduler.requests
        if keys := [key for key in request_ids if key in requests]:
            self._flush([self._end(key, DROPPED, now) for key in keys])

    def _on_ending(
        self, req_ids: list[str], client_index: int, finish_reason: Any, error: Any = None
    ) -> None:
        """The engine ends these outside a step: it refuses them, or is paused or stopped."""
        is_paused = getattr(error, "code", None) == "engine_paused"
        reason, now = "unavailable" if is_paused else finish_reason.name.lower(), time.monotonic()
        self._send([self._end(key, reason, now) for key in req_ids])

    def _on_adapter_added(self, added: bool, lora_request: Any) -> None:
        self._adapters[lora_request.lora_int_id] = lora_request.lora_name
        self._send([("adapters", None, time.monotonic(), sorted(self._adapters.values()))])

    def _on_adapter_removed(self, removed: bool, lora_id: int) -> None:
        self._adapters.pop(lora_id, None)
        self._send([("adapters", None, time.monotonic(), sorted(self._adapters.values()))])
