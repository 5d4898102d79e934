"""Delays and usage in the commands, the trace, the journal, spans and exemplars."""

import csv
import io
import json
import re
from types import SimpleNamespace

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from tests.cli.running import run_in_process
from tests.support.collector import plain
from tests.support.waiting import wait_until

OPENMETRICS = {"accept": "application/openmetrics-text"}


@pytest.fixture
def scene(collector, start_engine, tmp_path):
    """Two streams of `chat` were held up by a prompt of `batch`."""
    journal = tmp_path / "journal"
    engine = start_engine(journal_dir=journal, export=collector.export(), metrics_token="scrape")
    streams = [engine.send(tenant="chat") for _ in range(2)]
    engine.step(60)
    long = engine.send(28_000, 1, "batch")
    engine.run_until_done(long)
    engine.finish()
    node = engine.node
    return SimpleNamespace(node=node, streams=streams, long=long, journal=journal, url=node.url)


def wait_for_journal(scene):
    def written():
        text = "".join(path.read_text() for path in scene.journal.glob("*.jsonl"))
        return text.count('"request_completed"') == 3 and text.endswith("\n")

    wait_until(written)


def test_explain_shows_a_requests_delays_cost_and_what_would_help(scene):
    out = run_in_process("explain", scene.streams[0].id, "--url", scene.url).out
    assert re.search(rf"^other_prefill +\S+ s +0\.9\d s +{scene.long.id} +batch$", out, re.M)
    assert re.search(r"^Cost +\S+ m?s of GPU time$", out, re.M)
    assert "Tenant    chat" in out
    assert "To help   Have the engine prefill long prompts in smaller chunks.\n" in out
    assert (
        "delayed others by 1.8 s"
        in run_in_process("explain", scene.long.id, "--url", scene.url).out
    )


def test_a_nodes_view_begins_with_where_the_time_went(scene):
    wait_for_journal(scene)
    commands = ("explain", "--url", scene.url), ("explain", "--file", scene.journal)
    for command in (*commands, ("report", scene.journal)):
        out = run_in_process(*command).out
        assert re.match(r"Where the time went  3 requests lost 1\.8 s, \d+% of their time", out)
        assert re.search(r"^other_prefill +1\.8 s +2$", out, re.M)
        assert re.search(rf"^{scene.long.id} +1\.8 s +2 +28,000 +batch$", out, re.M)
        assert (
            out.index("Tenants that cost others most") < out.index("To help") < out.index("Slowest")
        )
        only_batch = run_in_process(*command, "--tenant", " batch").out
        assert scene.long.id in only_batch
        assert scene.streams[0].id not in only_batch
        assert "no delays in 1 request" in only_batch
    overview = run_in_process(*commands[0], "--json").json["overview"]
    assert overview["tenants"] == [
        {"seconds": pytest.approx(1.83, abs=0.05), "requests": 2, "tenant": "batch"}
    ]
    assert scene.long.id not in json.dumps(
        [
            r["id"]
            for r in run_in_process("top", "--url", scene.url, "--tenant", "chat", "--json").json[
                "nodes"
            ][0]["requests"]["slowest"]
        ]
    )
    assert "is empty" in run_in_process(*commands[0], "--tenant", " ").failed(2)


def test_usage_as_a_table_json_and_csv(scene):
    served = scene.node.admin.get("/pulse/usage").json()
    assert run_in_process("usage", "--url", scene.url, "--json").json == served
    table = run_in_process("usage", "--url", scene.url).out.splitlines()
    assert table[1].split() == ["1", "0", "28,000", "1", "?", "0.92", "?", "batch"]
    rows = list(
        csv.DictReader(io.StringIO(run_in_process("usage", "--url", scene.url, "--csv").out))
    )
    assert rows == [
        {name: "" if value is None else str(value) for name, value in row.items()}
        for row in served["tenants"]
    ]


def test_a_tenants_name_stays_text_in_a_spreadsheet(serve):
    node = serve(tenant_from="body:user")
    unchanged = ["plain", 'a,"b"', "x;=1+1", "Zoë", "42"]
    marked = ["=1+1", "+1", "-1", "@SUM(A1)", "007", "1e5", "2026-01-02", "12345678901234567890"]
    for name in unchanged + marked:
        node.ended(node.post(user=name))
    out = run_in_process("usage", "--url", node.url, "--csv").out
    cells = {row["tenant"] for row in csv.DictReader(io.StringIO(out))}
    assert cells == {*unchanged, *(f"'{name}" for name in marked)}
    assert '"x;=1+1"' in out


def test_the_trace_has_every_step_and_each_request_with_nested_slices(scene, tmp_path):
    path = tmp_path / "trace.json"
    assert run_in_process("trace", "--url", scene.url, "-o", path).code == 0
    events = json.loads(path.read_text())["traceEvents"]
    steps = [event for event in events if event.get("cat") == "step"]
    assert len(steps) == scene.node.state()["steps"]["logged"] == 65
    slowest = max(steps, key=lambda step: step["dur"])
    assert slowest["name"] == "prefill"
    assert [change["request_id"] for change in slowest["args"]["changes"]] == [scene.long.id]
    requests = {event["args"]["id"]: event for event in events if event.get("cat") == "request"}
    culprit = requests[scene.long.id]
    assert culprit["ts"] <= slowest["ts"] <= culprit["ts"] + culprit["dur"]
    for request in requests.values():
        at, end = request["ts"], request["ts"] + request["dur"]
        for phase in (e for e in events if e.get("cat") == "phase" and e["tid"] == request["tid"]):
            assert at <= phase["ts"] <= (at := phase["ts"] + phase["dur"]) <= end
    assert len([event for event in events if event["name"] == "other_prefill"]) == 2
    recent = run_in_process("trace", "--url", scene.url, "--last", "100ms", "--tenant", "chat").json
    assert [event.get("cat") for event in recent["traceEvents"]].count("step") == 2
    assert "cannot be written" in run_in_process(
        "trace", "--url", scene.url, "-o", tmp_path
    ).failed(2)


def test_spans_hold_the_delays_and_the_costs(scene, collector):
    wait_until(lambda: len(collector.spans("request")) == 3)
    spans = {span.attributes["inferpulse.request.id"]: span for span in collector.spans("request")}
    victim, timeline = spans[scene.streams[0].id], scene.node.timeline(scene.streams[0].id)
    assert json.loads(victim.attributes["inferpulse.delays"]) == timeline["delays"]
    assert victim.attributes["inferpulse.delay.request_id"] == scene.long.id
    assert victim.attributes["inferpulse.tenant"] == "chat"
    assert victim.attributes["inferpulse.gpu_seconds"] == timeline["gpu_seconds"]
    assert victim.attributes["inferpulse.explanation"] == timeline["explanation"]
    assert spans[scene.long.id].attributes["inferpulse.delayed_others_s"] == pytest.approx(
        1.83, abs=0.05
    )


def test_tenants_and_exemplars_need_a_token_that_opens_nothing_else(scene, collector):
    node, ids = scene.node, {job.id for job in (*scene.streams, scene.long)}
    for refused in ({}, {"authorization": "Bearer wrong"}):
        text = node.http.get("/metrics", headers={**OPENMETRICS, **refused}).text
        assert "inferpulse_lost_time_seconds_total" in text
        assert not re.search("|".join(['"chat"', '"batch"', "tenant", *ids]), text)
    scraper = {"authorization": "Bearer scrape"}
    for token in (scraper, node.admin.headers):
        text = node.http.get("/metrics", headers={**token, **OPENMETRICS}).text
        samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
        caused = "inferpulse_tenant_delayed_others_seconds_total"
        assert {s.labels["tenant"]: round(s.value, 1) for s in samples if s.name == caused} == {
            "batch": 1.8,
            "chat": 0,
        }
        gaps = [s.exemplar for s in samples if s.exemplar and "inter_token" in s.name]
        timeline = node.timeline(gaps[-1].labels["request_id"])
        assert timeline["longest_gap_s"] == gaps[-1].value
    for path in ("state", "usage", "trace", "requests"):
        assert node.http.get(f"/pulse/{path}", headers=scraper).status_code == 401

    def exported():
        metrics = collector.latest_metrics()
        by_tenant = metrics.get("inferpulse.tenant_tokens")
        tenants = by_tenant and {plain(p.attributes)["tenant"] for p in by_tenant.sum.data_points}
        return tenants == {"chat", "batch"} and metrics["gen_ai.server.request.duration"]

    exemplars = [one for p in wait_until(exported).histogram.data_points for one in p.exemplars]
    assert exemplars
    assert {plain(one.filtered_attributes)["inferpulse.request.id"] for one in exemplars} <= ids
