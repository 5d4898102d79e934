"""The delays that need no step log."""

import gc
import threading
import time

import pytest
from fastapi.responses import StreamingResponse

from tests.support.client import lost
from tests.support.frames import DONE, ROLE, STOP, TOKEN
from tests.support.scripted_app import create_app
from tests.support.waiting import wait_until


def test_a_wait_for_admission(serve, clock):
    node = serve(clock=clock, max_concurrent=1, max_queue=1)
    node.send_raw("first", before=[{"gate": "go"}])
    node.reached("first", "request_admitted")
    node.send_raw("second")
    node.reached("second", "request_queued")
    clock.advance(3)
    expected = {
        "cause": "admission",
        "seconds": 3,
        "start_s": 0,
        "request_id": None,
        "tenant": None,
    }
    assert node.timeline("second")["delays"] == [expected]
    node.open_gate("go")
    timeline = node.ended("second")
    assert timeline["delays"] == [expected]
    assert timeline["gpu_seconds"] is timeline["delayed_others_s"] is None
    assert node.metric("inferpulse_lost_time_seconds_total", cause="admission") == 3
    assert node.metric("inferpulse_lost_time_seconds_total", cause="kv_full") == 0


def test_with_no_step_log_a_gap_is_unexplained_while_it_lasts_and_afterwards(serve, clock):
    node = serve(clock=clock)
    node.send_raw(
        "gap", stream=True, script=[TOKEN, TOKEN, TOKEN, {"gate": "go"}, TOKEN, STOP, DONE]
    )
    wait_until(lambda: "go" in node.app.state.waiting)
    clock.advance(4)
    running = node.timeline("gap")
    node.open_gate("go")
    for timeline in (running, node.ended("gap")):
        assert timeline["longest_gap_s"] == 4
        assert [(d["cause"], d["seconds"]) for d in timeline["delays"]] == [("unexplained", 4)]


def test_a_stream_that_is_slow_throughout_has_no_delay(serve, clock):
    node = serve(clock=clock)
    script = [step for number in range(5) for step in (TOKEN, {"gate": str(number)})]
    node.send_raw("steady", stream=True, script=[*script, TOKEN, STOP, DONE])
    for number in range(5):
        wait_until(lambda number=number: str(number) in node.app.state.waiting)
        clock.advance(1)
        node.open_gate(str(number))
    assert node.ended("steady")["delays"] == []


@pytest.mark.parametrize("leaves", [False, True])
def test_a_client_that_does_not_read(serve, clock, leaves):
    node = serve(clock=clock)
    script = [ROLE, {"repeat": TOKEN * 500, "times": 500}, STOP, DONE]
    client = node.send_raw("slow", stream=True, script=script)
    node.reached("slow", "first_token_produced")
    clock.advance(5)
    assert lost(node.timeline("slow"), "slow_client") == 5
    watch = node.pulse._get_runtime().loop_watch
    checks = watch.checks
    wait_until(lambda: watch.checks > checks)
    if leaves:
        client.close()
    while not leaves and b"[DONE]" not in client.recv(2**20):
        pass
    timeline = node.ended("slow")
    assert [(d["cause"], d["seconds"]) for d in timeline["delays"]] == [("slow_client", 5)]
    assert "lost 5.0 s because the client read slowly" in timeline["explanation"]


class SlowToFree:
    """Holds up the collection that frees it."""

    def __init__(self, hold):
        self.cycle, self.hold = self, hold

    def __del__(self):
        self.hold()


@pytest.mark.parametrize("collecting", [False, True])
def test_a_blocked_event_loop_and_whether_it_was_collecting(serve, collecting):
    app, held = create_app(), []

    def hold():
        began = time.monotonic()
        threading.Event().wait(1)  # the fault: a blocking call on the loop
        held.append(time.monotonic() - began)

    @app.post("/v1/rerank")
    async def stream():
        async def frames():
            yield TOKEN
            if collecting:
                SlowToFree(hold)
                gc.collect(0)
            else:
                hold()
            yield TOKEN + STOP + DONE

        return StreamingResponse(frames(), media_type="text/event-stream")

    node = serve(app)
    node.send_raw("bystander", before=[{"gate": "go"}])
    node.reached("bystander", "request_admitted")
    blocker = node.post("/v1/rerank")
    node.open_gate("go")
    for timeline in (node.ended("bystander"), node.ended(blocker)):
        assert held[0] - 0.05 <= lost(timeline, "server_busy") <= timeline["duration_s"]
        assert ("garbage collection" in timeline["explanation"]) == collecting
        assert ("gc.freeze()" in timeline["advice"]) == collecting
        assert lost(timeline, "unexplained") == pytest.approx(0, abs=0.1)
