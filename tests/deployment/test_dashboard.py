import json
import re

import pytest

from tests.deployment.programs import DASHBOARD, render
from tests.deployment.prometheus import METRICS_TOKEN, Prometheus
from tests.support.engine_server import MODEL
from tests.support.servers import BIN
from tests.support.vllm_server import SCRIPTED, VllmServer

pytestmark = pytest.mark.system("helm", "prometheus")


def test_every_query_of_the_dashboard_and_the_autoscaler_returns_data(
    tmp_path, fake_driver, collector, serve
):
    dashboard = json.loads(DASHBOARD.read_text())
    command = [BIN / "inferpulse", "serve", MODEL, *SCRIPTED]
    with_gpus = serve(export=collector.export(), gpu_interval=0.1)
    with (
        VllmServer(
            command,
            tmp_path,
            tenant_from="api_key",
            metrics_token=METRICS_TOKEN,
            first_token_target=60,
            admission="adaptive",
        ) as vllm,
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
            "persistence": {"enabled": False},
        }
        (metric,) = render(values)["HorizontalPodAutoscaler"]["spec"]["metrics"]
        queries = [filled(target["expr"]) for target in targets]
        prometheus.wait_for_data([*queries, metric["pods"]["metric"]["name"]], send_requests)
        for target in targets:
            labels = set(re.findall(r"\{\{(\w+)\}\}", target["legendFormat"]))
            assert labels <= set(prometheus.query(filled(target["expr"]))[0]["metric"]), target
        histogram = {"query": "gen_ai_server_time_to_first_token_seconds_bucket"}
        series = prometheus.http.get("/api/v1/query_exemplars", params=histogram).json()["data"]
        exemplar = series[0]["exemplars"][-1]
        timeline = vllm.timeline(exemplar["labels"]["request_id"])
        assert timeline["ttft_s"] == pytest.approx(float(exemplar["value"]))
