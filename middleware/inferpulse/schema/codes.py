"""The closed lists of codes that events, timelines and metric labels use."""

from typing import Literal, get_args

Source = Literal[
    "wire", "engine", "tracker", "node", "nvml", "host", "bus", "export", "training", "hook"
]
Delivery = Literal["terminal", "state", "progress", "diagnostic"]
Operation = Literal["chat", "text_completion", "embeddings", "other"]

Outcome = Literal["completed", "failed", "cancelled", "timed_out", "rejected"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)

FinishReason = Literal["stop", "length", "tool_calls", "content_filter", "other"]
StopCondition = Literal["end_of_sequence", "stop_string", "stop_token", "tool_call"]
FailReason = Literal[
    "server_error",
    "exception",
    "error_frame",
    "stream_incomplete",
    "no_response",
    "engine_abort",
    "engine_error",
    "engine_dead",
    "out_of_memory",
    "worker_died",
]
CancelReason = Literal["client_disconnected", "server_cancelled", "work_cancelled", "aborted"]
TimeoutReason = Literal[
    "upload_timeout", "queue_timeout", "first_token_timeout", "request_timeout", "drain_timeout"
]
RejectReason = Literal[
    "bad_request",
    "unauthorized",
    "not_found",
    "redirected",
    "context_length",
    "overloaded",
    "kv_pressure",
    "draining",
    "unavailable",
]
Reason = FinishReason | FailReason | CancelReason | TimeoutReason | RejectReason

Unparsed = Literal["compressed", "too_large", "malformed", "unknown_format", "internal_error"]
Violation = Literal["out_of_order", "after_finish", "bad_value"]

Status = Literal["starting", "accepting", "degraded", "draining", "unavailable", "stopped"]
Condition = Literal[
    "starting",
    "engine_dead",
    "device_lost",
    "device_needs_reset",
    "device_context_lost",
    "engine_stalled",
    "engine_faulted",
    "engine_asleep",
    "check_failed",
    "streams_stalled",
    "failure_streak",
    "device_degraded",
    "out_of_memory",
    "draining",
    "stopped",
]
# The other three are stages in the life of one process, and say nothing of its health.
FAULT_CONDITIONS: tuple[Condition, ...] = tuple(
    name for name in get_args(Condition) if name not in ("starting", "draining", "stopped")
)
Resource = Literal["requests", "batch_slots", "kv_cache"]
PressureLevel = Literal["normal", "high", "saturated"]

Cause = Literal["out_of_memory", "device_error", "exception", "unknown"]
MemoryPool = Literal["device", "kv_cache", "host"]
DeviceReason = Literal[
    "hardware_slowdown",
    "ecc_errors",
    "row_remap_pending",
    "row_remap_failed",
    "driver_silent",
    "no_readings",
    "recovery_action",
    "reset_required",
    "xid",
]
# Why a request lost time.
DelayCause = Literal[
    "other_prefill",
    "batch_full",
    "kv_full",
    "admission",
    "preempted",
    "engine_pause",
    "server_busy",
    "gpu_throttled",
    "slow_client",
    "cache_evicted",
    "unexplained",
]
