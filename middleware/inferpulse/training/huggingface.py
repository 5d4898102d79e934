"""A callback that reports a Hugging Face `Trainer` to a `Job`. Needs the `training` extra.

The Trainer says when an evaluation or a save has ended, but not when it began, so those are dated
back: to the evaluation's own runtime, and for a save to the callback before it.
"""

import itertools
from contextlib import ExitStack
from typing import Any

from transformers import TrainerCallback

from inferpulse.training.job import Job

__all__ = ["JobCallback"]


class JobCallback(TrainerCallback):  # type: ignore[misc]
    """Use it inside `with Job(...) as job`, so that an OOM is recorded and exports are flushed."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._training = ExitStack()
        self._last_event_at = 0.0
        self._batches_ended_at: list[float] = []

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._training.close()  # left open if an earlier `train()` raised
        per_step = (
            state.train_batch_size or args.train_batch_size
        ) * args.gradient_accumulation_steps
        self._job.configure(
            global_batch_size=per_step * args.world_size,
            train_iterations_target=state.max_steps or None,
        )
        self._training.enter_context(self._job.training_loop(state.global_step))

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._last_event_at = self._job._now()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        began, self._last_event_at = self._last_event_at, self._job._now()
        self._job._count_iteration(self._job._training, self._last_event_at - began)
        # This step's loss is logged next, and belongs in this step's window.
        if not control.should_log:
            self._job._report_if_due(self._job._training)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if self._job._loops and "loss" in (logs or {}):
            self._job.log(**_numbers(logs))
            self._job._report_if_due(self._job._training)
        self._last_event_at = self._job._now()

    def on_prediction_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._batches_ended_at.append(self._job._now())

    def on_evaluate(
        self, args: Any, state: Any, control: Any, metrics: Any = None, **kwargs: Any
    ) -> None:
        self._report_evaluation("validation", metrics or {})

    def on_predict(
        self, args: Any, state: Any, control: Any, metrics: Any = None, **kwargs: Any
    ) -> None:
        self._report_evaluation("testing", metrics or {})

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._last_event_at = self._job._now()

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        with self._job._checkpoint(False, self._last_event_at):
            pass

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._training.close()

    def _report_evaluation(self, name: str, metrics: dict[str, Any]) -> None:
        job, ends, self._batches_ended_at = self._job, self._batches_ended_at, []
        runtime = next((value for key, value in metrics.items() if key.endswith("_runtime")), 0.0)
        began = min([job._now() - runtime, *ends[:1]])
        with job._evaluation(name, None, began):
            for start, end in itertools.pairwise([began, *ends]):
                job._count_iteration(job._loops[-1], end - start)
            job.log(**_numbers(metrics))
        self._last_event_at = job._now()


def _numbers(values: dict[str, Any]) -> dict[str, float]:
    return {name: value for name, value in values.items() if isinstance(value, int | float)}
