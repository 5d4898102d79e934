"""The example of docs/ray.md on a real cluster. Tests that end a replica come last."""

import collections
import contextlib
import ipaddress

import httpx
import openai
import psutil
import pytest

from tests.support.collector import plain
from tests.support.waiting import wait_until


def ask(client, prompt):
    messages = [{"role": "user", "content": prompt}]
    return client.chat.completions.create(model="any", messages=messages, stream=True)


def answer(client, prompt):
    """The pid of the replica that answered, and the rest of its text."""
    text = "".join(chunk.choices[0].delta.content or "" for chunk in ask(client, prompt))
    pid, _, rest = text.partition(" ")
    return int(pid), rest


def answers_by_replica(client, other_than=None):
    """Asks until two replicas have answered."""
    counts = collections.Counter()

    def two_have_answered():
        with contextlib.suppress(*([openai.InternalServerError] if other_than else [])):
            pid, text = answer(client, "one two")
            assert text == "one two"
            assert pid != other_than
            counts[pid] += 1
        return len(counts) == 2

    wait_until(two_have_answered, 90)
    return counts


def exported(cluster, pid):
    """A replica's newest resource, and its count of each outcome that has occurred."""
    for request in reversed(list(cluster.collector.received["metrics"])):
        for group in request.resource_metrics:
            resource = plain(group.resource.attributes)
            if resource.get("process.pid") == pid:
                outcomes = collections.Counter()
                for metric in (m for scope in group.scope_metrics for m in scope.metrics):
                    if metric.name == "inferpulse.requests":
                        for point in metric.sum.data_points:
                            count = point.as_int or point.as_double
                            outcomes[plain(point.attributes)["outcome"]] += count
                return resource, +outcomes
    return {}, collections.Counter()


def state_at(cluster, prefix):
    response = cluster.admin.get(f"{prefix}/pulse/state")
    return response.json() if response.status_code == 200 else None


def test_the_cluster_keeps_to_loopback(cluster):
    processes = psutil.Process(cluster.process.pid).children(recursive=True)
    sockets = [socket for process in processes for socket in process.net_connections()]
    assert cluster.port in {socket.laddr.port for socket in sockets}
    for socket in sockets:
        address = ipaddress.ip_address(socket.laddr.ip)
        assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, socket


def test_two_replicas_stream_and_each_exports_only_its_own_requests(cluster):
    counts = answers_by_replica(cluster.openai())
    for pid, count in counts.items():
        wait_until(lambda: exported(cluster, pid)[1] == {"completed": count})  # noqa: B023
    assert len({exported(cluster, pid)[0]["service.instance.id"] for pid in counts}) == 2


def test_a_client_that_leaves_is_one_cancelled_request(cluster):
    with ask(cluster.openai(), "hang") as stream:
        pid = int(next(stream).choices[0].delta.content)
    timeline = cluster.ended(stream.response)
    assert timeline["outcome"] == "cancelled"
    # Ray both cancels the handler and sends it a disconnect, and either may come first.
    assert timeline["reason"] in ("server_cancelled", "client_disconnected")
    wait_until(lambda: exported(cluster, pid)[1]["cancelled"])
    resource, outcomes = exported(cluster, pid)
    assert (outcomes["cancelled"], outcomes["failed"]) == (1, 0)
    state = wait_until(
        lambda: (s := cluster.state())["instance"] == resource["service.instance.id"] and s
    )
    assert (state["in_flight"], state["totals"]["received"]) == (0, outcomes.total())
    assert state["events"]["internal_errors"] == {}


@pytest.mark.parametrize(
    ("prefix", "engine"), [("", "my_model"), ("/main", "in_main"), ("/bare", "bare")]
)
def test_the_class_holds_the_pulse_that_serves(cluster, prefix, engine):
    assert state_at(cluster, prefix)["engine"]["name"] == engine


def test_requests_under_a_route_prefix_are_tracked(cluster):
    assert "x-pulse-request-id" in cluster.post("/main/v1/chat/completions").headers
    wait_until(lambda: state_at(cluster, "/main")["totals"]["completed"] == 1)


def test_ray_replaces_the_replica_that_reports_itself_dead_and_no_other(cluster):
    client = cluster.openai()
    before = answers_by_replica(client)
    stream = ask(client, "crash")
    dead = int(next(stream).choices[0].delta.content)
    with pytest.raises((openai.APIError, httpx.TransportError)):
        list(stream)
    after = answers_by_replica(client, other_than=dead)
    assert after.keys() & before.keys() == before.keys() - {dead}
    wait_until(lambda: not psutil.pid_exists(dead))
    wait_until(lambda: "This node needs a restart: engine_dead." in cluster.log)
    # Published as the lifespan ends, so it shows that Ray's shutdown flushed our exports.
    instance = exported(cluster, dead)[0]["service.instance.id"]
    stops = [log for log in cluster.collector.logs() if "node_stopped" in log.event_name]
    assert instance in [plain(log.attributes)["inferpulse.instance"] for log in stops]


def test_a_death_that_a_function_of_the_module_reports_reaches_ray_too(cluster):
    first = state_at(cluster, "/bare")["instance"]
    cluster.http.get("/bare/crash").raise_for_status()
    wait_until(lambda: (state := state_at(cluster, "/bare")) and state["instance"] != first, 90)
    assert cluster.health("/bare/health/live") == (200, "accepting", [])
