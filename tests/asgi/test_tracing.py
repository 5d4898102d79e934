"""With the app's own OpenTelemetry set-up, and with FastAPI's where it has one."""

import pytest

from tests.support.client import CHAT
from tests.support.collector import SERVER_KIND
from tests.support.frames import ANSWER, TOKEN, chunk, sse
from tests.support.servers import BIN, ProcessServer

OWN = "/own/v1/chat/completions"
MARKER = "xyzzy-marker"


def start(collector, folder, set_up, **settings):
    command = [BIN / "uvicorn", "--factory", "tests.support.traced_apps:app", "--port", "{port}"]
    env = {"SET_UP": set_up, "OTEL_EXPORTER_OTLP_ENDPOINT": collector.endpoint}
    return ProcessServer(command, folder, env=env, **settings)


def stop(node):
    node.terminate()
    node.process.wait(30)


@pytest.mark.parametrize(
    ("set_up", "companion"),
    [
        ("inferpulse", "thread"),
        ("inferpulse", "process"),
        ("inferpulse providers", "thread"),
        ("inferpulse providers", "process"),
        ("providers otel inferpulse", "process"),
        ("providers inferpulse otel", "thread"),
    ],
)
def test_there_is_one_server_span_and_ours_and_the_apps_nest_under_it(
    collector, tmp_path, set_up, companion
):
    with start(collector, tmp_path, set_up, companion=companion) as node:
        response = node.wait_until_ready().post(OWN)
        assert node.state()["events"]["internal_errors"] == {}
        stop(node)
    spans = collector.trace_of(response)
    by_id = {span.id: span for span in spans.values()}
    (server,) = [
        s
        for s in collector.spans()
        if s.trace == spans["request"].trace and s.raw.kind == SERVER_KIND
    ]
    assert spans["request"].parent == server.id
    ancestor = spans["retrieval"]
    while ancestor.parent:
        ancestor = by_id[ancestor.parent]
    assert ancestor.id == server.id
    assert len(collector.spans("request")) == 1
    service = "the app's" if "providers" in set_up else "inferpulse"
    assert {span.resource["service.name"] for span in collector.spans()} == {service}
    sent = collector.latest_metrics()
    assert sent["inferpulse.requests"].sum.data_points[0].as_int == 1
    assert sent["gen_ai.server.request.duration"].histogram.data_points[0].count == 1
    assert [record.event_name for record in collector.logs()].count("node_stopped") == 1


def test_no_content_or_credential_reaches_any_export_or_file(collector, tmp_path):
    settings = {"journal_dir": tmp_path / "journal", "admin_token": f"admin-{MARKER}"}
    with start(collector, tmp_path, "inferpulse", **settings) as node:
        node.admin.headers["authorization"] = f"Bearer admin-{MARKER}"
        events = node.wait_until_ready().follow_events()
        stopped = sse({"choices": [{"finish_reason": "stop", "stop_reason": MARKER}]})
        secrets = {
            "authorization": f"Bearer {MARKER}",
            "x-api-key": MARKER,
            "cookie": f"id={MARKER}",
        }
        for path, body in [
            (CHAT, {"script": [chunk(content=MARKER), stopped, *ANSWER[-2:]]}),
            (CHAT, {"script": [TOKEN, sse({"error": {"message": MARKER, "code": MARKER}})]}),
            (CHAT, {"script": [{"hook": "finished", "reason": MARKER}, *ANSWER]}),
            (CHAT, {"json": {"error": {"message": MARKER}}, "status": 400}),
            (CHAT, {"before": [{"oom": f"CUDA out of memory. {MARKER}"}]}),
            (CHAT, {"script": [TOKEN, {"raise": MARKER}]}),
            (OWN, {"fail_later": MARKER}),
        ]:
            body |= {"messages": [{"role": "user", "content": MARKER}], "stop": [MARKER]}
            request = node.http.stream(
                "POST",
                f"{path}?key={MARKER}",
                json=body,
                headers={**secrets, "connection": "close"},
            )
            with request as response:
                node.ended(response)
        served = [
            node.admin.get(path).text for path in ("/metrics", "/pulse/state", "/pulse/requests")
        ]
        stop(node)
    files = [
        path for folder in ("journal", "state") for path in (tmp_path / folder).rglob("*.json*")
    ]
    assert (len(files), len(collector.spans("request"))) == (2, 7)
    assert any(name == "exception" for span in collector.spans() for name, _ in span.events)
    for text in (
        *served,
        *(path.read_text() for path in files),
        repr(events),
        repr(collector.received),
    ):
        assert MARKER not in text


def test_a_hung_collector_does_not_hold_the_process(collector, tmp_path):
    collector.mode = "hang"
    with start(collector, tmp_path, "inferpulse", export_timeout="1s", drain_timeout="1h") as node:
        assert node.wait_until_ready().post().status_code == 200
        stop(node)
        assert "Application shutdown complete" in node.log
    assert "hang" in collector.attempts
