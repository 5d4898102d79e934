"""`Engine.tokens` takes a shorter way than `Request.tokens`, and must leave the same behind."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.requests.tracking import Tracked

REQUESTS = 3
WHO = st.integers(0, REQUESTS - 1), st.integers(0, 1)
EVERYBODY = [(number, index, 1) for number in range(REQUESTS) for index in (0, 1)]
# Powers of two, so that equal gaps are exactly equal.
GAPS = st.sampled_from([0, 2**-7, 2**-6, 2**-6, 2**-6, 0.5, 2])
STEPS = st.tuples(
    GAPS,
    st.just(EVERYBODY) | st.lists(st.tuples(*WHO, st.integers(1, 3)), max_size=6),
    st.none() | st.tuples(*WHO, st.sampled_from(["preempted", "resumed", "abort", "stop", "end"])),
)


def replay(steps, *, at_once):
    node = Tracked(context_tokens=32)
    store, node.record.context.progress_interval = node.requests, 2**-4
    served, requests = zip(*(node.open() for _ in range(REQUESTS)), strict=True)
    records = [node.companion.requests.get(state.id) for state in served]
    for number, index, _ in EVERYBODY:
        requests[number].prefill_started(20, index=index)
    for gap, counts, news in steps:
        node.clock.advance(gap)
        if at_once:
            store.reports.add_tokens([(served[number], index, n) for number, index, n in counts])
        else:
            for number, index, n in counts:
                requests[number].tokens(n, index=index)
        match news:
            case number, _, "end":
                store.close_exchange(served[number])
            case number, index, "abort" | "stop" as reason:
                requests[number].finished(reason, index=index)
            case number, index, report:
                getattr(requests[number], report)(index=index)
    states = [
        (record.engine, record.progress, [(e.kind.name, e.data) for e in record.events.kept])
        for record in records
    ]
    node.close()
    return states, node.companion.request_metrics.inter_token


@settings(max_examples=100)
@given(st.lists(STEPS, min_size=8, max_size=30))
def test_a_step_at_once_gives_the_same_state_events_and_gaps_as_its_tokens_one_by_one(steps):
    states, gaps = replay(steps, at_once=True)
    expected_states, expected_gaps = replay(steps, at_once=False)
    assert states == expected_states
    assert (gaps.counts, gaps.total) == (expected_gaps.counts, expected_gaps.total)
