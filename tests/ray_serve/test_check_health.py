import pytest

import inferpulse
from tests.support.waiting import wait_until


def test_it_starts_nothing_in_a_pulse_that_is_not_in_use():
    pulse = inferpulse.Pulse()
    pulse.check_health()
    assert pulse._runtime is None


def test_an_unready_node_passes_and_a_dead_one_raises_with_its_reasons(serve):
    node = serve()
    node.pulse.engine.asleep()
    node.pulse.add_check("database", lambda: False)
    node.admin.post("/pulse/drain").raise_for_status()
    unready = ["engine_asleep", "check_failed", "draining"]
    wait_until(lambda: node.health("/health/live") == (200, "unavailable", unready))
    node.pulse.check_health()
    node.pulse.engine.died(RuntimeError("secret"))
    assert node.health("/health/live")[0] == 503
    with pytest.raises(RuntimeError, match=rf": engine_dead, {', '.join(unready)}\.$"):
        node.pulse.check_health()


def test_it_follows_restart_on_for_as_long_as_the_condition_holds(serve):
    node = serve(restart_on=["engine_asleep"])
    node.pulse.engine.asleep()
    assert node.health("/health/live")[0] == 503
    with pytest.raises(RuntimeError, match="engine_asleep"):
        node.pulse.check_health()
    node.pulse.engine.awake()
    assert node.health("/health/live")[0] == 200
    node.pulse.check_health()
