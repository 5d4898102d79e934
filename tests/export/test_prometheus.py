import contextlib
import json
import subprocess

import httpx
import pytest
from prometheus_client import make_asgi_app
from prometheus_client.openmetrics import parser as strict_parser

from inferpulse.companion.export.prometheus.openmetrics import to_openmetrics
from tests.support.frames import ANSWER
from tests.support.scripted_app import create_app
from tests.support.servers import ProcessServer
from tests.support.waiting import wait_until


@pytest.fixture
def busy_node(fake_driver, serve, tmp_path):
    app = create_app()
    app.mount("/metrics", make_asgi_app())
    node = serve(app, max_concurrent=4, journal_dir=tmp_path / "journal", gpu_interval="5ms")
    node.events.wait_for("device_ready")
    fake_driver.gpus[0].xid = 13
    node.events.wait_for("compute_failure")
    node.pulse.engine.step(running=0, waiting=0, kv_usage=0)
    hooks = [
        {"hook": "queued"},
        {"hook": "prefill_started"},
        {"hook": "tokens"},
        {"hook": "tokens"},
    ]
    for body in ({"script": hooks + ANSWER}, {"json": {}, "status": 500}):
        node.ended(node.post(**body))
    return node


@pytest.mark.system("promtool")
def test_promtool_has_no_complaint(busy_node):
    text = busy_node.http.get("/metrics").text
    result = subprocess.run(
        ["promtool", "check", "metrics"], input=text, capture_output=True, text=True, check=False
    )
    assert (result.returncode, result.stdout + result.stderr) == (0, "")
    assert all(f"\n{prefix}" in text for prefix in ("hw_", "gen_ai_", "inferpulse_"))


@pytest.mark.system("prometheus")
def test_a_real_prometheus_scrapes_ours_and_the_apps(busy_node, tmp_path):
    targets = [{"targets": [f"127.0.0.1:{busy_node.port}"]}]
    scrape = {"job_name": "llm", "scrape_interval": "1s", "static_configs": targets}
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [scrape]}))
    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    with ProcessServer([*command, "--web.listen-address=127.0.0.1:{port}"], tmp_path) as prometheus:

        def query(expression):
            with contextlib.suppress(httpx.TransportError, ValueError):
                answer = prometheus.http.get("/api/v1/query", params={"query": expression}).json()
                return [float(row["value"][1]) for row in answer["data"]["result"]]

        assert wait_until(lambda: query("up"), 60) == [1]
        assert query('inferpulse_requests_total{outcome="failed"} > 0') == [1]
        assert query("python_info") == [1]
        assert query("sum(hw_power_watts)") == [700]
        assert (
            query("histogram_quantile(0.5, gen_ai_server_time_to_first_token_seconds_bucket)")[0]
            > 0
        )


def test_an_apps_text_format_becomes_openmetrics_with_every_name_kept():
    text = b"""# HELP jobs_total Say "done".
# TYPE jobs_total counter
jobs_total{a="1"} 2.0
jobs_total{a="x \\"} y"} 3.0

# a remark
# TYPE jobs_created gauge
jobs_created{a="1"} 5.0
jobs_created{a="x \\"} y"} 6.0
# TYPE bare counter
bare 1
# TYPE other untyped
other NaN
"""
    converted = to_openmetrics(text).decode() + "\n# EOF\n"
    families = list(strict_parser.text_string_to_metric_families(converted))
    assert [(f.name, f.type, [s.name for s in f.samples]) for f in families] == [
        ("jobs", "counter", ["jobs_total", "jobs_created"] * 2),
        ("bare", "unknown", ["bare"]),
        ("other", "unknown", ["other"]),
    ]
    assert families[0].documentation == 'Say "done".'
    for unusual in (b"bare 1 1700000000000", b'bare{a="1",} 1', b"bare  1", b"stray 1"):
        assert to_openmetrics(b"# TYPE bare gauge\n" + unusual) is None


def test_creation_times_that_come_before_their_counter_are_written_once():
    text = b"# TYPE x_created gauge\nx_created 1\n# TYPE x_total counter\nx_total 2\n"
    converted = to_openmetrics(text).decode() + "\n# EOF\n"
    (family,) = strict_parser.text_string_to_metric_families(converted)
    assert [sample.name for sample in family.samples] == ["x_total", "x_created"]
