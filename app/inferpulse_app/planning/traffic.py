"""Turns recorded requests into the demand that a replay sends: served, refused and cancelled."""

import dataclasses
import itertools
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, cast

from inferpulse.companion.analysis.requests.targets import CALLERS_OWN
from inferpulse.schema.codes import Operation
from inferpulse.schema.runs import Demand, RecordedRequest, RecordedRun
from inferpulse.server.admission.shares import OUTPUT_WEIGHT
from inferpulse_app.planning.prefixes import PrefixTree
from inferpulse_app.simulation.engine import EngineShape
from inferpulse_app.simulation.job import Ask

# A longer silence is replayed as this long, since nothing in a node remembers more.
LONGEST_GAP_S = 600.0
# The cache holds at least this many of the longest block.
_BLOCKS_IN_CACHE, _SHORTEST_CUT = 128, 64
# Like requests are taken in turn from so many on each side of a body's size.
_NEIGHBOURS = 8
# Added to its marks for each time that the traffic is repeated.
_MARKS_APART = 2**40


class Recorded(NamedTuple):
    # The place of its run among those that are replayed.
    run: int
    request: RecordedRequest


class Arrival(NamedTuple):
    at: float
    ask: Ask
    recorded: Recorded
    # Its size is that of a like request, since the engine never had all of it.
    is_guessed: bool


def demand_of(runs: Sequence[RecordedRun]) -> list[Recorded]:
    """In the order of arrival, without those that failed by their callers' own mistakes."""
    found = (Recorded(n, request) for n, run in enumerate(runs) for request in run.requests)
    wanted = (one for one in found if not _is_callers_mistake(one.request))
    return sorted(wanted, key=lambda one: one.request.received_at)


def busiest(demand: Sequence[Recorded], count: int) -> Sequence[Recorded]:
    """So many in a row, which bring the most tokens in a second."""
    if len(demand) <= count:
        return demand
    usual = _mean(_tokens(one.request) for one in demand if is_whole(one.request))
    tokens = (_tokens(one.request) if is_whole(one.request) else usual for one in demand)
    totals = list(itertools.accumulate(tokens, initial=0.0))

    def rate(start: int) -> float:
        seconds = demand[start + count - 1].request.received_at - demand[start].request.received_at
        return (totals[start + count] - totals[start]) / max(seconds, 1e-6)

    start = max(range(len(demand) - count + 1), key=rate)
    return demand[start : start + count]


def is_whole(request: RecordedRequest) -> bool:
    return request.outcome == "completed" and bool(request.demand.prompt_tokens)


class Traffic:
    """`demand` must have a request that `is_whole`."""

    def __init__(self, demand: Sequence[Recorded], shape: EngineShape) -> None:
        self.demand = demand
        likes = _LikeRequests([one.request for one in demand if is_whole(one.request)])
        tree = PrefixTree(shape.block_size, max(shape.kv_tokens // _BLOCKS_IN_CACHE, _SHORTEST_CUT))
        sizes = [likes.size_of(one.request) for one in demand]
        by_lookup = sorted(range(len(demand)), key=lambda n: demand[n].request.demand.lookup or 0)
        prompts = {
            n: tree.add(demand[n].run, demand[n].request.demand, sizes[n].prompt, sizes[n].cached)
            for n in by_lookup
        }
        tree.build()
        self.arrivals: list[Arrival] = []
        at, before = 0.0, demand[0].request.received_at
        for number, (one, size) in enumerate(zip(demand, sizes, strict=True)):
            request, blocks = one.request, tree.blocks_of(prompts[number])
            at, before = at + min(request.received_at - before, LONGEST_GAP_S), request.received_at
            ask = Ask(
                request.tenant,
                blocks.blocks,
                size.output,
                request.demand.max_tokens,
                choices=size.of.sequences,
                prompts=min(size.of.prompts, size.of.sequences),
                operation=cast(Operation, request.operation or "chat"),
                bytes_per_token=(request.demand.body_bytes or 4 * size.prompt) / size.prompt,
                handover_s=(size.of.handover or 0) / 1e6,
                patience_s=request.duration_s if request.outcome == "cancelled" else None,
                warm_blocks=blocks.warm_blocks,
                answer_blocks=blocks.answer_blocks,
            )
            self.arrivals.append(Arrival(at, ask, one, not is_whole(request)))
        # Until the request that would follow the last.
        self.seconds = max(at * len(demand) / max(len(demand) - 1, 1), 1e-3)

    def repeated(self, times: int) -> list[Arrival]:
        """Each time with other prompts, which are shared as the first ones are."""
        arrivals = self.arrivals.copy()
        for turn, one in itertools.product(range(1, times), self.arrivals):
            own, answer = (
                [(mark + turn * _MARKS_APART, tokens) for mark, tokens in blocks]
                for blocks in (one.ask.blocks, one.ask.answer_blocks)
            )
            ask = dataclasses.replace(one.ask, blocks=own, answer_blocks=answer)
            arrivals.append(one._replace(at=one.at + turn * self.seconds, ask=ask))
        return arrivals


class _Size(NamedTuple):
    prompt: int
    cached: int
    # Of each sequence.
    output: int
    # Whose sequences and handover it has.
    of: Demand


class _LikeRequests:
    """What a request would have asked of the engine is taken from a whole one of its tenant, with
    a body of about its size."""

    def __init__(self, whole: list[RecordedRequest]) -> None:
        self._all = sorted(whole, key=_body_bytes)
        self._by_kind = defaultdict[object, list[RecordedRequest]](list)
        for request in self._all:
            self._by_kind[request.tenant, request.operation].append(request)
        self._turns = itertools.count()

    def size_of(self, request: RecordedRequest) -> _Size:
        demand, cached = request.demand, request.cached_tokens or 0
        if is_whole(request):
            return _Size(demand.prompt_tokens or 1, cached, _output(request), demand)
        like = self._find(request)
        prompt, its_prompt = demand.prompt_tokens, like.demand.prompt_tokens or 1
        if not prompt:
            growth = (_body_bytes(request) or 1) / (_body_bytes(like) or _body_bytes(request) or 1)
            prompt = max(round(its_prompt * min(max(growth, 0.5), 2)), 1)
        if request.cached_tokens is None:
            cached = prompt * (like.cached_tokens or 0) // its_prompt
        made = _output(request) if request.output_tokens else 0
        output = min(max(_output(like), 2 * made), demand.max_tokens or 2**31)
        if _output(like) == like.demand.max_tokens:
            output = demand.max_tokens or output  # answers of its kind run to their limits
        return _Size(prompt, cached, output, like.demand if demand.handover is None else demand)

    def _find(self, request: RecordedRequest) -> RecordedRequest:
        likes = self._by_kind.get((request.tenant, request.operation)) or self._all
        if request.demand.body_bytes is not None:
            place = bisect_left(likes, _body_bytes(request), key=_body_bytes)
            likes = likes[max(place - _NEIGHBOURS, 0) : place + _NEIGHBOURS]
        # A prime step, so that few turns already spread over the list.
        return likes[next(self._turns) * 7919 % len(likes)]


def _is_callers_mistake(request: RecordedRequest) -> bool:
    if request.reason == "aborted":  # it may have been a stop string, and it did take the engine
        return not request.output_tokens
    never_ran = request.outcome == "failed" and not request.demand.prompt_tokens
    return request.reason in CALLERS_OWN or (never_ran and request.met_targets is None)


def _body_bytes(request: RecordedRequest) -> int:
    return request.demand.body_bytes or 0


def _output(request: RecordedRequest) -> int:
    return max(round((request.output_tokens or 0) / max(request.demand.sequences, 1)), 1)


def _tokens(request: RecordedRequest) -> float:
    uncached = (request.demand.prompt_tokens or 0) - (request.cached_tokens or 0)
    return uncached + OUTPUT_WEIGHT * (request.output_tokens or 0)


def _mean(values: Iterable[float]) -> float:
    return sum(listed := list(values)) / max(len(listed), 1)
