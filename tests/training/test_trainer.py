import pytest
import torch
import transformers

from inferpulse import Config
from inferpulse.testing import capture_events
from inferpulse.training import Job
from inferpulse.training.huggingface import JobCallback


def test_a_real_trainer_run_gives_all_seven_kinds_with_correct_windows(collector, tmp_path):
    tiny = transformers.GPT2Config(
        vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (48, 8))]
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=8,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=3,
        per_device_eval_batch_size=4,
        logging_steps=2,
        eval_strategy="steps",
        eval_steps=4,
        save_steps=4,
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
    )
    job = Job(log_every_n_train_iterations=4, config=Config(strict=True, export=collector.export()))
    on_disk = []
    job.pulse.subscribe(
        lambda event: on_disk.append(
            (tmp_path / f"checkpoint-{event.data['current_iteration'] + 1}").is_dir()
        ),
        "save_checkpoint_success",
    )
    with capture_events(job.pulse) as events, job:
        model = transformers.GPT2LMHeadModel(tiny)
        trainer = transformers.Trainer(
            model,
            arguments,
            train_dataset=rows,
            eval_dataset=rows[:12],
            callbacks=[JobCallback(job)],
        )
        trainer.train()
        predicted = trainer.predict(rows[:20])

    def data(kind):
        return [event.data for event in events.of(kind)]

    assert len({event.kind for event in events if event.family == "training"}) == 7
    assert events.of(
        "update_training_telemetry_config", global_batch_size=6, train_iterations_target=8
    )
    history = trainer.state.log_history
    losses = [entry["loss"] for entry in history if "loss" in entry]
    windows = data("training_metrics_update")
    assert [(w["current_iteration"], w["num_iterations"]) for w in windows] == [(3, 4), (7, 4)]
    assert [w["values"]["loss"] for w in windows] == pytest.approx(
        [sum(losses[:2]) / 2, sum(losses[2:]) / 2]
    )
    validations = [
        (v["current_iteration"], v["num_iterations"], v["values"]["eval_loss"])
        for v in data("validation_metrics_update")
    ]
    assert validations == [
        (entry["step"] - 1, 3, entry["eval_loss"]) for entry in history if "eval_loss" in entry
    ]
    (tested,) = data("testing_metrics_update")
    assert (tested["num_iterations"], tested["values"]["test_loss"]) == (
        5,
        predicted.metrics["test_loss"],
    )
    assert (
        [save["productive_train_samples"] for save in data("save_checkpoint_success")],
        on_disk,
    ) == ([24, 48], [True] * 2)
    (loop,) = collector.spans("training_loop")
    inside = collector.spans("validation_loop") + collector.spans("checkpoint_save_sync")
    assert [span.parent for span in inside] == [loop.id] * 4
    parts = [span.seconds for span in inside] + [w["total_iteration_time_sec"] for w in windows]
    assert min(parts) > 0
    assert sum(parts) <= loop.seconds
