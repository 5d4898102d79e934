import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from inferpulse import Config, ConfigError, ExportConfig
from inferpulse.companion.export.otlp import sender
from tests.support.collector import ERROR, Collector, plain
from tests.support.fake_nvml import LOST, uuid
from tests.support.frames import ANSWER, TOKEN
from tests.support.waiting import wait_until

BOTH = pytest.mark.parametrize("collector", ["http", "grpc"], indirect=True)
HOOKED = [
    {"hook": "queued", "ahead": 2},
    {"gate": "2"},
    {"hook": "prefill_started", "prompt_tokens": 7, "cached_tokens": 0},
    {"gate": "3"},
    {"hook": "tokens", "n": 3},
    {"gate": "4"},
    *ANSWER,
]


def test_the_config_is_immutable_and_has_a_builder_for_each_field():
    config = ExportConfig()
    defaults = (
        config.export_interval,
        config.export_timeout,
        config.max_batch_size,
        config.async_export,
    )
    assert (config.endpoint, defaults) == (None, (10, 5, 100, True))
    changes = {
        "endpoint": "https://collector:4318",
        "protocol": "grpc",
        "console": False,
        "export_interval": 1,
        "export_timeout": 2,
        "max_batch_size": 0,
        "async_export": False,
        "service_name": "llm",
        "resource_attributes": {"zone": 1},
        "sample_ratio": 0.5,
        "slow_threshold": None,
        "steps_per_report": 7,
    }
    built = config
    for name, value in changes.items():
        built = getattr(built, f"with_{name}")(value)
    assert (built.model_dump(), config) == (changes, ExportConfig())
    with pytest.raises(ValueError, match="frozen"):
        built.endpoint = None
    with pytest.raises(TypeError, match="immutable"):
        built.resource_attributes["zone"] = 2


def test_the_protocol_follows_the_port_and_a_bad_endpoint_is_named(monkeypatch):
    grpc = ExportConfig().with_endpoint("collector:4317")
    assert (grpc.endpoint, grpc.protocol) == ("http://collector:4317", "grpc")
    http = grpc.with_endpoint("http://collector:4318/v1/traces")
    assert (http.endpoint, http.protocol) == ("http://collector:4318", "http")
    monkeypatch.setenv("INFERPULSE_ENDPOINT", "ftp://user:secret@collector")
    with pytest.raises(
        ConfigError, match=r"INFERPULSE_ENDPOINT .* http://collector:4318"
    ) as caught:
        Config()
    assert "secret" not in str(caught.value)


@BOTH
def test_a_request_is_four_spans_with_its_events_under_the_callers_trace(collector, serve, clock):
    export = collector.export(service_name="llm", resource_attributes={"zone": "a"})
    node = serve(clock=clock, export=export)
    trace_id, caller = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
    request = node.http.stream(
        "POST",
        "/v1/chat/completions",
        json={"model": "m", "script": HOOKED},
        headers={"traceparent": f"00-{trace_id}-{caller}-01"},
    )
    with request as response:
        for seconds in "234":
            wait_until(lambda seconds=seconds: seconds in node.app.state.waiting)
            clock.advance(int(seconds))
            node.open_gate(seconds)
        response.read()
    spans = wait_until(lambda: len(found := collector.trace_of(response)) == 5 and found)
    server, request = spans.pop("POST /v1/chat/completions"), spans.pop("request")
    assert (server.trace, server.parent, request.parent) == (trace_id, caller, server.id)
    assert {name: (s.parent, s.seconds) for name, s in spans.items()} == {
        "queue": (request.id, 2),
        "prefill": (request.id, 3),
        "decode": (request.id, 4),
    }
    assert ("first_token_produced", {"ttft_s": 5, "index": 0, "source": "engine"}) in spans[
        "decode"
    ].events
    exported = [name for span in (request, *spans.values()) for name, _ in span.events]
    assert sorted(exported) == sorted(event["kind"] for event in node.timeline(response)["events"])
    assert request.attributes.items() >= {
        ("gen_ai.operation.name", "chat"),
        ("gen_ai.request.model", "m"),
        ("gen_ai.response.model", "tiny"),
        ("gen_ai.usage.output_tokens", 3),
        ("gen_ai.latency.time_to_first_token", 5),
    }
    assert (request.resource["service.name"], request.resource["zone"]) == ("llm", "a")


@BOTH
def test_a_long_stream_has_as_many_spans_as_a_short_one(collector, serve):
    node = serve(export=collector.export(), progress_interval=0)
    short, long = (node.post(script=[{"repeat": TOKEN, "times": n}, *ANSWER]) for n in (5, 5000))
    node.close()
    assert len(collector.spans()) == 2 * 3 + len(collector.spans("application"))
    assert collector.trace_of(short).keys() == collector.trace_of(long).keys()
    assert len(collector.trace_of(long)["decode"].events) < 20


@BOTH
def test_metrics_agree_with_the_metrics_route(fake_driver, collector, serve):
    node = serve(export=collector.export(), devices="0")
    node.events.wait_for("device_ready")
    for body in ({}, {"json": {}, "status": 500}, {"script": [{"hook": "tokens"}] * 3 + ANSWER}):
        node.ended(node.post(**body))
    scraped = {
        sample.name + repr(sorted(sample.labels.items())): sample.value
        for family in text_string_to_metric_families(node.http.get("/metrics").text)
        for sample in family.samples
    }
    node.close()
    sent, compared = collector.latest_metrics(), 0
    for name, suffix in [
        ("inferpulse.requests", "_total"),
        ("inferpulse.tokens", "_total"),
        ("hw.power", "_watts"),
        ("hw.gpu.memory.usage", "_bytes"),
        ("gen_ai.server.request.duration", "_seconds_sum"),
        ("gen_ai.server.time_to_first_token", "_seconds_sum"),
        ("inferpulse.inter_token_time", "_seconds_sum"),
    ]:
        for point in getattr(sent[name], sent[name].WhichOneof("data")).data_points:
            labels = sorted(
                (key.replace(".", "_"), v) for key, v in plain(point.attributes).items()
            )
            value = point.sum if "sum" in suffix else getattr(point, point.WhichOneof("value"))
            assert scraped[name.replace(".", "_") + suffix + repr(labels)] == value
            compared += value != 0
    assert compared == 10
    assert sent["gen_ai.server.request.duration"].unit == "s"


@BOTH
def test_node_device_and_diagnostic_events_are_logs(fake_driver, collector, serve):
    node = serve(export=collector.export(), devices="0", gpu_interval="5ms")
    node.post()
    node.events.wait_for("device_ready")
    fake_driver.gpus[0].error = LOST
    node.events.wait_for("node_unavailable")
    node.close()
    logs = {record.event_name: record for record in collector.logs()}
    assert {"node_starting", "fallback_applied", "node_unavailable", "node_stopped"} <= logs.keys()
    assert "request_received" not in logs
    assert (logs["device_lost"].severity_text, plain(logs["device_lost"].attributes)["device"]) == (
        "ERROR",
        uuid(0),
    )


def test_the_application_span_has_settings_start_up_changes_and_step_aggregates(
    collector, serve, clock
):
    node = serve(clock=clock, export=collector.export(steps_per_report=3), max_concurrent=8)
    (first, *_) = wait_until(lambda: collector.spans("application"))
    assert (first.events[0][0], first.attributes["inferpulse.config.max_concurrent"]) == (
        "node_starting",
        8,
    )
    assert "test-admin-token" not in repr(first.attributes)
    node.reached(
        node.stream(script=[{"hook": "tokens"}, {"gate": "never"}]), "first_token_produced"
    )
    for seconds in (0, 1, 3, 5, 5, 5, 9):
        clock.advance(seconds)
        node.pulse.engine.step(running=4)
    node.pulse.emit("available_model_set_changed", models=["new"])
    node.close()
    events = [event for span in collector.spans("application") for event in span.events]
    windows = [data for name, data in events if name == "engine_steps"]
    names = (
        "steps",
        "min_step_time_s",
        "avg_step_time_s",
        "max_step_time_s",
        "avg_running_sequences",
    )
    assert [[window[name] for name in names] for window in windows] == [
        [3, 1, 2, 3, 4],
        [3, 5, 5, 5, 4],
    ]
    assert ("available_model_set_changed", {"models": ["new"], "adapters": []}) in events
    assert {span.trace for span in collector.spans("application")} == {first.trace}


def test_sampling_drops_ordinary_requests_whole_and_keeps_failed_and_slow_ones(
    collector, serve, clock
):
    node = serve(clock=clock, export=collector.export(sample_ratio=0, slow_threshold=10))
    slow = node.stream(script=[TOKEN, {"gate": "go"}, *ANSWER])
    clock.advance(10)
    for _ in range(5):
        node.ended(node.post())
    failed = node.post(script=[TOKEN])
    node.open_gate("go")
    slow.read()
    clock.advance(1)
    assert node.events.of("events_sampled", requests=5)
    node.close()
    assert [len(collector.trace_of(response)) for response in (slow, failed)] == [3, 3]
    assert len(collector.spans()) == 6 + len(collector.spans("application"))
    assert collector.trace_of(failed)["request"].raw.status.code == ERROR


@pytest.mark.parametrize(("size", "flushes"), [(3, True), (0, False)])
def test_enough_finished_requests_force_a_flush(collector, serve, size, flushes):
    node = serve(export=collector.export(export_interval="1h", max_batch_size=size))
    for _ in range(2):
        node.ended(node.post())
    assert not collector.attempts
    node.ended(node.post())
    if flushes:
        wait_until(lambda: len(collector.spans("request")) == 3)
    node.close()
    assert len(collector.received["metrics"]) == 1 + flushes


def test_the_standard_variables_are_honoured(collector, serve, monkeypatch, capsys):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.endpoint)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-tenant=blue")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "from-variables")
    monkeypatch.setenv("OTEL_METRIC_EXPORT_INTERVAL", "50")
    monkeypatch.setenv("OTEL_LOGS_EXPORTER", "none")
    monkeypatch.delenv("INFERPULSE_CONSOLE")
    node = serve()
    assert collector.trace_of(node.post())["request"].resource["service.name"] == "from-variables"
    node.close()
    assert (collector.headers["x-tenant"], collector.logs(), capsys.readouterr().out) == (
        "blue",
        [],
        "",
    )
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    attempts, disabled = len(collector.attempts), serve()
    disabled.post()
    disabled.close()
    assert len(collector.attempts) == attempts


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_collector_that_refuses_hangs_fails_and_recovers_loses_nothing(serve, protocol, caplog):
    collector = Collector(protocol)
    try:
        node = serve(export=collector.export(export_timeout="500ms"))
        responses = [node.post()]
        wait_until(lambda: node.state()["exporters"].get("otlp_traces") is False)
        node.events.wait_for("telemetry_exporter_degraded")
        for mode in ("hang", "unavailable"):
            collector.mode = mode
            if mode == "hang":
                collector.listen()
            wait_until(lambda mode=mode: collector.attempts.count(mode) > 3)
            responses.append(node.post())
        assert (node.health()[0], node.metric("inferpulse_exporter_up")) == (200, 0)
        collector.mode = "accept"
        assert all(collector.trace_of(response) for response in responses)
        wait_until(lambda: node.metric("inferpulse_exporter_up") == 3)
        node.events.wait_for("telemetry_exporter_recovered")
        assert wait_until(lambda: caplog.text.count("otlp_traces is failing")) == 1
        node.close()
    finally:
        collector.close()


def test_what_waits_for_a_dead_collector_is_bounded_and_its_losses_counted(
    collector, serve, monkeypatch
):
    monkeypatch.setattr(sender, "MAX_QUEUED", 20)
    collector.mode = "unavailable"
    node = serve(export=collector.export(export_timeout="100ms"))
    responses = [node.post() for _ in range(30)]
    node.events.wait_for("ingress_queue_pressure", queues=["otlp"])
    wait_until(lambda: node.state()["events"]["dropped"].get("state", 0) >= 40)
    collector.mode = "accept"
    node.events.wait_for("ingress_queue_pressure", queues=[])
    node.close()
    arrived = len(collector.spans()) - len(collector.spans("application"))
    assert 0 < arrived < 3 * len(responses) - 39


def test_with_no_endpoint_stdout_gets_a_line_for_each_interval_with_a_change(
    serve, capsys, monkeypatch
):
    monkeypatch.delenv("INFERPULSE_CONSOLE")
    node, printed = serve(export=ExportConfig(export_interval="10ms")), []

    def line_with(text):
        printed.extend(capsys.readouterr().out.splitlines())
        return [line for line in printed if text in line]

    node.ended(node.post())
    wait_until(lambda: line_with("completed=1"))
    node.close()
    (line,) = line_with("status=accepting in_flight=0 completed=1")
    assert re.fullmatch(r"\S+Z inferpulse .* output_tokens=3 headroom=1", line)
    silent = serve(export=ExportConfig(export_interval="10ms", console=False))
    silent.post()
    silent.close()
    assert not capsys.readouterr().out


def test_a_limit_in_the_standard_variables_still_applies(collector, serve, monkeypatch):
    monkeypatch.setenv("OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT", "20")
    node = serve(export=collector.export())
    assert (
        len(collector.trace_of(node.post())["request"].attributes["inferpulse.explanation"]) == 20
    )
