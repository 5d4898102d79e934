"""The step-time model learns whatever it is shown."""

import random
import statistics

import pytest

from inferpulse.companion.analysis.steps import history
from inferpulse.companion.analysis.steps.model import PAUSE_S, StepTimeModel
from inferpulse.schema.step_model import Work, attention_pairs
from tests.support.step_times import TIMINGS, card


def random_step(rng):
    rows = [(1, rng.randrange(50, 3000), False) for _ in range(rng.randrange(1, 64))]
    decode = Work(len(rows), len(rows), sum(context for _, context, _ in rows))
    if rng.random() > 0.2:
        return rows, decode, decode
    new, context = int(2 ** rng.uniform(3, 13)), rng.choice([0, 0, 8192])
    work = Work(len(rows) + new, len(rows) + 1, decode.context, attention_pairs(new, context), 1)
    return [*rows, (new, context, True)], work, decode


def run(model, timing, steps, *, now=0.0, pauses=0.0):
    """The errors of the predictions for the second half."""
    rng, errors = random.Random(1), []
    for _ in range(steps):
        rows, work, decode = random_step(rng)
        estimate, true_s = model.estimate(work, decode), timing(rows)
        seconds = true_s * rng.uniform(0.98, 1.02) + (rng.random() < pauses)
        model.learn(work, seconds, estimate, now := now + seconds)
        errors.append(abs(estimate.expected_s / true_s - 1))
    return statistics.mean(errors[steps // 2 :])


@pytest.mark.parametrize("pauses", [0, 0.03])
@pytest.mark.parametrize("timing", TIMINGS.values(), ids=TIMINGS)
def test_each_shape_is_learnt_despite_noise_and_pauses(timing, pauses):
    assert run(StepTimeModel(), timing, 3000, pauses=pauses) < 0.04


def test_a_lasting_change_of_speed_becomes_the_new_normal():
    model, card = StepTimeModel(), TIMINGS["card"]
    run(model, card, 2000)
    assert run(model, lambda rows: 2 * card(rows), 20_000, now=1000) < 0.06


def pauses_among(model, steps, now):
    """Each step is a list of prompts' (new tokens, context), and its time."""
    paused = []
    for prompts, seconds in steps:
        tokens, pairs = sum(n for n, _ in prompts), sum(attention_pairs(*one) for one in prompts)
        work = Work(tokens, len(prompts), 0, pairs, len(prompts))
        estimate = model.estimate(work, Work())
        model.learn(work, seconds, estimate, now := now + seconds)
        paused.append(seconds > estimate.limit_s + PAUSE_S)
    return paused


@pytest.mark.parametrize("prompts", [[(5000, 0), (3192, 0)], [(4096, 2000), (4096, 2000)]])
def test_a_make_up_that_keeps_taking_the_same_time_is_learnt(prompts):
    model, long = StepTimeModel(), [([(8192, n * 8192)], 0.2 + n * 0.06) for n in range(3)]
    pauses_among(model, long * 4, 0)
    paused = pauses_among(model, [(prompts, 0.755), ([(1808, 3192), (5000, 0)], 0.17)] * 17, 5)
    assert (any(paused[:8]), any(paused[8:])) == (True, False)


def test_a_known_make_up_that_is_slow_for_a_while_is_not_learnt():
    model, prompts = StepTimeModel(), [(8192, 0)]
    pauses_among(model, [(prompts, 0.2)] * 20, 0)
    assert pauses_among(model, [(prompts, 0.755)] * 17, 5) == [True] * 17


def test_long_steps_follow_the_hosts_load_within_a_few_steps():
    model, work, now, errors = StepTimeModel(), Work(4, 4, 1000), 0.0, []
    for number in range(400):
        seconds, estimate = 0.25 if number // 20 % 2 else 0.2, model.estimate(work, work)
        model.learn(work, seconds, estimate, now := now + seconds)
        errors.append(abs(estimate.expected_s / seconds - 1))
    assert statistics.mean(errors[100:]) < 0.035


@pytest.mark.parametrize("changes", [0, 300])
def test_the_history_is_bounded_in_steps_and_in_changes(changes):
    kept, change = history.StepHistory(), history.LoggedChange("id", None, 1, 1, "decode")
    for number in range(2 * history.MAX_STEPS):
        kept.add(history.LoggedStep(number, number, None, 1, 1, 1, 0, None, (change,) * changes))
    assert len(kept.steps) == (history.MAX_CHANGES // changes if changes else history.MAX_STEPS)
    assert kept.steps[-1].start == number


def test_a_short_chunk_after_a_long_context_does_not_bound_a_long_prompt():
    model = StepTimeModel()
    for now, (new, context) in enumerate([(8192, 0), (8192, 8192), (3589, 16_384), (408, 19_968)]):
        work = Work(new, 1, 0, attention_pairs(new, context), 1)
        model.learn(work, card(work), model.estimate(work, Work()), now)
    work = Work(5000, 1, 0, attention_pairs(5000, 0), 1)
    assert model.estimate(work, Work()).limit_s >= card(work)
