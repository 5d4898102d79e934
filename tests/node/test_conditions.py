import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferpulse.companion.analysis.node_events import pressure_level
from inferpulse.schema.conditions import RULES, assess


@pytest.mark.parametrize(
    ("condition", "status", "live", "refuses"),
    [
        ("engine_dead", "unavailable", False, True),
        ("device_context_lost", "unavailable", False, True),
        ("device_lost", "unavailable", True, True),
        ("device_needs_reset", "unavailable", True, True),
        ("engine_stalled", "unavailable", True, False),
        ("engine_faulted", "unavailable", True, False),
        ("engine_asleep", "unavailable", True, False),
        ("check_failed", "unavailable", True, False),
        ("streams_stalled", "degraded", True, False),
        ("failure_streak", "degraded", True, False),
        ("device_degraded", "degraded", True, False),
        ("out_of_memory", "degraded", True, False),
        ("draining", "draining", True, False),
        ("starting", "starting", True, False),
    ],
)
def test_the_condition_table(condition, status, live, refuses):
    assert assess({condition}) == (status, (condition,), live, refuses)


@given(st.sets(st.sampled_from(sorted(RULES))))
def test_no_condition_hides_another(conditions):
    health, alone = assess(conditions), [assess({condition}) for condition in conditions]
    assert set(health.reasons) == conditions
    assert health.ready == all(each.ready for each in alone)
    assert health.live == all(each.live for each in alone)
    assert health.refuses_work == any(each.refuses_work for each in alone)


def test_escalating_a_condition_changes_the_probes_but_refuses_nothing():
    health = assess(
        {"failure_streak"}, unready_on=["failure_streak"], restart_on=["failure_streak"]
    )
    assert (health.ready, health.live, health.refuses_work) == (False, False, False)


def test_the_pressure_level_does_not_flap():
    level, seen = "normal", []
    for usage in (0.79, 0.8, 0.75, 0.95, 1, 0.92, 0.75, 0.69):
        seen.append(level := pressure_level(level, usage))
    assert seen == ["normal", "high", "high", "high", "saturated", "saturated", "high", "normal"]
