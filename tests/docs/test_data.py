"""The blocks that are configuration, given to the real program, or samples of what we write."""

import json
import re
import socket

import jsonschema
import kubernetes_validate
import pytest
import yaml

import inferpulse
from tests.deployment.programs import render
from tests.deployment.prometheus import Prometheus
from tests.docs.pages import covers
from tests.support.client import events_of
from tests.support.frames import TOKEN
from tests.support.servers import ROOT, ProcessServer
from tests.support.system_programs import program
from tests.support.waiting import free_port, wait_until

HAPROXY_HEAD = """
global
    stats socket ipv4@127.0.0.1:{stats} level user
listen llm
    bind 127.0.0.1:{front}
    mode http
    timeout connect 5s
    timeout client 60s
    timeout server 60s
"""


@covers('"kind":', "docs/events.md")
def test_the_event_fits_the_schema_and_has_the_keys_of_a_real_one(block, serve):
    shown = json.loads(block.text)
    jsonschema.validate(shown, json.loads((ROOT / "docs/events.schema.json").read_text()))
    node = serve()
    answer = node.post(stream=True, script=[{"hook": "tokens"}, TOKEN])
    (real,) = events_of(node.ended(answer), shown["kind"])
    assert (shown.keys(), shown["data"].keys()) == (real.keys(), real["data"].keys())
    assert shown["source"] == real["source"]


@covers("key_sha256", "docs/tenants.md")
def test_the_listed_key_gets_its_name(block, serve):
    node = serve(tenant_from="api_key", tenants=block.text)
    assert node.ended(node.post(request_headers={"x-api-key": "foo"}))["tenant"] == "search"


@covers("first_token_target: 500ms", "docs/tenants.md")
def test_the_tenants_file_gives_each_its_priority(block, serve, tmp_path):
    (file := tmp_path / "tenants.yaml").write_text(block.text)
    node = serve(tenant_from="body:user", tenants_file=file)
    assert [node.ended(node.post(user=name))["priority"] for name in ("chat", "x")] == [
        "high",
        "low",
    ]


@covers("queuedRequestsSpec", "docs/deployment.md")
def test_llm_d_is_given_a_series_with_one_sample_and_the_whole_queue(block, serve):
    (plugin,) = yaml.safe_load(block.text)
    name = plugin["parameters"]["engineConfigs"][0]["queuedRequestsSpec"]
    node = serve(max_concurrent=1, max_queue=4)
    for number in range(3):
        node.send_raw(str(number), script=[{"gate": "open"}])
    node.pulse.engine.step(running=1, waiting=5)
    wait_until(
        lambda: re.findall(f"^{name}.*", node.http.get("/metrics").text, re.M) == [f"{name} 7.0"]
    )
    node.open_gate("open")


@covers("inferpulse status=", "docs/export.md")
def test_the_console_line_is_what_one_request_prints(block, capsys, serve):
    node, printed = serve(export=inferpulse.ExportConfig(console=True, export_interval=0.05)), []
    node.ended(node.post(stream=True))

    def line_is_printed():
        printed.append(capsys.readouterr().out)
        return re.search(pattern, "".join(printed))

    time, fields = block.text.split(" ", 1)
    pattern = re.sub(r"\d", r"\\d", time) + " " + re.escape(fields)
    wait_until(line_is_printed, what=block.text)


@covers("agent-check", "docs/guarantees.md")
@pytest.mark.system("haproxy")
def test_haproxy_routes_by_our_health_and_weighs_by_our_agent(block, serve, tmp_path):
    agent, front, stats = free_port(), free_port(), free_port()
    node = serve(agent_port=agent, max_concurrent=4)
    ports = {"8000": node.port, "9000": agent}
    lines = re.sub(r"\b\d{4}\b", lambda port: str(ports[port[0]]), block.text)
    (tmp_path / "haproxy.cfg").write_text(HAPROXY_HEAD.format(front=front, stats=stats) + lines)

    def weight():
        with socket.create_connection(("127.0.0.1", stats), 30) as connection:
            connection.sendall(b"get weight llm/a\n")
            return int(connection.recv(100).split()[0])

    command = [program("haproxy"), "-db", "-f", "haproxy.cfg"]
    with ProcessServer(command, tmp_path, port=front) as balancer:
        assert balancer.wait_until_ready(30).stream(script=[{"gate": "open"}]).status_code == 200
        wait_until(lambda: weight() == 75)
        node.open_gate("open")
        node.pulse.engine.asleep()
        wait_until(lambda: "No server is available" in balancer.http.get("/health").text)


@covers("mode: proxy", "docs/deployment.md")
@pytest.mark.system("helm")
def test_the_helm_values_give_a_proxy_beside_its_upstream(block):
    values = yaml.safe_load(block.text)
    objects = render(values)
    for found in objects.values():
        kubernetes_validate.validate(found, "1.29", strict=True)
    pod = objects["Deployment"]["spec"]["template"]["spec"]
    (proxy,), (upstream,) = pod["containers"], pod["initContainers"]
    assert values["proxy"]["upstream"].items() <= upstream.items()
    port = upstream["args"][upstream["args"].index("--port") + 1]
    assert f"http://127.0.0.1:{port}" in " ".join(proxy["args"])
    volumes = {volume["name"] for volume in pod["volumes"]}
    assert {mount["name"] for mount in upstream["volumeMounts"]} <= volumes
    variables = {one["name"]: one.get("value") for one in proxy["env"]}
    for name, value in values["settings"].items():
        assert name in inferpulse.Config.model_fields
        assert variables[f"INFERPULSE_{name.upper()}"] == str(value)


class PodScraper(Prometheus):
    """Labels its one target as the Prometheus Operator labels a pod."""

    def __init__(self, folder, port):
        target = {"targets": [f"127.0.0.1:{port}"], "labels": {"namespace": "ml", "pod": "llm-0"}}
        job = {"job_name": "inferpulse", "scrape_interval": "250ms", "static_configs": [target]}
        (folder / "prometheus.yml").write_text(yaml.safe_dump({"scrape_configs": [job]}))
        command = [program("prometheus"), "--web.listen-address=127.0.0.1:{port}"]
        # Debian's build would otherwise use the system's own files.
        command += [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"]
        ProcessServer.__init__(self, command, folder)


@covers("serverAddress", "docs/deployment.md")
@pytest.mark.system("prometheus")
def test_kedas_query_gives_one_number(block, serve, tmp_path):
    (trigger,) = yaml.safe_load(block.text)
    node = serve()
    node.send_raw("held", script=[{"gate": "open"}])
    node.reached("held", "request_admitted")
    node.pulse.engine.step(running=1, waiting=3)
    wait_until(lambda: node.metric("inferpulse_requests_waiting") == 3)
    with PodScraper(tmp_path, node.port) as prometheus:
        (sample,) = wait_until(
            lambda: prometheus.query(trigger["metadata"]["query"]), 60, "a scrape"
        )
    node.open_gate("open")
    assert sample["value"][1] == "3"


@covers("seriesQuery", "docs/deployment.md")
@pytest.mark.system("prometheus")
def test_the_adapters_queries_give_each_pods_queue(block, serve, tmp_path):
    """Prometheus is real. The adapter needs a cluster, so its template is filled in here."""
    (rule,) = yaml.safe_load(block.text)
    node = serve(max_concurrent=1, max_queue=4)
    for number in range(3):
        node.send_raw(str(number), script=[{"gate": "open"}])
    wait_until(lambda: node.metric("inferpulse_requests_waiting") == 2)
    with PodScraper(tmp_path, node.port) as prometheus:
        (series,) = wait_until(lambda: prometheus.query(rule["seriesQuery"]), 60, "a scrape")
        assert rule["resources"]["overrides"].keys() <= series["metric"].keys()
        parts = {
            "Series": series["metric"]["__name__"],
            "LabelMatchers": 'namespace="ml",pod="llm-0"',
            "GroupBy": "pod",
        }
        query = re.sub(r"<<\.(\w+)>>", lambda name: parts[name[1]], rule["metricsQuery"])
        (sample,) = prometheus.query(query)
    node.open_gate("open")
    assert (sample["metric"], sample["value"][1]) == ({"pod": "llm-0"}, "2")
