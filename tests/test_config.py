import subprocess
import sys

import pytest

from inferpulse import Config, ConfigError
from tests.support.waiting import wait_until


@pytest.mark.parametrize(
    ("variable", "typed", "expected"),
    [
        ("INFERPULSE_STALL_TIMEOUT", "90", 90),
        ("INFERPULSE_STALL_TIMEOUT", " 500ms\r", 0.5),
        ("INFERPULSE_STALL_TIMEOUT", '"2 M"', 120),
        ("inferpulse_stall_timeout", "1.5s", 1.5),
        ("INFERPULSE_STALL_TIMEOUT", "", 60),
        ("INFERPULSE_STALL_TIMEOUT", "''", 60),
        ("INFERPULSE_QUEUE_TIMEOUT", "None", None),
        ("INFERPULSE_MAX_CONCURRENT", " '8' ", 8),
        ("INFERPULSE_MAX_KV_USAGE", "95%", 0.95),
        ("INFERPULSE_STRICT", "Yes", True),
        ("INFERPULSE_HANDLE_SIGNALS", "FALSE", "off"),
        ("INFERPULSE_INFERENCE_PATHS", "/a/, /b", ("/a", "/b")),
        ("INFERPULSE_INFERENCE_PATHS", '["/a", "/b"]', ("/a", "/b")),
        ("INFERPULSE_UNREADY_ON", "Failure-Streak", ("failure_streak",)),
    ],
)
def test_values_are_read_as_people_type_them(monkeypatch, variable, typed, expected):
    monkeypatch.setenv(variable, typed)
    assert getattr(Config(), variable.lower().removeprefix("inferpulse_")) == expected


def test_an_argument_wins_even_when_it_is_none(monkeypatch):
    monkeypatch.setenv("INFERPULSE_MAX_CONCURRENT", "8")
    assert Config(max_concurrent=2).max_concurrent == 2
    assert Config(max_concurrent=None).max_concurrent is None


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"stall_timeout": "soon"}, "'soon' for stall_timeout: expected seconds, or .* 500ms"),
        ({"stall_timeout": 0}, "above zero"),
        ({"drain_timeout": -1}, "drain_timeout"),
        ({"drain_timeout": float("nan")}, "drain_timeout"),
        ({"max_concurrent": 0}, "max_concurrent: expected a whole number of 1 or more, or none"),
        ({"max_concurrent": True}, "max_concurrent"),
        ({"max_queue": "1,000"}, "max_queue"),
        ({"max_kv_usage": 90}, "percentage such as 90%"),
        ({"restart_on": "draining"}, "restart_on: expected one of engine_dead"),
        ({"inference_paths": "predict"}, "starts with /"),
        ({"metrics_path": "/health"}, "must differ"),
        ({"max_concurent": 2}, "Unknown setting 'max_concurent'. Did you mean max_concurrent"),
    ],
)
def test_a_bad_value_names_the_setting_and_what_is_allowed(values, message):
    with pytest.raises(ConfigError, match=message):
        Config(**values)


def test_a_bad_variable_is_named_as_a_variable(monkeypatch):
    monkeypatch.setenv("INFERPULSE_DRAIN_NOTICE", "5 weeks")
    with pytest.raises(ConfigError, match="'5 weeks' for INFERPULSE_DRAIN_NOTICE"):
        Config()


def test_the_token_is_never_shown():
    assert "hunter2" not in repr(Config(admin_token="hunter2"))
    with pytest.raises(ConfigError, match="admin_token") as caught:
        Config(admin_token="hunter2 hunter2")
    assert "hunter2" not in str(caught.value)


def test_an_unknown_variable_warns_with_the_nearest_match_but_not_one_from_kubernetes(
    monkeypatch, serve, caplog
):
    monkeypatch.setenv("INFERPULSE_MAX_CONCURENT", "8")
    monkeypatch.setenv("INFERPULSE_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("INFERPULSE_PORT", "tcp://127.0.0.1:80")
    (warning,) = serve().state()["node"]["warnings"].values()
    assert warning.endswith("Did you mean INFERPULSE_MAX_CONCURRENT?")
    wait_until(lambda: warning in caplog.text)


def test_importing_and_wrapping_load_no_engine_and_start_nothing():
    script = """
import sys, threading, inferpulse
inferpulse.Middleware(None).pulse.subscribe(print)
assert not {"vllm", "torch"} & set(sys.modules)
assert threading.active_count() == 1
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
