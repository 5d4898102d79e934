"""A request's latency targets, and whether it met them."""

from typing import TYPE_CHECKING, Literal, get_args

from inferpulse.companion.analysis.requests.costs import Costs
from inferpulse.schema.codes import DelayCause
from inferpulse.schema.fault import classify_failure

if TYPE_CHECKING:
    from inferpulse.companion.analysis.requests.record import Record

# What a request that was owed an answer did not get.
Miss = Literal["first_token", "token_time", "answer"]
MISS_CAUSES: tuple[str, ...] = (
    *get_args(DelayCause),
    "prompt_changed",
    "own_work",
    "refused",
    "failed",
)
CALLERS_OWN = (
    *("bad_request", "unauthorized", "not_found", "redirected", "context_length"),
    # An abort that only the engine saw may have been a stop string.
    *("upload_timeout", "aborted"),
)


def judge(record: "Record", token_time_s: float | None) -> tuple[bool | None, Miss | None]:
    """Of a request that has ended and has a target. `None` leaves it out of the attainment."""
    if record.reason in CALLERS_OWN or (record.outcome == "failed" and _is_callers_fault(record)):
        return None, None
    if record.outcome not in ("completed", "cancelled"):
        return False, "answer"
    first_target, token_target = record.targets
    # Where no first token can be seen, the caller has it with the whole answer.
    first_s = record.duration(0) if record.ttft_s is None else record.ttft_s
    if record.reason == "client_disconnected" and record.answered_at is not None:
        first_s = min(first_s, record.answered_at - record.received_at)
    if first_target is not None and first_s > first_target:
        return False, "first_token"
    if token_target is not None and (_time_per_output(record, token_time_s) or 0) > token_target:
        return False, "token_time"
    return (True if record.outcome == "completed" else None), None


def cause_of_miss(record: "Record", costs: Costs | None = None) -> str | None:
    """Its largest delay, a change in its prompt, `own_work`, or else why it got no answer."""
    if record.miss is None:
        return None
    if record.outcome == "rejected":
        return "refused"
    if record.outcome in ("failed", None):
        return "failed"
    delays = (costs or record.costs).delays
    if record.miss == "first_token":  # what began later cannot have held that up
        delays = tuple(d for d in delays if record.ttft_s is None or d.start_s < record.ttft_s)
        # It must have made the difference, or else taken most of the time.
        first_s = record.ttft_s or record.duration(0)
        enough_s = min(first_s - (record.targets[0] or 0), first_s / 2)
        if record.changed_s >= max(enough_s, delays[0].seconds if delays else 0, 1e-9):
            return "prompt_changed"
    return delays[0].cause if delays else "own_work"


def _is_callers_fault(record: "Record") -> bool:
    status, stated = record.http.status_code, record.response.fault
    return classify_failure(record.reason, status, stated, record.error_type) == "caller"


def _time_per_output(record: "Record", token_time_s: float | None) -> float | None:
    """With no count of tokens, a chunk stands for one. A caller who left during a pause had
    waited that long for the next."""
    if (output := record.output_times()) is None:
        return token_time_s
    if token_time_s is None and output.outputs > 1:
        token_time_s = (output.last_at - output.first_at) / (output.outputs - 1)
    if record.silent_since() is None or record.ended_at is None:
        return token_time_s
    return max(token_time_s or 0, (record.ended_at - output.first_at) / output.outputs)
