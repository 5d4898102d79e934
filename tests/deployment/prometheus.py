"""A real Prometheus that scrapes real nodes."""

import contextlib

import httpx
import yaml

from tests.deployment.programs import ALERTS, DOCKER, program
from tests.support.servers import ProcessServer
from tests.support.waiting import wait_until

SCRAPE = "250ms"
METRICS_TOKEN = "test-metrics-token"


class Prometheus(ProcessServer):
    """With Compose's configuration, but for the targets and the pace."""

    def __init__(self, folder, *ports):
        config = yaml.safe_load((DOCKER / "compose/prometheus.yaml").read_text())
        config["global"]["scrape_interval"] = SCRAPE
        config["rule_files"] = [str(ALERTS)]
        (job,) = config["scrape_configs"]
        job["static_configs"] = [{"targets": [f"127.0.0.1:{port}" for port in ports]}]
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        (folder / "scrape").mkdir(exist_ok=True)
        (folder / "scrape/token").write_text(f"{METRICS_TOKEN}\n")
        super().__init__(
            [
                program("prometheus"),
                "--web.listen-address=127.0.0.1:{port}",
                f"--config.file={folder}/prometheus.yml",
                "--enable-feature=exemplar-storage",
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
