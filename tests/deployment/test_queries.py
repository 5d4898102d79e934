"""The dashboard's and the alerts' queries, on a real Prometheus that scrapes real nodes."""

import contextlib
import json
import re

import httpx
import yaml

from tests.deployment.programs import ALERTS, DASHBOARD, DOCKER, alert_rules, program, render
from tests.support import fake_nvml, frames
from tests.support.servers import BIN, ProcessServer
from tests.support.vllm_server import MODEL, SCRIPTED, VllmServer
from tests.support.waiting import wait_until

SCRAPE = "250ms"


class Prometheus(ProcessServer):
    """With Compose's configuration, but for the targets and the pace."""

    def __init__(self, folder, *ports):
        config = yaml.safe_load((DOCKER / "compose/prometheus.yaml").read_text())
        config["global"]["scrape_interval"] = SCRAPE
        config["rule_files"] = [str(ALERTS)]
        (job,) = config["scrape_configs"]
        job["static_configs"] = [{"targets": [f"127.0.0.1:{port}" for port in ports]}]
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        super().__init__(
            [
                program("prometheus"),
                "--web.listen-address=127.0.0.1:{port}",
                f"--config.file={folder}/prometheus.yml",
                f"--storage.tsdb.path={folder}/data",
            ],
            folder,
        )

    def query(self, expression, **options):
        """The samples that are numbers."""
        with contextlib.suppress(httpx.TransportError):
            response = self.http.post("/api/v1/query", data={"query": expression, **options})
            if response.status_code != 503:  # it is still starting
                assert response.status_code == 200, (expression, response.text)
                return [s for s in response.json()["data"]["result"] if s["value"][1] != "NaN"]
        return []

    def wait_for_data(self, expressions, meanwhile=lambda: None):
        waiting = set(expressions)

        def all_answered():
            meanwhile()
            waiting.difference_update([one for one in waiting if self.query(one)])
            return not waiting

        with contextlib.suppress(TimeoutError):
            wait_until(all_answered, 60)
        assert not waiting


def test_every_query_of_the_dashboard_and_the_autoscaler_returns_data(
    tmp_path, fake_driver, collector, serve
):
    dashboard = json.loads(DASHBOARD.read_text())
    command = [BIN / "inferpulse", "serve", MODEL, *SCRIPTED]
    with_gpus = serve(export=collector.export(), gpu_interval=0.1)
    with (
        VllmServer(command, tmp_path) as vllm,
        Prometheus(tmp_path, vllm.port, with_gpus.port) as prometheus,
    ):
        vllm.wait_until_ready()
        with_gpus.admin.post("/pulse/drain").raise_for_status()

        def send_requests():
            vllm.chat(max_tokens=5)
            with_gpus.post()

        # As Grafana fills them in with "All" chosen. One may use those before it.
        variables = {"$__rate_interval": "1m"}

        def filled(query):
            return re.sub(r"\$\w+", lambda name: variables[name[0]], query)

        prometheus.wait_for_data(["count(inferpulse_node_status == 1) == 2"])
        for variable in dashboard["templating"]["list"]:
            if variable["type"] == "query":
                selector, label = re.fullmatch(
                    r"label_values\((.*), (\w+)\)", variable["query"]
                ).groups()
                found = {sample["metric"][label] for sample in prometheus.query(filled(selector))}
                variables[f"${variable['name']}"] = "|".join(found)

        targets = [target for panel in dashboard["panels"] for target in panel.get("targets", [])]
        values = {
            "image": {"repository": "a"},
            "vllm": {"model": "b"},
            "autoscaling": {"enabled": True},
        }
        (metric,) = render(values)["HorizontalPodAutoscaler"]["spec"]["metrics"]
        queries = [filled(target["expr"]) for target in targets]
        prometheus.wait_for_data([*queries, metric["pods"]["metric"]["name"]], send_requests)
        for target in targets:
            labels = set(re.findall(r"\{\{(\w+)\}\}", target["legendFormat"]))
            assert labels <= set(prometheus.query(filled(target["expr"]))[0]["metric"]), target


def test_every_alerts_query_is_empty_on_a_healthy_node_and_finds_a_real_fault(
    tmp_path, fake_driver, collector, serve, clock
):
    queries = {name: rule["expr"] for name, rule in alert_rules().items()}
    checks = {"weights": True}
    node = serve(
        export=collector.export(export_timeout=0.5),
        gpu_interval=0.1,
        clock=clock,
        prepare=lambda pulse: pulse.add_check("weights", lambda: checks["weights"]),
    )

    def answer_after(seconds):
        gate = str(len(node.app.state.waiting))
        response = node.stream(script=[frames.ROLE, {"gate": gate}, *frames.ANSWER[1:]])
        wait_until(lambda: gate in node.app.state.waiting)
        clock.advance(seconds)
        node.open_gate(gate)
        response.read()

    with Prometheus(tmp_path, node.port) as prometheus:

        def expect(*alerts, meanwhile=lambda: None):
            expressions = [queries.pop(f"Inferpulse{alert}") for alert in alerts]
            prometheus.wait_for_data(expressions, meanwhile)

        healthy = ["rate(gen_ai_server_time_to_first_token_seconds_count[1m]) > 0", "hw_status"]
        prometheus.wait_for_data([*healthy, "inferpulse_exporter_up"], lambda: answer_after(0.1))
        assert [name for name, query in queries.items() if prometheus.query(query)] == []

        expect("SlowFirstToken", meanwhile=lambda: answer_after(8))
        expect("HighFailureRate", meanwhile=lambda: node.post(json={}, status=500))
        node.post(before=[{"raise": "CUDA out of memory. Tried to allocate 2.00 GiB."}])
        expect("OutOfMemory")
        node.reached(node.stream(script=[frames.TOKEN, {"gate": "never"}]), "first_token_produced")
        collector.mode, checks["weights"] = "unavailable", False
        expect("Stalled", "Unavailable", "ExporterDown", meanwhile=lambda: clock.advance(1))
        fake_driver.gpus[0].remap_pending, fake_driver.gpus[1].error = 1, fake_nvml.LOST
        expect("DeviceDegraded", "DeviceFault")
        collector.mode = "accept"
        node.close()
        expect("Down")
        assert prometheus.query(queries.pop("InferpulseNotScraped"), time="2020-01-01T00:00:00Z")
    assert not queries
