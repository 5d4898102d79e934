"""A timeline from a request's events, for when none was saved. It says only what they show."""

from typing import Any

from msgspec.structs import asdict

from inferpulse.events.catalogue import OUTCOME_KINDS
from inferpulse.requests.explanation import format_seconds
from inferpulse.requests.record import MAX_PHASES
from inferpulse_app.records.journal import Line
from inferpulse_app.records.shapes import MAX_SECONDS, Facts, Parsed, Timeline, parse

# The phase that an event begins for its sequence; `None` only ends the one before.
_BEGINS: dict[str, str | None] = {
    "request_admitted": None,
    "prompt_processing_started": "tokenize",
    "tokenization_completed": None,
    "tokenization_failed": None,
    "prefill_started": "prefill",
    "generation_started": "decode",
    # No event marks the end of a preemption, so what follows one cannot be divided.
    "cache_trim": "unknown",
    **dict.fromkeys(("prefill_completed", "prefill_cancelled", "prefill_failed")),
    **dict.fromkeys(
        f"generation_{end}" for end in ("completed", "cancelled", "timed_out", "failed")
    ),
}


def rebuild(lines: list[Line], *, with_phases: bool = True) -> Parsed[Timeline]:
    """`lines` are one request's, in order."""
    by_kind = {line.event.kind: line for line in lines}
    receipt = by_kind.get("request_received")
    ending = next((line for line in lines if line.event.kind in OUTCOME_KINDS), None)
    facts = asdict(Facts())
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
    origin = lines[0].event.time if received_at is None else received_at
    preemptions = sum(line.event.kind == "cache_trim" for line in lines)
    timeline = {
        "id": lines[0].event.request_id,
        **facts,
        "response_id": None,
        "received_at": received_at,
        "outcome": ending and OUTCOME_KINDS[ending.event.kind],
        "preemptions": preemptions or None,
        "phases": _phases(lines, origin, ended=ending is not None) if with_phases else [],
        "explanation": _explain(lines[-1], ending, received_at, preemptions),
        "rebuilt": True,
    }
    return parse(timeline, Timeline)


def _prompt_size(lines: list[Line]) -> dict[str, int | None]:
    tokenized = [line.data for line in lines if line.event.kind == "tokenization_completed"]
    prefills = [line.data for line in lines if line.event.kind == "prefill_started"]
    # With several, the events do not say which of them share a prompt.
    sizes = [group[0].prompt_tokens for group in (tokenized, prefills) if len(group) == 1]
    return {
        "input_tokens": next((size for size in sizes if size is not None), None),
        "cached_tokens": prefills[0].cached_tokens if len(prefills) == 1 else None,
    }


def _phases(lines: list[Line], origin: float, *, ended: bool) -> list[dict[str, Any]]:
    phases: list[dict[str, Any]] = []
    current: dict[int | None, dict[str, Any]] = {}
    for event, data, _, raw in lines:
        at = min(max(event.time - origin, 0), MAX_SECONDS)
        for phase in current.values():
            phase["duration_s"] = max(at - phase["start_s"], 0)
        if event.kind == "request_queued" and not data.preempted:
            # It is a queue alone only if the start of prefill is seen.
            name: str | None = "admission" if data.queue == "admission" else "wait"
        elif event.kind == "request_execution_started" and raw.get("source") == "wire":
            name = "wait"
        elif event.kind in _BEGINS:
            name = _BEGINS[event.kind]
        else:
            continue
        if before := current.get(data.index):
            if before["name"] == name:
                continue
            del current[data.index]
            before["open"] = False
            if (before["name"], name) == ("wait", "prefill"):
                before["name"] = "queue"
        if name is not None and len(phases) < MAX_PHASES:
            times = {"start_s": at, "duration_s": 0, "open": not ended}
            current[data.index] = {"name": name, "index": data.index, **times}
            phases.append(current[data.index])
    return phases


def _explain(last: Line, ending: Line | None, received_at: float | None, preemptions: int) -> str:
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
        sentence += f"; preempted {times}, and no event says for how long"
    return f"{sentence}."
