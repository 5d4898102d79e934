"""Why a request waits, on a hybrid cache, where a count of tokens does not say what fits."""

import pytest

from tests.support.client import lost
from tests.support.engine_server import MODEL, Controls
from tests.support.interference import Call, leave_idle_and_clean, streaming
from tests.support.servers import BIN
from tests.support.vllm_server import LONG_CONTEXT, LONG_CONTEXT_ENV, VllmServer
from tests.support.waiting import wait_until

SLOTS = 4


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("waiting")
    Controls(folder / "worker").write("hybrid_cache", 1)
    command = [BIN / "inferpulse", "serve", MODEL, *LONG_CONTEXT, "--max-num-seqs", SLOTS]
    command += ["--num-gpu-blocks-override", 1600, "--no-enable-prefix-caching"]
    options = {"env": LONG_CONTEXT_ENV, "preloaded": True, "tenant_from": "header:x-team"}
    with VllmServer(command, folder, **options) as server:
        yield server.start()


@pytest.fixture(autouse=True)
def _idle_and_clean_afterwards(server):
    yield
    leave_idle_and_clean(server)


def waited_for(call):
    """The cause of most of its wait, once that is long."""
    wait_until(lambda: sum(one["seconds"] for one in call.timeline["delays"]) > 1)
    largest = call.timeline["delays"][0]
    return largest["cause"], largest["tenant"]


def test_a_structured_request_waits_for_a_full_batch_as_any_other(server):
    streaming(server, SLOTS, "many")
    late = Call(server, "chat", output=1, structured_outputs={"choice": ["yes", "no"]})
    assert waited_for(late) == ("batch_full", "many")


def test_a_prompt_that_the_cache_refuses_waits_for_the_cache(server):
    streaming(server, 2, "large", prompt=16_000, output=16_000)
    late = Call(server, "chat", 16_000, 1)
    assert waited_for(late) == ("kv_full", "large")
    assert lost(late.timeline, "batch_full") == 0
