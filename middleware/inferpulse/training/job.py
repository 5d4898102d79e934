"""`Job`: the context managers that a training script is written with."""

import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from types import TracebackType
from typing import Self, SupportsFloat

from msgspec.structs import replace

from inferpulse.common.clock import Clock
from inferpulse.config import Config
from inferpulse.parsing.values import whole_number
from inferpulse.pulse import Pulse
from inferpulse.schema.kinds import training
from inferpulse.schema.text import clean_text
from inferpulse.training.telemetry import OpenSpan, Telemetry
from inferpulse.training.window import Window

MAX_VALUE_NAMES = 64
_EVALUATION_EVENTS = {
    "validation": training.ValidationMetricsUpdate,
    "testing": training.TestingMetricsUpdate,
}


@dataclass
class _Loop:
    name: str
    report_every: int | None
    window: Window = field(default_factory=Window)
    reported: bool = False


class Checkpoint:
    """What `checkpoint_save` yields."""

    def __init__(self, report: Callable[[], None]) -> None:
        self._report = report
        self._once = threading.Lock()

    def succeeded(self) -> None:
        """Say that an async save is on disk, from any thread. Further calls do nothing."""
        if self._once.acquire(blocking=False):
            self._report()


class Job:
    """One process of a training run. Only rank 0 reports, unless `all_ranks` is set; `rank` and
    `world_size` default to the launcher's variables. Use it from one thread."""

    def __init__(
        self,
        global_batch_size: int | None = None,
        log_every_n_train_iterations: int = 50,
        *,
        seq_length: int | None = None,
        train_iterations_target: int | None = None,
        train_samples_target: int | None = None,
        session_tag: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        all_ranks: bool = False,
        config: Config | None = None,
        clock: Clock | None = None,
    ) -> None:
        self.pulse = Pulse(config, clock=clock)
        self._identity = training.OneLoggerInitialization(
            _from_launcher("world_size", world_size, "SLURM_NTASKS", 1),
            _from_launcher("rank", rank, "SLURM_PROCID", 0),
            socket.gethostname(),
            clean_text(session_tag),
        )
        self._reports = all_ranks or self._identity.rank == 0
        self._settings = training.UpdateTrainingTelemetryConfig()
        self._active: Telemetry | None = None
        self._training = _Loop("training", None)
        self._loops: list[_Loop] = []
        self._samples: int | None = 0
        self._training_s = 0.0
        self._saves = 0
        self._saves_lock = threading.Lock()
        self._sync_saves = Window()
        self.configure(
            global_batch_size=global_batch_size,
            log_every_n_train_iterations=log_every_n_train_iterations,
            seq_length=seq_length,
            train_iterations_target=train_iterations_target,
            train_samples_target=train_samples_target,
        )

    def __enter__(self) -> Self:
        if self._active is not None:
            raise RuntimeError("This Job is already running.")
        self._active = telemetry = Telemetry(self.pulse, reports=self._reports)
        self._application = telemetry.begin("application", rank=self._identity.rank)
        telemetry.emit(self._identity, "application")
        if self._settings.global_batch_size is not None:
            telemetry.emit(self._settings, "application")
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        telemetry, self._active, self._loops = self._telemetry, None, []
        telemetry.end(self._application, error)
        telemetry.close()

    def configure(self, **settings: int | None) -> None:
        """Set or change the constructor's batch size, logging interval, length or targets."""
        known = self._settings.__struct_fields__
        if unknown := sorted(settings.keys() - known):
            raise TypeError(f"Unknown setting {unknown[0]!r}; the settings are {', '.join(known)}.")
        given = {
            name: _count(name, value, 1) for name, value in settings.items() if value is not None
        }
        before, self._settings = self._settings, replace(self._settings, **given)
        if self._active is not None and self._settings != before:
            self._active.emit(self._settings, "application")

    @contextmanager
    def training_loop(self, start_iteration: int | None = None) -> Iterator[None]:
        """Counting goes on from an earlier loop, or from `start_iteration` on a resumed run."""
        telemetry = self._telemetry
        if start_iteration is not None and start_iteration != telemetry.iterations:
            telemetry.iterations = _count("start_iteration", start_iteration, 0)
            # The batch size of the earlier run is not known.
            self._samples = None if start_iteration else 0
            self._training.window = Window()
        with self._loop(self._training, train_iterations_start=telemetry.iterations):
            yield

    def validation_loop(
        self, log_every_n_iterations: int | None = None
    ) -> AbstractContextManager[None]:
        """Reports at its end, and also every so many iterations if asked."""
        return self._evaluation("validation", log_every_n_iterations)

    def testing_loop(
        self, log_every_n_iterations: int | None = None
    ) -> AbstractContextManager[None]:
        """As `validation_loop`."""
        return self._evaluation("testing", log_every_n_iterations)

    @contextmanager
    def iteration(self) -> Iterator[None]:
        """One iteration of the innermost loop. One that raises is not counted."""
        loop, began = self._innermost("iteration"), self._now()
        try:
            yield
        except Exception as error:
            self._telemetry.runtime.failures.job_raised(error)
            raise
        self._count_iteration(loop, self._now() - began)
        self._report_if_due(loop)

    def log(self, **values: SupportsFloat) -> None:
        """Add your own values, such as the loss, to the innermost loop's next report. Call it
        inside the iteration. Passing a GPU tensor waits for the GPU."""
        loop, telemetry = self._innermost("log"), self._telemetry
        for name, value in values.items():
            key = loop.name, clean_text(name) or "_"
            if key not in telemetry.last_values and len(telemetry.last_values) >= MAX_VALUE_NAMES:
                message = f"only {MAX_VALUE_NAMES} value names are kept, and others are left out"
                telemetry.runtime.notices.warn("value_names", message, "export")
                continue
            try:
                telemetry.last_values[key] = float(
                    value.detach() if hasattr(value, "detach") else value
                )
            except (TypeError, ValueError, RuntimeError):
                raise TypeError(f"{name} must be one number, not {type(value).__name__}.") from None
            loop.window.add_value(key[1], telemetry.last_values[key])
        telemetry.add_samples(len(values))

    def checkpoint_save(self, *, asynchronous: bool = False) -> AbstractContextManager[Checkpoint]:
        """A sync save succeeds when the block ends. For an async one the block only schedules
        it: call `succeeded()` on what it yields once the checkpoint is on disk."""
        return self._checkpoint(asynchronous, None)

    @property
    def _telemetry(self) -> Telemetry:
        if self._active is None:
            raise RuntimeError("The Job is not running: use `with Job(...) as job:`.")
        return self._active

    def _now(self) -> float:
        return self._telemetry.runtime.clock.monotonic()

    def _innermost(self, caller: str) -> _Loop:
        if not self._loops:
            raise RuntimeError(f"{caller}() belongs inside a training, validation or testing loop.")
        return self._loops[-1]

    @contextmanager
    def _span(self, name: str, at: float | None, **attributes: object) -> Iterator[OpenSpan]:
        telemetry = self._telemetry
        span = telemetry.begin(name, at, **attributes)
        try:
            yield span
        except BaseException as error:
            telemetry.end(span, error)
            raise
        telemetry.end(span)

    @contextmanager
    def _loop(self, loop: _Loop, at: float | None = None, **attributes: object) -> Iterator[None]:
        with self._span(f"{loop.name}_loop", at, **attributes):
            loops = self._loops
            loops.append(loop)
            try:
                yield
            finally:
                loops.pop()

    @contextmanager
    def _evaluation(self, name: str, every: int | None, at: float | None = None) -> Iterator[None]:
        loop = _Loop(name, every and _count("log_every_n_iterations", every, 1))
        with self._loop(loop, at):
            yield
            if not (loop.reported and loop.window.empty):
                self._report(loop)

    @contextmanager
    def _checkpoint(self, asynchronous: bool, at: float | None) -> Iterator[Checkpoint]:
        telemetry, strategy = self._telemetry, "async" if asynchronous else "sync"
        began, name = self._now() if at is None else at, f"checkpoint_save_{strategy}"
        # What it preserves is the work done by now, however much later it reaches the disk.
        success = training.SaveCheckpointSuccess(
            strategy,
            self._current_iteration(),
            None,
            telemetry.iterations,
            self._samples,
            self._training_s,
        )

        def report() -> None:
            with self._saves_lock:
                self._saves += 1
                counted = replace(success, save_checkpoint_success_count=self._saves)
                telemetry.emit(
                    counted, *(("training_loop", "application") if asynchronous else (name,))
                )

        checkpoint = Checkpoint(report)
        with self._span(
            name, began, checkpoint_strategy=strategy, current_iteration=success.current_iteration
        ):
            yield checkpoint
            if not asynchronous:
                checkpoint.succeeded()
                self._sync_saves.add_iteration(self._now() - began)
                times = self._sync_saves.summary()
                totals = (times[f"{which}_iteration_time_sec"] for which in ("total", "min", "max"))
                telemetry.emit(training.SyncCheckpointMetricsUpdate(*totals), name)

    def _current_iteration(self) -> int | None:
        return self._telemetry.iterations - 1 if self._telemetry.iterations else None

    def _count_iteration(self, loop: _Loop, seconds: float) -> None:
        batch = self._settings.global_batch_size
        loop.window.add_iteration(seconds, batch)
        if loop is self._training:
            self._telemetry.iterations += 1
            self._training_s += seconds
            self._samples = (
                None if batch is None or self._samples is None else self._samples + batch
            )

    def _report_if_due(self, loop: _Loop) -> None:
        done, every = loop.window.count, loop.report_every
        if loop is self._training:
            done, every = self._telemetry.iterations, self._settings.log_every_n_train_iterations
        if loop.window.count and every and done % every == 0:
            self._report(loop)
        self._telemetry.add_samples(0)

    def _report(self, loop: _Loop) -> None:
        window, loop.window, loop.reported = loop.window, Window(), True
        fields = {"current_iteration": self._current_iteration(), **window.summary()}
        if loop is not self._training:
            self._telemetry.emit(_EVALUATION_EVENTS[loop.name](**fields), f"{loop.name}_loop")
            return
        rate = window.samples / window.total_s if window.samples and window.total_s else None
        length = self._settings.seq_length
        fields |= {
            "samples_per_sec": rate,
            "tokens_per_sec": rate * length if rate and length else None,
        }
        self._telemetry.emit(training.TrainingMetricsUpdate(**fields), "training_loop")


def _count(name: str, value: object, lowest: int) -> int:
    try:
        return whole_number(lowest)(value)
    except ValueError as error:
        raise ValueError(f"Bad value {value!r} for {name}: expected {error}.") from None


def _from_launcher(name: str, given: int | None, slurm_name: str, lowest: int) -> int:
    found = os.environ.get(name.upper(), "").strip() or os.environ.get(slurm_name, "").strip()
    if given is None and found.startswith("-"):  # some launchers write -1 for "not distributed"
        return lowest
    return _count(name, (found or lowest) if given is None else given, lowest)
