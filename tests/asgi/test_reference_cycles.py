"""An ended request is freed at once. Left in a cycle, it would cost CPU and hold its scope."""

import gc

import pytest

from inferpulse.server.http.exchange import Exchange
from tests.support.waiting import wait_until


def count_exchanges():
    return sum(type(found) is Exchange for found in gc.get_objects())


@pytest.mark.parametrize("limit", [None, 1], ids=["no limit", "with admission"])
def test_a_request_leaves_nothing_for_the_cycle_collector(serve, limit):
    node = serve(max_concurrent=limit, max_queue=1)
    gc.collect()
    gc.disable()
    try:
        before = count_exchanges()
        for _ in range(3):
            node.ended(node.post())
        wait_until(lambda: count_exchanges() <= before)
    finally:
        gc.enable()
