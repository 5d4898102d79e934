"""In the HTTP process: ties SGLang's requests to ours, and reports their tokens and endings."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from inferpulse import Request, current_request
from inferpulse.engines import Engine
from inferpulse.engines.bindings import MAX_BINDINGS, Binding, Bindings
from inferpulse.engines.patching import Patcher
from inferpulse.engines.receiver import Handler
from inferpulse.engines.sglang import fields
from inferpulse.engines.sglang.ids import finish_reason, place_in_queue, request_digest
from inferpulse.engines.tokens import TokenCounter

_REQUEST_CLASSES = ("TokenizedGenerateReqInput", "TokenizedEmbeddingReqInput")


class _Binding(Binding, eq=False, gc=False):
    """Its key is a digest of its `rid`, until the scheduler has given it a number."""

    rid: str = ""
    stop_token_ids: Any = None
    sent_at: float = 0.0


@dataclass(slots=True)
class _Plan:
    """With `n` above 1, SGLang sends each prompt once by itself, and then all the choices."""

    sent: int = 0
    primers_left: int = 0
    choices: int = 1
    first_index: int = 0
    prompts: int = 0


def fits(patcher: Patcher, manager: Any) -> bool:
    targets = {
        "_dispatch_to_scheduler": ["obj"],
        "_handle_batch_request": ["obj"],
        "_handle_batch_output": ["recv_obj"],
        "_handle_abort_req": ["recv_obj"],
    }
    fitting = [patcher.has(manager, *target) for target in targets.items()]
    return patcher.has_fields(fields.SEQUENCES) and all(fitting)


class SequenceTracker:
    def __init__(self, engine: Engine, manager: Any, patcher: Patcher, priority_sign: int) -> None:
        """`priority_sign` makes the priority that goes first the lowest; it is 0 with none."""
        self.unknown: set[str] = set()
        self.working = False
        self._engine = engine
        self._manager = manager
        self._patcher = patcher
        self._priority_sign = priority_sign
        self.bindings = Bindings(engine)
        self._tokens = TokenCounter(self.bindings)
        self.handlers: dict[str, Handler] = {"named": self._named, **self._tokens.handlers}
        self._by_rid: dict[str, _Binding] = {}
        self._plans: WeakKeyDictionary[Request, _Plan] = WeakKeyDictionary()
        self._catch_up: Callable[[], None] = lambda: None
        self._count_all: Callable[[], int | None] | None = None

    def start(
        self, catch_up: Callable[[], None], count_all: Callable[[], int | None] | None
    ) -> None:
        """`catch_up` applies the schedulers' updates so far. `count_all` is for several workers,
        and gives the number of requests that the engine has."""
        self.working, self._catch_up, self._count_all = True, catch_up, count_all
        manager, wrap = self._manager, self._patcher.wrap
        wrap(manager, "_dispatch_to_scheduler", before=self._on_dispatch)
        wrap(manager, "_handle_batch_request", before=self._on_batch)
        wrap(manager, "_handle_batch_output", before=self._on_outputs)
        wrap(manager, "_handle_abort_req", before=self._on_abort)
        # It holds the method as it was before we wrapped it.
        wrap(manager, "_result_dispatcher", before=self._on_other_output)

    def stop(self) -> None:
        """Bind no further request. Those that are bound are reported to their end."""
        self.working = False

    def _named(self, rank: int, at: float, key: int, digest: str) -> None:
        if (binding := self.bindings.by_key.pop(digest, None)) is not None:
            binding.key = key
            self.bindings.add(binding)
            self.bindings.name_in_steps(binding, key, binding.sent_at)

    def _on_batch(self, obj: Any, *_: Any, **__: Any) -> None:
        handle, choices = current_request(), getattr(obj, "parallel_sample_num", 1)
        if handle.id is not None and choices > 1:
            sent = self._plans.setdefault(handle, _Plan()).sent
            self._plans[handle] = _Plan(sent, obj.batch_size, choices, sent, obj.batch_size)

    def _on_dispatch(self, obj: Any, *_: Any, **__: Any) -> None:
        for tokenized in getattr(obj, "batch", None) or [obj]:
            is_request = any(base.__name__ in _REQUEST_CLASSES for base in type(tokenized).__mro__)
            if is_request and self.working:
                self._bind(current_request(), tokenized)

    def _bind(self, handle: Request, tokenized: Any) -> None:
        if (state := handle._state) is None:
            return
        plan = self._plans.setdefault(handle, _Plan())
        index = prompt_index = plan.sent
        if is_primer := plan.primers_left > 0:
            # It is the real prefill, so it is reported as the first choice's.
            index = prompt_index = index + (plan.prompts - plan.primers_left) * plan.choices
            plan.primers_left -= 1
        else:
            plan.sent += 1
        is_choice = not is_primer and index < plan.first_index + plan.prompts * plan.choices
        if is_choice:
            prompt_index -= (index - plan.first_index) % plan.choices
        rid, token_ids = tokenized.rid, tokenized.input_ids
        digest = request_digest(self._manager.tokenizer_ipc_name, rid)
        prompt_tokens = None if token_ids is None else len(token_ids)
        binding = _Binding(digest, handle, state, index, prompt_index, prompt_tokens, rid=rid)
        binding.stop_token_ids, binding.is_primer = (
            tokenized.sampling_params.stop_token_ids,
            is_primer,
        )
        binding.sent_at, binding.is_started = time.monotonic(), is_choice and index == prompt_index
        self._release(rid)
        if not binding.is_started:
            self._queue(binding, tokenized.priority)
        self._by_rid[rid] = binding
        self.bindings.add(binding)
        if len(self._by_rid) > MAX_BINDINGS:
            self._release(next(iter(self._by_rid)))

    def _queue(self, binding: _Binding, priority: int | None) -> None:
        ahead: int | None = len(self._by_rid)
        if self._count_all is not None:  # other workers' priorities are not known here
            ahead = None if self._priority_sign else self._count_all()
        self.bindings.queued(binding, ahead, place_in_queue(priority, self._priority_sign))

    def _on_outputs(self, recv_obj: Any, *_: Any, **__: Any) -> None:
        """Tokens come from the scheduler: of a request that does not stream, this process hears
        only every 50. But an ending can overtake the report of the last step."""
        reasons = recv_obj.finished_reasons
        if self.working and not any(reasons):
            return
        self._catch_up()
        lengths = getattr(recv_obj, "completion_tokens", None)
        for row, rid in enumerate(recv_obj.rids):
            if (reasons[row] or not self.working) and (binding := self._by_rid.get(rid)):
                if lengths:
                    self._tokens.add([(binding, lengths[row])])
                if reasons[row]:
                    self._finish(binding, reasons[row])

    def _on_other_output(self, message: Any, *_: Any, **__: Any) -> None:
        if type(message).__name__ == "AbortReq":
            self._on_abort(message)

    def _on_abort(self, recv_obj: Any, *_: Any, **__: Any) -> None:
        self._catch_up()
        if (binding := self._by_rid.get(recv_obj.rid)) is not None:
            self._finish(binding, recv_obj.finished_reason or {"type": "abort"})

    def _finish(self, binding: _Binding, ending: dict[str, Any]) -> None:
        self._release(binding.rid)
        kind, reason = ending.get("type"), finish_reason(ending, binding.stop_token_ids)
        if kind == "abort":
            if ending.get("status_code") == 503:
                binding.request.overloaded()
        elif binding.is_primer:
            return
        elif not self._manager.is_generation:
            reason = None
        elif kind not in ("stop", "length"):
            self.unknown.add(f"finish_reason:{kind}")
        self.bindings.report(binding, "finished", reason)

    def _release(self, rid: str) -> None:
        if (binding := self._by_rid.pop(rid, None)) is not None:
            self.bindings.release(binding)
