"""Prompts back to back, where each launch holds the scheduler past the end of the step before."""

import itertools

import pytest

from inferpulse.companion.analysis.steps.account import Account
from inferpulse.companion.analysis.steps.rank import Rank
from inferpulse.companion.analysis.steps.usage import TenantUsage

ANYONE = Account(None, None, TenantUsage(None))


class Engine:
    def __init__(self):
        self.rank = Rank(0, lambda sequence: None, reports_step_start=True)
        self.now, self._keys = 0.0, itertools.count()

    def run(self, steps, held=0.7):
        """Each step is one prompt's tokens and its true time. A launch returns once the share
        `held` of its step has run. Gives the times that were logged."""
        rank, self.now = self.rank, self.now + 1
        true_end = seen = self.now
        for number, (tokens, seconds) in enumerate(steps, 1):
            rank.add(key := next(self._keys), ANYONE, seen)
            rank.begin_step(seen, [(key, tokens, 0, "prefill")], None)
            began, true_end = seen, true_end + seconds
            seen = true_end
            if number < len(steps):
                seen += held * steps[number][1]
                rank.note_launch(began, seen if held else began + 0.001)
            rank.end_step(seen, "free")
            rank.remove(key, seen)
        self.now = seen
        return [step.end - step.start for step in list(rank.history.steps)[-len(steps) :]]

    def paused_s(self, steps, **options):
        since = self.now + 1
        self.run(steps, **options)
        losses = self.rank.losses.running.between(since + 1e-9, self.now)
        return sum(one.end - one.start for one in losses if one.cause == "engine_pause")


SHORT, LONG = (1000, 0.06), (8000, 0.54)


@pytest.fixture
def engine():
    engine = Engine()
    engine.run([SHORT, LONG] * 5, held=0)
    return engine


def test_a_pair_is_divided_by_its_estimates_however_often_it_comes(engine):
    for _ in range(100):
        assert engine.run([SHORT, LONG]) == pytest.approx([0.06, 0.54], abs=0.01)
    assert engine.paused_s([SHORT, LONG]) == 0


def test_a_hold_too_short_to_correct_is_not_learnt(engine):
    for _ in range(100):
        engine.run([LONG, (2000, 0.125)], held=0.9)
    assert engine.rank.history.steps[-2].expected_s == pytest.approx(0.54, rel=0.03)


def test_an_end_that_was_waited_for_is_exact(engine):
    assert engine.run([(1000, 0.5), LONG], held=0) == pytest.approx([0.5, 0.54])


@pytest.mark.parametrize("slowed", [0.8, 1, 1.25])
def test_errors_do_not_add_up_over_a_long_run(engine, slowed):
    steps = [(8000, 0.54 * slowed)] * 200
    assert engine.paused_s(steps) == 0
    assert engine.run(steps)[20:-1] == pytest.approx([0.54 * slowed] * 179)


def test_a_new_make_up_is_learnt_from_a_long_run(engine):
    engine.run([(3000, 0.755)] * 30)
    assert engine.paused_s([(3000, 0.755)] * 3, held=0) == 0


@pytest.mark.parametrize("place", range(3))
def test_a_real_pause_is_still_found(engine, place):
    steps = [(8000, 0.54 + 2 * (number == place)) for number in range(3)]
    assert engine.paused_s(steps, held=0.1) == pytest.approx(2, abs=0.3)


def test_a_step_that_was_dropped_leaves_nothing_for_the_next(engine):
    rank, now = engine.rank, engine.now + 1
    rank.add("first", ANYONE, now)
    rank.begin_step(now, [("first", 1000, 0, "prefill")], None)
    rank.note_launch(now, now + 0.4)
    rank.end_step(now + 0.4, "free")
    rank.remove("first", now + 0.4)
    rank.end_step(now + 0.6, "free")
    engine.now = now + 10
    assert engine.run([LONG]) == pytest.approx([0.54])
