import pytest

from tests.deployment.programs import alert_rules
from tests.deployment.prometheus import Prometheus
from tests.support import fake_nvml, frames
from tests.support.waiting import wait_until

pytestmark = pytest.mark.system("prometheus")


def test_every_alerts_query_is_empty_on_a_healthy_node_and_finds_a_real_fault(
    tmp_path, fake_driver, collector, serve, clock
):
    queries = {name: rule["expr"] for name, rule in alert_rules().items()}
    checks = {"weights": True}
    node = serve(
        export=collector.export(export_timeout=0.5),
        gpu_interval=0.1,
        clock=clock,
        first_token_target=1,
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
        # A scrape gets only its interval to answer, which a busy machine can miss.
        wait_until(lambda: not prometheus.query(queries["InferpulseDown"]))
        assert {name for name in queries if prometheus.query(queries[name])} <= {"InferpulseDown"}

        expect("SlowFirstToken", "TargetsBurning", meanwhile=lambda: answer_after(8))
        expect("HighFailureRate", meanwhile=lambda: node.post(json={}, status=500))
        node.post(before=[{"oom": "CUDA out of memory. Tried to allocate 2.00 GiB."}])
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
