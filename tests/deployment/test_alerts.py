"""Each alert under `promtool test rules`, on series with a sample a minute."""

import json

import pytest

from tests.deployment.programs import ALERTS, alert_rules, run


def series(name, **labels):
    pairs = {"job": "inferpulse", "instance": "a:8000", **labels}
    return name + "{" + ",".join(f'{key}="{value}"' for key, value in pairs.items()) + "}"


def condition(name, **labels):
    return series("inferpulse_node_condition", condition=name, **labels)


def ended(outcome, reason, **labels):
    return series("inferpulse_requests_total", outcome=outcome, reason=reason, **labels)


def incident(cause):
    return series("inferpulse_last_incident_timestamp_seconds", cause=cause)


def device(state, **labels):
    return series("hw_status", hw_id="GPU-0", hw_state=state, **labels)


def first_tokens(fast, slow):
    """So many a minute within 5 s, and so many over 10 s."""
    name = "gen_ai_server_time_to_first_token_seconds_bucket"
    counts = {"5.0": fast, "10.0": fast, "+Inf": fast + slow}
    return {series(name, le=bound): f"0+{count}x30" for bound, count in counts.items()}


OOM = ended("failed", "out_of_memory")
GOOD, BAD = ended("completed", "stop"), ended("failed", "server_error")
REFUSED, LEFT = ended("rejected", "bad_request"), ended("cancelled", "client_disconnected")
ELSEWHERE = ended("completed", "stop", instance="b:8000")
EXPORTER = series("inferpulse_exporter_up", exporter="otlp_traces")
MET, MISSED = (series("inferpulse_target_requests_total", result=r) for r in ("met", "missed"))
UP = series("up")

# For each alert: what happens, its series, the minute at which we look, and whether it fires.
CASES = {
    "InferpulseStalled": [
        ("the engine stalls", {condition("engine_stalled"): "0 1 1 1"}, 3, True),
        ("all streams stall", {condition("streams_stalled"): "0 1 1 1"}, 3, True),
        ("a brief stall", {condition("engine_stalled"): "0 0 1 0"}, 2, False),
        ("a drain", {condition("draining"): "1x5"}, 3, False),
    ],
    "InferpulseOutOfMemory": [
        ("one scrape saw it", {condition("out_of_memory"): "0 1 0x20"}, 5, True),
        ("the first ever", {OOM: "_ _ 1x20"}, 5, True),
        ("a later one", {OOM: "1x30 2x20"}, 35, True),
        ("the process then died", {OOM: "_ _ 3 stale"}, 8, True),
        ("seen both ways", {condition("out_of_memory"): "0 1 0x20", OOM: "_ 1 2x20"}, 5, True),
        ("an earlier process had it", {incident("out_of_memory"): "_x9 60x40"}, 15, True),
        ("an earlier process, long ago", {incident("out_of_memory"): "_x9 60x40"}, 45, False),
        ("another kind of incident", {incident("engine_dead"): "_x9 60x40"}, 15, False),
        ("long ago", {condition("out_of_memory"): "0 1 0x20", OOM: "_ 1x20"}, 15, False),
        ("long ago, and a scrape failed", {OOM: "1x19 stale 1x20"}, 30, False),
        ("other failures", {condition("out_of_memory"): "0x9", BAD: "0+5x9"}, 5, False),
    ],
    "InferpulseDeviceFault": [
        ("a lost card", {device("failed"): "0 1"}, 1, True),
        ("a degraded card", {device("failed"): "0x9", device("degraded"): "1x9"}, 8, False),
        ("another job's hardware", {device("failed", job="racks"): "1x9"}, 8, False),
    ],
    "InferpulseDeviceDegraded": [
        ("it lasts", {device("degraded"): "1x9"}, 6, True),
        ("it passes", {device("degraded"): "1x3 0x5", device("ok"): "0x3 1x5"}, 6, False),
    ],
    "InferpulseHighFailureRate": [
        ("a tenth fails", {GOOD: "0+90x20", BAD: "0+10x20"}, 12, True),
        ("all time out", {ended("timed_out", "first_token_timeout"): "0+10x20"}, 12, True),
        ("beside a busy node", {BAD: "0+9x20", ELSEWHERE: "0+999x20"}, 12, True),
        ("a fiftieth fails", {GOOD: "0+490x20", BAD: "0+10x20"}, 12, False),
        ("too few to judge", {GOOD: "0+1x20", BAD: "0+0.5x20"}, 12, False),
        ("clients send nonsense", {GOOD: "0+9x20", REFUSED: "0+99x20"}, 12, False),
        ("clients leave", {GOOD: "0+9x20", LEFT: "0+99x20"}, 12, False),
        ("no traffic", {GOOD: "50x20", BAD: "50x20"}, 12, False),
    ],
    "InferpulseTargetsBurning": [
        ("a fifth misses", {MET: "0+80x70", MISSED: "0+20x70"}, 65, True),
        ("a tenth misses", {MET: "0+90x70", MISSED: "0+10x70"}, 65, False),
        ("a short burst", {MET: "0+100x70", MISSED: "0x60 0+100x9"}, 66, False),
        ("it has stopped", {MET: "0+50x70", MISSED: "0+50x55 2750x15"}, 68, False),
        ("too few to judge", {MET: "0+0.1x70", MISSED: "0+0.1x70"}, 65, False),
    ],
    "InferpulseSlowFirstToken": [
        ("a tenth is slow", first_tokens(90, 10), 15, True),
        ("but not yet for long", first_tokens(90, 10), 8, False),
        ("a fiftieth is slow", first_tokens(98, 2), 15, False),
        ("no traffic", first_tokens(0, 0), 15, False),
    ],
    "InferpulseExporterDown": [
        ("it keeps failing", {EXPORTER: "1 0x9"}, 7, True),
        ("the collector restarts", {EXPORTER: "1 0 0 1x9"}, 7, False),
    ],
    "InferpulseUnavailable": [
        ("the upstream is gone", {condition("check_failed"): "0 1x9"}, 7, True),
        ("the engine is dead", {condition("engine_dead"): "0 1x9"}, 7, True),
        ("it was put to sleep", {condition("engine_asleep"): "1x9"}, 7, False),
    ],
    "InferpulseDown": [
        ("a crash", {UP: "1 1 0x60"}, 4, True),
        ("half an hour after it", {UP: "1 1 0x60"}, 32, True),
        ("it never started", {UP: "0x60"}, 32, True),
        ("it is loading its model", {UP: "0x20 1x9"}, 19, False),
        ("one scrape failed", {UP: "1 1 0 1 1"}, 2, False),
    ],
    "InferpulseNotScraped": [
        ("the job has another name", {series("up", job="vllm"): "1x20"}, 16, True),
        ("a target is down", {UP: "0x20"}, 16, False),
    ],
}


def test_every_alert_is_tested_both_firing_and_quiet():
    tested = {(alert, fires) for alert, cases in CASES.items() for *_, fires in cases}
    assert tested == {(alert, fires) for alert in alert_rules() for fires in (True, False)}


def promtool_test(tmp_path, inputs, **expectation):
    given = [{"series": name, "values": values} for name, values in inputs.items()]
    test = {"interval": "1m", "input_series": given, **expectation}
    (tmp_path / "test.json").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": [test]}))
    run("promtool", "test", "rules", tmp_path / "test.json")


@pytest.mark.parametrize(
    ("alert", "inputs", "minute", "fires"),
    [
        pytest.param(alert, *case, id=f"{alert}: {name}")
        for alert, cases in CASES.items()
        for name, *case in cases
    ],
)
@pytest.mark.system("promtool")
def test_an_alert_fires_once_or_stays_quiet(tmp_path, alert, inputs, minute, fires):
    query = f'count by (job) (ALERTS{{alertname="{alert}", alertstate="firing"}})'
    samples = [{"labels": '{job="inferpulse"}', "value": 1}] if fires else []
    expected = {"expr": query, "eval_time": f"{minute}m", "exp_samples": samples}
    promtool_test(tmp_path, inputs, promql_expr_test=[expected])


@pytest.mark.system("promtool")
def test_an_alert_names_the_node_and_the_figure(tmp_path):
    alert = "InferpulseHighFailureRate"
    fired = {
        "exp_labels": {"job": "inferpulse", "instance": "a:8000", "severity": "critical"},
        "exp_annotations": {
            **alert_rules()[alert]["annotations"],
            "summary": "25% of requests on a:8000 fail or time out.",
        },
    }
    expected = {"alertname": alert, "eval_time": "12m", "exp_alerts": [fired]}
    promtool_test(tmp_path, {GOOD: "0+30x20", BAD: "0+10x20"}, alert_rule_test=[expected])
