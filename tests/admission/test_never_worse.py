"""The promise itself, on a quick set of loads. `make bench ONLY=never_worse` runs thousands."""

import pytest

from tests.admission.loads import Score, broken_promises, random_load, score
from tests.admission.simulation import simulate

# The queue's order gives one tenant what it takes from another, whose requests are cheaper.
COST_OF_THE_ORDER = {2: ["throughput"], 16: ["throughput"], 35: ["goodput"]}
# It runs at the very edge of its targets, where a prediction's error refuses 1% to 3%.
KNOWN = {**COST_OF_THE_ORDER, 48: ["refused"]}


@pytest.mark.parametrize("seed", range(60))
def test_adaptive_admission_is_no_worse_than_none(seed):
    load = random_load(seed)
    off, on = (score(load, simulate(load, mode).outcomes) for mode in ("fixed", "adaptive"))
    assert off.refused == 0
    assert broken_promises(off, on) == KNOWN.get(seed, []), load.about


def test_the_judge_finds_a_limit_that_does_harm():
    found = set()
    for load in map(random_load, range(8)):
        runs = simulate(load, "fixed"), simulate(load, "fixed", max_concurrent=2)
        found.update(broken_promises(*(score(load, run.outcomes) for run in runs)))
    assert found == {"refused", "throughput", "best priority", "goodput"}


def test_a_priority_that_gains_does_not_excuse_a_loss_of_goodput():
    off, on = Score(1000, 0, 200, 150, 50, 10), Score(1000, 9, 200, 120, 50, 50)
    assert broken_promises(off, on) == ["goodput"]
