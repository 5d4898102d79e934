"""What an engine of the user's own can say of its state."""

import httpx

OOM = RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB. secret")


def test_a_fault_is_unready_at_once_and_gains_its_cause_later(serve):
    node = serve()
    node.pulse.engine.faulted()
    assert node.health() == (503, "unavailable", ["engine_faulted"])
    assert node.health("/health/live")[0] == 200
    assert not node.events.of("recoverable_native_failure")
    node.pulse.engine.faulted(ConnectionError("secret"))
    node.events.wait_for("recoverable_native_failure", error_type="ConnectionError")
    assert "ConnectionError" in node.state()["node"]["warnings"]["engine_faulted"]
    node.pulse.engine.recovered()
    assert node.health() == (200, "accepting", [])
    assert "engine_faulted" not in node.state()["node"]["warnings"]
    assert "secret" not in repr(list(node.events))


def test_the_node_is_unready_before_a_faults_cause_is_published(serve):
    node = serve()
    node.pulse.engine.faulted(ConnectionError())
    cause = node.events.wait_for("recoverable_native_failure")
    assert node.events.wait_for("node_unavailable").seq < cause.seq


def test_an_oom_that_the_engine_survives_only_degrades_the_node(serve):
    node = serve()
    node.pulse.engine.ran_out_of_memory(OOM)
    event = node.events.wait_for("out_of_memory_condition", requested_bytes=2 * 2**30)
    assert event.source == "engine"
    assert node.health() == (200, "degraded", ["out_of_memory"])
    assert "secret" not in repr(list(node.events))


def test_while_it_warms_up_the_node_is_starting_and_refuses_nothing(serve):
    warm = []
    node = serve(
        max_concurrent=1, prepare=lambda pulse: pulse.engine.warming_up(lambda: bool(warm))
    )
    own = [node.stream(script=[{"gate": "open"}]) for _ in range(2)]
    assert [answer.status_code for answer in own] == [200, 200]
    assert (node.health(), node.state()["in_flight"]) == ((503, "starting", ["starting"]), 0)
    node.open_gate("open")
    warm.append(True)
    assert node.ended(node.post(stream=True))["outcome"] == "completed"
    assert node.health() == (200, "accepting", [])


def test_a_request_from_another_host_is_tracked_during_the_warm_up(serve):
    node = serve(prepare=lambda pulse: pulse.engine.warming_up(lambda: False))
    with httpx.Client(transport=httpx.HTTPTransport(local_address="127.0.0.2")) as elsewhere:
        answer = elsewhere.post(f"{node.url}/v1/chat/completions", json={})
    assert node.ended(answer)["outcome"] == "completed"
