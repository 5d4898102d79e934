"""An incident counts the requests of the whole node, whichever worker had the fault."""

from inferpulse.companion.store.incident_files import read_incident
from tests.support.servers import ProcessServer
from tests.support.waiting import wait_until
from tests.workers.multi_worker import UVICORN, wait_for_workers


def test_an_incident_counts_every_workers_requests_at_each_trigger(tmp_path):
    with ProcessServer(UVICORN, tmp_path) as server:
        failing, other = wait_for_workers(server.wait_until_ready())

        def incident_counts(number):
            found = [read_incident(path) for path in server.state_dir.glob("incidents/*.json")]
            return found and found[0]["in_flight"] == number and found[0]

        for held, struck in ((2, 3), (4, 6)):
            for _ in range(2):
                other.begin().getresponse()
            wait_until(lambda held=held: server.state()["in_flight"] == held)
            failing.begin(before=[{"oom": "CUDA out of memory"}]).getresponse()
            incident = wait_until(lambda struck=struck: incident_counts(struck))
            assert f"; {struck} requests were in flight" in incident["summary"]
        assert len(incident["requests"]) == 6
