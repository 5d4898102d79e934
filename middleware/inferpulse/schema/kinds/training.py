"""Training jobs. Field names follow NVIDIA's OneLogger, so that its users' queries carry over."""

import msgspec

from inferpulse.schema.payload import Payload, kind


@kind("state", "training")
class OneLoggerInitialization(Payload):
    """Telemetry is up. Span: `application`."""

    world_size: int | None = None
    rank: int | None = None
    node_name: str | None = None
    session_tag: str | None = None


@kind("state", "training")
class UpdateTrainingTelemetryConfig(Payload):
    """The job's configuration became known or changed. Span: `application`."""

    global_batch_size: int | None = None
    log_every_n_train_iterations: int | None = None
    seq_length: int | None = None
    train_iterations_target: int | None = None
    train_samples_target: int | None = None


class IterationWindow(Payload):
    current_iteration: int | None = None
    num_iterations: int | None = None
    avg_iteration_time_sec: float | None = None
    min_iteration_time_sec: float | None = None
    max_iteration_time_sec: float | None = None
    total_iteration_time_sec: float | None = None
    values: dict[str, float | None] = msgspec.field(default_factory=dict)


@kind("state", "training")
class TrainingMetricsUpdate(IterationWindow):
    """The last N iterations, with the averages of the user's own `values`.
    `current_iteration` counts from zero. Span: `training_loop`."""

    samples_per_sec: float | None = None
    tokens_per_sec: float | None = None


@kind("state", "training")
class ValidationMetricsUpdate(IterationWindow):
    """A validation loop ended, or was asked to report. Span: `validation_loop`."""


@kind("state", "training")
class TestingMetricsUpdate(IterationWindow):
    """A testing loop ended, or was asked to report. Span: `testing_loop`."""


@kind("state", "training")
class SaveCheckpointSuccess(Payload):
    """A checkpoint is on disk; the `productive_` fields are the work that it preserves.
    Span: `checkpoint_save_sync`, or `training_loop` for an async save."""

    checkpoint_strategy: str | None = None
    current_iteration: int | None = None
    save_checkpoint_success_count: int | None = None
    productive_train_iterations: int | None = None
    productive_train_samples: int | None = None
    productive_train_iterations_sec: float | None = None


@kind("state", "training")
class SyncCheckpointMetricsUpdate(Payload):
    """Times of the job's sync saves so far. Span: `checkpoint_save_sync`."""

    save_checkpoint_sync_time_total_sec: float | None = None
    save_checkpoint_sync_time_min_sec: float | None = None
    save_checkpoint_sync_time_max_sec: float | None = None
