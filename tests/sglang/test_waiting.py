"""Why a request waits, where a count of the slots does not say."""

import pytest

from tests.support.client import lost
from tests.support.interference import Call, leave_idle_and_clean, streaming
from tests.support.sglang_server import SCRIPTED, SCRIPTED_ENV, SglangServer, serve_command
from tests.support.waiting import wait_until

MICROBATCH = 4


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    command = serve_command(*SCRIPTED, "--max-total-tokens", 4000, "--max-running-requests", 16)
    command += ["--pp-max-micro-batch-size", MICROBATCH, "--min-free-slots-delay", 2]
    options = {"env": SCRIPTED_ENV, "preloaded": True, "tenant_from": "header:x-team"}
    with SglangServer(command, tmp_path_factory.mktemp("waiting"), **options) as server:
        yield server.start()


@pytest.fixture(autouse=True)
def _idle_and_clean_afterwards(server):
    yield
    leave_idle_and_clean(server)


def test_a_wait_for_several_free_slots_is_a_full_batch(server):
    streaming(server, MICROBATCH - 1, "many", output=3000)
    late = Call(server, "chat", output=1)
    wait_until(lambda: lost(late.timeline, "batch_full", tenant="many") > 1)
    timeline = late.leave()
    assert lost(timeline, "kv_full") == 0
    assert timeline["advice"].startswith(f"Raise --pp-max-micro-batch-size (now {MICROBATCH})")


def test_a_full_cache_is_not_taken_for_the_slots_that_were_short_before(server):
    streams = streaming(server, MICROBATCH - 1, "many", prompt=700, output=3000)
    late = Call(server, "chat", 3000, 1)
    wait_until(lambda: lost(late.timeline, "batch_full"))
    streams.pop().leave()
    wait_until(lambda: lost(late.timeline, "kv_full", tenant="many") > 0.5)
