"""Timelines from events. Where none was saved, one says only what the events show."""

from collections.abc import Iterable, Iterator
from types import SimpleNamespace

from msgspec.structs import asdict

from inferpulse.companion.analysis.requests.explanation import format_seconds
from inferpulse.companion.analysis.requests.phases import RULES, Phases
from inferpulse.schema.catalogue import OUTCOME_KINDS
from inferpulse.schema.timeline import MAX_SECONDS, Phase, Timeline
from inferpulse_app.records.journal import JournalEntry
from inferpulse_app.records.schema import RequestFields

MAX_EVENTS = 2000
_MAX_OPEN = 10_000


def timelines_in(
    lines: Iterable[JournalEntry], nodes: dict[str, tuple[str | None, str | None]]
) -> Iterator[Timeline]:
    """A request may come twice, once with no outcome. `nodes` is filled in, by `instance`."""
    # The receipt and the latest event of each request that has not ended.
    waiting: dict[str, list[JournalEntry]] = {}

    def brief(seen: list[JournalEntry]) -> Timeline:
        one = rebuild(seen, with_phases=False)
        one.node, one.node_id = nodes.get(seen[0].event.instance, (None, None))
        return one

    for line in lines:
        if (request_id := line.event.request_id) is None:
            continue
        if line.event.kind in OUTCOME_KINDS:
            seen = [*waiting.pop(request_id, [])[:1], line]
            if (saved := line.timeline) is not None:
                nodes[line.event.instance] = saved.node, saved.node_id
                saved.outcome = saved.outcome or OUTCOME_KINDS[line.event.kind]
                if saved.time_per_output_token_s is None:  # the first release's had none
                    saved.time_per_output_token_s = line.data.time_per_output_token_s
            yield saved or brief(seen)
        elif line.event.kind == "request_received":
            waiting[request_id] = [line]
            if len(waiting) > _MAX_OPEN:
                yield brief(waiting.pop(next(iter(waiting))))
        elif request_id in waiting:
            waiting[request_id][1:] = [line]
    yield from map(brief, waiting.values())


def with_events(
    found: Timeline | None, request_id: str, lines: Iterable[JournalEntry]
) -> Timeline | None:
    """Of too many events, the first ones and the latest are kept, and always the outcome."""
    kept, omitted = list[JournalEntry](), 0
    for line in (line for line in lines if line.event.request_id == request_id):
        if len(kept) < MAX_EVENTS:
            kept.append(line)
        else:
            omitted += 1
            kept[-1] = kept[-1] if kept[-1].event.kind in OUTCOME_KINDS else line
    if not kept:
        return found
    kept.sort(key=lambda line: line.event.seq)
    whole = rebuild(kept) if found is None or found.rebuilt else found
    if found is not None:
        whole.node, whole.node_id = found.node, found.node_id
    whole.events, whole.omitted_events = [line.event for line in kept], omitted
    return whole


def rebuild(lines: list[JournalEntry], *, with_phases: bool = True) -> Timeline:
    """`lines` are one request's, in order."""
    by_kind = {line.event.kind: line for line in lines}
    receipt = by_kind.get("request_received")
    ending = next((line for line in lines if line.event.kind in OUTCOME_KINDS), None)
    facts = asdict(RequestFields())
    received_at = None
    if ending is not None:
        facts = {name: getattr(ending.data, name) for name in facts}
        if ending.data.duration_s is not None:
            received_at = max(ending.event.time - ending.data.duration_s, 0)
    else:
        if first_token := by_kind.get("first_token_produced"):
            facts["ttft_s"] = first_token.data.ttft_s
        facts.update(_prompt_size(lines))
    if receipt is not None:
        received_at = receipt.event.time
        facts.update(client_id=receipt.data.client_id, path=receipt.data.path)
        facts["tenant"] = facts["tenant"] or receipt.data.tenant
    origin = lines[0].event.time if received_at is None else received_at
    preemptions = sum(line.event.kind == "cache_trim" for line in lines)
    # Without this event a preemption has no known end: the first release did not write it.
    resumed = "request_resumed" in by_kind
    return Timeline(
        id=lines[0].event.request_id or "",
        **facts,
        received_at=received_at,
        outcome=None if ending is None else OUTCOME_KINDS[ending.event.kind],
        preemptions=preemptions or None,
        phases=_phases(lines, origin, sees_resuming=resumed) if with_phases else [],
        explanation=_explain(lines[-1], ending, received_at, preemptions, resumed),
        rebuilt=True,
    )


def _prompt_size(lines: list[JournalEntry]) -> dict[str, int | None]:
    tokenized = [line.data for line in lines if line.event.kind == "tokenization_completed"]
    prefills = [line.data for line in lines if line.event.kind == "prefill_started"]
    # With several, the events do not say which of them share a prompt.
    sizes = [group[0].prompt_tokens for group in (tokenized, prefills) if len(group) == 1]
    return {
        "input_tokens": next((size for size in sizes if size is not None), None),
        "cached_tokens": prefills[0].cached_tokens if len(prefills) == 1 else None,
    }


def _phases(lines: list[JournalEntry], origin: float, *, sees_resuming: bool) -> list[Phase]:
    phases, at = Phases(sees_scheduling=False, sees_resuming=sees_resuming), 0.0
    for event, _, _ in lines:
        at = min(max(event.time - origin, at), MAX_SECONDS)
        # What a user emitted changes no phase of a live request either.
        if event.kind in RULES and (source := event.source or "") != "hook":
            RULES[event.kind](phases, source, SimpleNamespace(**event.data), at)
    return phases.for_timeline(0, at)


def _explain(
    last: JournalEntry,
    ending: JournalEntry | None,
    received_at: float | None,
    preemptions: int,
    resumed: bool,
) -> str:
    if ending is not None:
        outcome = OUTCOME_KINDS[ending.event.kind].replace("_", " ").capitalize()
        took = ending.data.duration_s
        sentence = outcome + ("" if took is None else f" after {format_seconds(took)}")
        sentence += f" ({ending.data.reason})" if ending.data.reason else ""
    else:
        sentence = f"No outcome is recorded: its last event is {last.event.kind}"
        if received_at is not None and last.event.kind != "request_received":
            sentence += f", {format_seconds(last.event.time - received_at)} after receipt"
        if last.data.output_tokens is not None:
            sentence += f", at output token {last.data.output_tokens}"
    if preemptions:
        times = {1: "once", 2: "twice"}.get(preemptions, f"{preemptions} times")
        sentence += f"; preempted {times}{'' if resumed else ', and no event says for how long'}"
    return f"{sentence}."
