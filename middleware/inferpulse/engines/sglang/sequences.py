"""Ties SGLang's requests to ours, and reports their tokens and endings. Runs in the HTTP process.

Ids are never parsed: a request is sent to the scheduler in its HTTP request's context, and is
bound there.
"""

import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from inferpulse import Request, current_request
from inferpulse.engines import Engine
from inferpulse.engines.patching import Patcher
from inferpulse.engines.priorities import PriorityQueue
from inferpulse.engines.sglang import fields
from inferpulse.engines.sglang.channel import request_digest

MAX_BINDINGS = 65536
_REQUEST_CLASSES = ("TokenizedGenerateReqInput", "TokenizedEmbeddingReqInput")


@dataclass(slots=True, eq=False)
class Binding:
    rid: str
    digest: bytes
    request: Request
    index: int
    prompt_index: int
    prompt_tokens: int | None
    stop_token_ids: Any
    sent_at: float
    # It only puts a prompt in the cache, for the choices that follow.
    is_primer: bool = False
    # SGLang has refused it, and runs a prompt of one token in its place.
    is_stub: bool = False
    # Its prefill has been reported, or its prompt's size.
    started: bool = False
    ended: bool = False
    tokens: int = 0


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
        self._priorities = PriorityQueue()
        self._by_rid: OrderedDict[str, Binding] = OrderedDict()
        self._by_digest: dict[bytes, Binding] = {}
        self._plans: WeakKeyDictionary[Request, _Plan] = WeakKeyDictionary()
        self._catch_up: Callable[[], None] = lambda: None
        self._announce: Callable[[Binding], int | None] = lambda binding: None

    def start(
        self, catch_up: Callable[[], None], announce: Callable[[Binding], int | None]
    ) -> None:
        """`catch_up` applies the scheduler's reports so far. `announce` is told of a request as
        it is sent, and with several workers returns how many the engine has."""
        self.working, self._catch_up, self._announce = True, catch_up, announce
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

    def find(self, digest: bytes) -> Binding | None:
        return self._by_digest.get(digest)

    def scheduled(
        self, binding: Binding, at: float, prompt: int, cached: int | None, external: int | None
    ) -> None:
        if prompt == 1 and (binding.prompt_tokens or 0) > 1:
            binding.is_stub = True
        elif not binding.started:
            self._leave_queue(binding)
            binding.request.prefill_started(
                prompt,
                cached,
                external_tokens=external,
                prompt_index=binding.prompt_index,
                index=binding.index,
                at=at,
            )

    def add_tokens(self, lengths: list[tuple[Binding, int]]) -> None:
        """Each is a sequence's output so far. A length that is no news is ignored."""
        counts = []
        for binding, length in lengths:
            is_real = not (binding.ended or binding.is_primer or binding.is_stub)
            if length > binding.tokens and is_real:
                if not binding.started:  # another node has computed its prompt
                    self._leave_queue(binding)
                    binding.request.prompt_counted(
                        binding.prompt_tokens,
                        prompt_index=binding.prompt_index,
                        index=binding.index,
                    )
                counts.append((binding.request, binding.index, length - binding.tokens))
                binding.tokens = length
        self._engine.tokens(counts)

    def _on_batch(self, obj: Any, *_: Any, **__: Any) -> None:
        handle, choices = current_request(), getattr(obj, "parallel_sample_num", 1)
        if handle.id is not None and choices > 1:
            sent = self._plans.setdefault(handle, _Plan()).sent
            self._plans[handle] = _Plan(sent, obj.batch_size, choices, sent, obj.batch_size)

    def _on_dispatch(self, obj: Any, *_: Any, **__: Any) -> None:
        for tokenized in getattr(obj, "batch", None) or [obj]:
            is_request = any(base.__name__ in _REQUEST_CLASSES for base in type(tokenized).__mro__)
            if is_request and self.working and (handle := current_request()).id is not None:
                self._bind(handle, tokenized)

    def _bind(self, handle: Request, tokenized: Any) -> None:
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
        binding = Binding(
            rid,
            request_digest(self._manager.tokenizer_ipc_name, rid),
            handle,
            index,
            prompt_index,
            None if token_ids is None else len(token_ids),
            tokenized.sampling_params.stop_token_ids,
            time.monotonic(),
            is_primer,
            started=is_choice and index == prompt_index,
        )
        self._release(rid)
        ahead = self._announce(binding)
        if not binding.started:
            handle.queued(self._count_ahead(binding, tokenized.priority, ahead), index=index)
        self._by_rid[rid] = self._by_digest[binding.digest] = binding
        if len(self._by_rid) > MAX_BINDINGS:
            self._release(next(iter(self._by_rid)))

    def _count_ahead(self, binding: Binding, priority: int | None, known: int | None) -> int | None:
        is_shared = self._manager.tokenizer_ipc_name is not None
        if not self._priority_sign:
            return known if is_shared else len(self._by_rid)
        # A request with no priority goes last.
        rank = 2**63 if priority is None else priority * self._priority_sign
        passed = self._priorities.add(binding.rid, rank)
        # Other workers' priorities are not known here.
        return None if is_shared else len(self._by_rid) - passed

    def _leave_queue(self, binding: Binding) -> None:
        binding.started = True
        if count := self._priorities.remove(binding.rid):
            binding.request.overtaken(count, index=binding.index)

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
                    self.add_tokens([(binding, lengths[row])])
                if reasons[row]:
                    self._finish(binding, reasons[row])

    def _on_other_output(self, message: Any, *_: Any, **__: Any) -> None:
        if type(message).__name__ == "AbortReq":
            self._on_abort(message)

    def _on_abort(self, recv_obj: Any, *_: Any, **__: Any) -> None:
        self._catch_up()
        if (binding := self._by_rid.get(recv_obj.rid)) is not None:
            self._finish(binding, recv_obj.finished_reason or {"type": "abort"})

    def _finish(self, binding: Binding, ending: dict[str, Any]) -> None:
        self._release(binding.rid)
        request, reason, matched = binding.request, ending.get("type"), ending.get("matched")
        if reason == "abort":
            status = ending.get("status_code") or 0
            if status == 503:
                request.overloaded()
            reason = "error" if status >= 500 and status != 503 else "abort"
        elif binding.is_primer:
            return
        elif not self._manager.is_generation:
            reason = None
        elif reason == "stop" and isinstance(matched, str):
            reason = "stop_string"
        elif reason == "stop" and isinstance(matched, int):
            reason = "stop_token" if matched in (binding.stop_token_ids or ()) else "eos"
        elif reason not in ("stop", "length"):
            self.unknown.add(f"finish_reason:{reason}")
        request.finished(reason, index=binding.index)

    def _release(self, rid: str) -> None:
        if (binding := self._by_rid.pop(rid, None)) is not None:
            del self._by_digest[binding.digest]
            binding.ended = True
            self._leave_queue(binding)
