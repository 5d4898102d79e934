import threading

import pytest
from fastapi import Response
from fastapi.middleware.trustedhost import TrustedHostMiddleware

from tests.support.client import ending
from tests.support.frames import ANSWER, ROLE, TOKEN, sse
from tests.support.scripted_app import create_app
from tests.support.waiting import wait_until

HEALTHY = (200, "accepting", [])
HOLD = {"gate": "never"}
DECODING = [{"hook": "tokens"}, TOKEN]


def hold(node, **body):
    waiting = len(node.app.state.waiting)
    response = node.stream(**body)
    wait_until(lambda: len(node.app.state.waiting) > waiting)
    return response


def test_a_frozen_engine_is_unready_once_and_ready_at_its_next_step(serve, clock):
    node = serve(clock=clock)
    node.pulse.engine.step()
    clock.advance(3600)
    assert node.health() == HEALTHY
    hold(node, script=[*DECODING, HOLD])
    clock.advance(59)
    assert node.health() == HEALTHY
    clock.advance(2)
    assert node.health() == node.health("/health/ready") == (503, "unavailable", ["engine_stalled"])
    assert node.health("/health/live")[0] == node.post().status_code == 200
    clock.advance(600)
    assert len(node.events.of("node_unavailable")) == 1
    node.pulse.engine.step()
    assert node.health() == HEALTHY


def test_a_long_prefill_that_steps_is_no_stall(serve, clock):
    node = serve(clock=clock)
    hold(node, script=[{"hook": "prefill_started"}, HOLD])
    for _ in range(10):
        node.pulse.engine.step(running=1)
        clock.advance(50)
    assert node.events.kinds().count("node_accepting_requests") == 1
    assert node.health() == HEALTHY


def test_clients_who_give_up_early_do_not_hide_a_hang(serve, clock):
    node = serve(clock=clock, restart_on=["engine_stalled"])
    node.pulse.engine.step()
    for _ in range(3):
        response = hold(node, script=[{"hook": "queued"}, HOLD])
        clock.advance(25)
        response.close()
        node.ended(response)
    assert node.health("/health/live") == (503, "unavailable", ["engine_stalled"])


def test_a_last_busy_sample_leaves_no_stall_gauge_or_refusal_behind(serve, clock):
    node = serve(clock=clock, max_kv_usage=0.9)
    response = hold(node, script=[*DECODING, HOLD])
    node.pulse.engine.step(running=8, waiting=5, kv_usage=0.99)
    assert node.metric("inferpulse_engine_running_sequences") == 8
    response.close()
    wait_until(lambda: node.app.state.stopped)
    clock.advance(600)
    assert node.health() == HEALTHY
    assert node.metric("inferpulse_requests_in_flight") == 0
    assert node.metric("inferpulse_engine_running_sequences") == 0
    assert node.metric("inferpulse_kv_cache_usage_ratio") is None
    assert node.events.of("cache_pressure_cleared")
    assert node.post().status_code == 200


def test_a_sleeping_engine_is_live_unready_and_not_stalled(serve, clock):
    node = serve(clock=clock)
    node.pulse.engine.step()
    hold(node, script=[{"hook": "queued"}, HOLD])
    node.pulse.engine.asleep()
    clock.advance(600)
    assert node.health("/health/live") == (200, "unavailable", ["engine_asleep"])
    node.pulse.engine.awake()
    clock.advance(1)
    assert node.health() == HEALTHY


def test_a_dead_engine_fails_liveness_and_refuses_the_queued_and_the_new(serve):
    node = serve(max_concurrent=1, max_queue=1)
    running = hold(node, script=[*DECODING, {"gate": "die"}, {"raise": "gone"}])
    node.send_raw("queued")
    node.reached("queued", "request_queued")
    node.pulse.engine.died(RuntimeError("boom"))
    assert node.health("/health/live") == (503, "unavailable", ["engine_dead"])
    assert ending(node.ended("queued")) == ("rejected", "unavailable")
    refused = node.post()
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    node.open_gate("die")
    assert ending(node.ended(running)) == ("failed", "engine_dead")


def test_without_hooks_silent_streams_degrade_until_one_advances(serve, clock):
    node = serve(clock=clock)
    hold(node, script=[TOKEN, {"gate": "ping"}, ": keep-alive\n\n", {"gate": "go"}, TOKEN, HOLD])
    clock.advance(40)
    node.open_gate("ping")
    wait_until(lambda: "go" in node.app.state.waiting)
    clock.advance(22)
    assert node.health() == (200, "degraded", ["streams_stalled"])
    node.open_gate("go")
    wait_until(lambda: "never" in node.app.state.waiting)
    clock.advance(1)
    assert node.health() == HEALTHY
    assert node.events.of("degraded_operation_entered", reasons=["streams_stalled"])
    assert node.events.of("degraded_operation_exited")


def test_a_slow_reader_and_a_call_that_does_not_stream_are_no_stalls(serve, clock):
    node = serve(clock=clock)
    node.send_raw("whole", before=[HOLD])
    node.send_raw("slow", stream=True, script=[ROLE, {"repeat": TOKEN * 500, "times": 5000}])
    node.reached("slow", "first_token_produced")
    clock.advance(600)
    assert node.health() == HEALTHY
    assert "the client read slowly" in node.timeline("slow")["explanation"]


def test_an_engine_that_waits_for_a_slow_reader_is_not_stalled(serve, clock):
    node = serve(clock=clock)
    node.pulse.engine.step()
    node.send_raw("slow", stream=True, script=[*DECODING, {"repeat": TOKEN * 500, "times": 5000}])
    node.reached("slow", "first_token_produced")
    clock.advance(600)
    assert node.health() == HEALTHY


def test_a_run_of_500s_degrades_and_lowers_capacity_but_client_errors_do_not(serve, clock):
    node = serve(clock=clock)
    for _ in range(10):
        node.ended(node.post(json={}, status=400))
        node.ended(node.post(script=[sse({"error": {"code": 400}})]))
    assert (node.health(), node.state()["capacity"]["headroom"]) == (HEALTHY, 1)
    for recover in (lambda: node.ended(node.post(script=ANSWER)), lambda: clock.advance(61)):
        for _ in range(5):
            assert node.ended(node.post(json={}, status=500))["outcome"] == "failed"
        assert node.health() == (200, "degraded", ["failure_streak"])
        assert node.state()["capacity"]["headroom"] == 0.25
        recover()
        assert node.health() == HEALTHY


def test_checks_join_readiness_each_on_its_own(serve):
    node, results = serve(), {"disk": False, "cache": False}

    async def cache():
        if not results["cache"]:
            raise OSError("a secret address")

    node.pulse.add_check("disk", lambda: results["disk"], interval=0.01)
    node.pulse.add_check("cache", cache, interval=0.01)
    assert node.health() == (503, "unavailable", ["check_failed"])
    assert "secret" not in repr(node.state())
    results["disk"] = True
    wait_until(lambda: node.state()["node"]["failed_checks"] == ["cache"])
    assert (node.health()[0], node.post().status_code) == (503, 200)
    results["cache"] = True
    wait_until(lambda: node.health() == HEALTHY)
    with pytest.raises(ValueError, match="taken"):
        node.pulse.add_check("disk", print)


def test_a_hung_check_fails_by_timeout_and_is_not_piled_up(serve):
    release, calls = threading.Event(), []

    def hung():
        calls.append(1)
        release.wait()

    node = serve(prepare=lambda pulse: pulse.add_check("hung", hung, interval=0.001, timeout=0.01))
    assert "no answer" in node.events.wait_for("warning_raised", key="check:hung").data["message"]
    assert [node.health()[0] for _ in range(30)] == [503] * 30
    assert len(calls) == 1
    release.set()
    wait_until(lambda: node.health() == HEALTHY)


@pytest.mark.parametrize("lifespan", ["on", "off"])
def test_wrapping_never_turns_the_apps_503_into_a_200(serve, lifespan):
    app, status = create_app(), [503]
    app.get("/health")(lambda: Response(status_code=status[0]))
    node = serve(app, uvicorn={"lifespan": lifespan})
    assert node.health()[0] == 503
    assert "node_accepting_requests" not in node.events.kinds()
    status[0] = 200
    wait_until(lambda: node.health() == HEALTHY)


def test_the_apps_health_is_found_behind_a_host_check(serve):
    app = create_app()
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1"])
    app.get("/health")(lambda: Response(status_code=503))
    node = serve(app)
    assert wait_until(lambda: node.health()[0] == 503)


def test_off_the_main_thread_signals_are_left_alone_and_that_is_said(serve):
    assert serve().events.of("fallback_applied", feature="signals")
    assert not serve(handle_signals="off").events.of("fallback_applied")
