import asyncio
import threading

import pytest

import inferpulse
from inferpulse import Config, ExportConfig
from inferpulse.companion.export.otlp.sender import Sender
from inferpulse.companion.store.incident_files import read_incident
from inferpulse.testing import capture_events
from tests.support.fake_nvml import uuid
from tests.support.waiting import wait_until


def job_with(clock=None, export=None, **options):
    config = Config(strict=True, export=export or ExportConfig(console=False))
    return inferpulse.training.Job(config=config, clock=clock, **options)


def iterate(job, clock, *durations):
    for seconds in durations:
        with job.iteration():
            clock.advance(seconds)
            job.log(loss=seconds * 10)


def test_each_window_covers_only_its_own_iterations(clock):
    job = job_with(clock, global_batch_size=8, log_every_n_train_iterations=2, seq_length=100)
    with capture_events(job.pulse) as events, job, job.training_loop():
        iterate(job, clock, 1, 3, 5)
        with job.validation_loop():
            iterate(job, clock, 100)
        job.configure(global_batch_size=16)
        iterate(job, clock, 7, 9)
    first, second = (event.data for event in events.of("training_metrics_update"))
    assert first == {
        "current_iteration": 1,
        "num_iterations": 2,
        "avg_iteration_time_sec": 2,
        "min_iteration_time_sec": 1,
        "max_iteration_time_sec": 3,
        "total_iteration_time_sec": 4,
        "values": {"loss": 20},
        "samples_per_sec": 4,
        "tokens_per_sec": 400,
    }
    assert (second["min_iteration_time_sec"], second["values"], second["samples_per_sec"]) == (
        5,
        {"loss": 60},
        2,
    )
    assert events.of("validation_metrics_update", current_iteration=2, values={"loss": 1000})
    assert [e.data["global_batch_size"] for e in events.of("update_training_telemetry_config")] == [
        8,
        16,
    ]
    assert not [event for event in events if event.family == "node"]


def test_an_evaluation_reports_more_often_on_request(clock):
    job = job_with(clock)
    with capture_events(job.pulse) as events, job:
        for count in (4, 3):
            with job.testing_loop(log_every_n_iterations=2):
                iterate(job, clock, *[1] * count)
    assert [event.data["num_iterations"] for event in events.of("testing_metrics_update")] == [
        2,
        2,
        2,
        1,
    ]


def test_each_event_is_on_its_span_and_an_async_save_counts_when_it_lands(collector, clock):
    with job_with(
        clock, collector.export(), global_batch_size=8, log_every_n_train_iterations=2
    ) as job:
        with job.training_loop():
            iterate(job, clock, 1, 1)
            with job.checkpoint_save(asynchronous=True) as pending:
                pass
            iterate(job, clock, 1)
            saver = threading.Thread(target=lambda: (pending.succeeded(), pending.succeeded()))
            saver.start()
            saver.join()
            for seconds in (2, 6):
                with job.checkpoint_save():
                    clock.advance(seconds)
            with pytest.raises(OSError, match="secret"), job.checkpoint_save():
                raise OSError("a secret path")
            with job.validation_loop():
                pass
        with job.testing_loop():
            pass
    spans = collector.spans()
    assert [(span.name, [name for name, _ in span.events]) for span in spans] == [
        ("checkpoint_save_async", []),
        *[("checkpoint_save_sync", ["save_checkpoint_success", "sync_checkpoint_metrics_update"])]
        * 2,
        ("checkpoint_save_sync", []),
        ("validation_loop", ["validation_metrics_update"]),
        ("training_loop", ["training_metrics_update", "save_checkpoint_success"]),
        ("testing_loop", ["testing_metrics_update"]),
        ("application", ["one_logger_initialization", "update_training_telemetry_config"]),
    ]
    landed, times = spans[5].events[1][1], spans[2].events[1][1]
    preserved = [
        landed[f"productive_train_{what}"] for what in ("iterations", "samples", "iterations_sec")
    ]
    assert (landed["checkpoint_strategy"], landed["save_checkpoint_success_count"], preserved) == (
        "async",
        1,
        [2, 16, 2],
    )
    assert list(times.values()) == [8, 2, 6]
    assert (spans[3].attributes["error.type"], spans[4].parent, spans[5].parent) == (
        "OSError",
        spans[5].id,
        spans[7].id,
    )
    assert "secret" not in repr(collector.received)
    assert (
        collector.latest_metrics()["inferpulse.training.iterations"].sum.data_points[0].as_int == 3
    )
    assert "inferpulse.node_status" not in collector.latest_metrics()


def test_a_resumed_run_keeps_its_windows_in_step_and_does_not_guess_earlier_samples(clock):
    job = job_with(clock, global_batch_size=8, log_every_n_train_iterations=5)
    with capture_events(job.pulse) as events, job, job.training_loop(start_iteration=103):
        iterate(job, clock, 1, 1, 1)
        with job.checkpoint_save():
            pass
    assert events.of("training_metrics_update", current_iteration=104, num_iterations=2)
    assert events.of(
        "save_checkpoint_success", productive_train_iterations=106, productive_train_samples=None
    )


def test_another_rank_is_quiet_but_watches_its_own_gpu_and_records_its_oom(
    fake_driver, monkeypatch, tmp_path
):
    for name, value in {"RANK": "5", "LOCAL_RANK": "1", "WORLD_SIZE": "8"}.items():
        monkeypatch.setenv(name, value)
    job = inferpulse.training.Job(32, config=Config(strict=True, state_dir=tmp_path))

    def train():
        with job, job.training_loop(), job.iteration():
            events.wait_for("device_ready")
            raise RuntimeError("CUDA out of memory. Tried to allocate 20.00 MiB")

    with capture_events(job.pulse) as events, pytest.raises(RuntimeError, match="CUDA"):
        train()
    assert "training" not in {event.family for event in events}
    assert [event.data["device"] for event in events.of("out_of_memory_condition")] == [uuid(1)]
    assert read_incident(next(tmp_path.glob("incidents/*.json")))["cause"] == "out_of_memory"
    loud = job_with(all_ranks=True)
    with capture_events(loud.pulse) as events, loud:
        assert events.of("one_logger_initialization", rank=5, world_size=8)


@pytest.mark.parametrize(
    ("async_export", "on_loop", "on_caller"),
    [(True, False, False), (False, False, True), (False, True, False)],
)
def test_logged_values_force_a_flush_on_the_right_thread(
    collector, monkeypatch, async_export, on_loop, on_caller
):
    threads, export = set(), Sender._export
    monkeypatch.setattr(
        Sender, "_export", lambda *args: threads.add(threading.get_ident()) or export(*args)
    )
    settings = collector.export(export_interval="1h", max_batch_size=3, async_export=async_export)

    def train():
        with job_with(export=settings) as job, job.training_loop():
            job.log(a=1, b=2)
            assert not collector.attempts
            job.log(a=3)
            assert bool(collector.attempts) or not on_caller
            values = wait_until(collector.latest_metrics)["inferpulse.training.value"]
            assert [point.as_double for point in values.gauge.data_points] == [3, 2]

    async def train_on_loop():
        train()

    asyncio.run(train_on_loop()) if on_loop else train()
    assert (threading.get_ident() in threads) == on_caller


def test_misuse_names_the_cause_and_a_diverged_loss_is_null():
    with pytest.raises(ValueError, match="0 for log_every_n_train_iterations"):
        job_with(log_every_n_train_iterations=0)
    job = job_with(log_every_n_train_iterations=1)
    with pytest.raises(RuntimeError, match="not running"), job.training_loop():
        pass
    with capture_events(job.pulse) as events, job:
        with pytest.raises(RuntimeError, match="belongs inside"):
            job.log(loss=1)
        with job.training_loop(), job.iteration():
            with pytest.raises(TypeError, match="loss must be one number, not list"):
                job.log(loss=[1, 2])
            job.log(loss=float("nan"))
    assert events.of("training_metrics_update", values={"loss": None}, samples_per_sec=None)
