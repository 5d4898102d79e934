import threading
from collections import Counter

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import inferpulse
from inferpulse.companion.analysis.requests.event_log import MAX_EVENTS
from inferpulse.companion.analysis.requests.phases import MAX_PHASES
from inferpulse.schema.catalogue import OUTCOME_KINDS
from inferpulse.schema.engine import MAX_SEQUENCES, MAX_UNLISTED_SEQUENCES
from tests.requests.tracking import Tracked
from tests.support.client import data_of, ending, events_of, kinds


def test_a_whole_life_gives_its_events_phases_and_explanation(tracked):
    request, advance = tracked.request, tracked.clock.advance
    request.queued(14)
    advance(2.1)
    request.prefill_started(prompt_tokens=100, cached_tokens=64)
    request.prefill_progress(80)
    advance(0.2)
    request.tokens()
    for _ in range(2):
        request.preempted(0.99)
        advance(0.1)
        request.resumed()
        request.tokens(2)
        advance(0.05)
    request.finished("stop_string")
    timeline = tracked.end()
    assert kinds(timeline) == [
        *("request_received", "request_admitted", "request_queued", "request_execution_started"),
        *("prefill_started", "cache_lookup_partial", "prompt_cache_restore_partial"),
        *("prefix_restored", "prefill_progress", "prefill_completed", "generation_started"),
        *("first_token_produced", "generation_progress"),
        *("cache_trim", "request_queued", "request_resumed") * 2,
        *("stop_condition_reached", "generation_completed", "request_completed"),
    ]
    counts = [timeline[f"{name}_tokens"] for name in ("input", "cached", "output")]
    assert counts == [100, 64, 5]
    assert timeline["ttft_s"] == pytest.approx(2.3)
    assert sum(phase["duration_s"] for phase in timeline["phases"]) == pytest.approx(2.6)
    assert timeline["explanation"] == (
        "Completed in 2.6 s: waited 2.1 s behind 14 requests; prefilled 100 tokens (64 cached) in "
        "0.20 s; generated 5 tokens in 0.10 s; preempted twice at 99% KV use, which cost 0.20 s."
    )


@pytest.mark.parametrize(
    ("cached", "external", "lookup", "restore"),
    [
        (0, 0, "miss", "miss"),
        (96, 0, "hit", "hit"),
        (80, 0, "partial", "partial"),
        (96, 96, "miss", "hit"),
    ],
)
def test_a_hit_is_every_whole_block_and_lookup_is_the_local_part(cached, external, lookup, restore):
    tracked = Tracked(block_size=16)
    tracked.request.prefill_started(112, cached, external_tokens=external)
    assert {f"cache_lookup_{lookup}", f"prompt_cache_restore_{restore}"} <= set(
        kinds(tracked.end())
    )


def test_what_the_engine_does_not_say_stays_unknown(tracked):
    tracked.request.prefill_started()
    timeline = tracked.end()
    assert not [kind for kind in kinds(timeline) if "cache" in kind or "generation" in kind]
    unknown = ("ttft_s", "input_tokens", "output_tokens", "cached_tokens", "reason")
    assert [timeline[field] for field in unknown] == [None] * 5


def test_choices_share_one_first_token_and_count_their_prompt_once(tracked):
    for index, cached in enumerate((0, 8)):
        tracked.request.prefill_started(10, cached, prompt_index=0, index=index)
        tracked.request.tokens(3, index=index)
        tracked.request.finished("length", index=index)
    timeline = tracked.end()
    assert [e["data"]["index"] for e in events_of(timeline, "generation_completed")] == [0, 1]
    assert len(events_of(timeline, "first_token_produced")) == 1
    assert [timeline[f"{name}_tokens"] for name in ("input", "cached", "output")] == [10, 0, 6]


def test_progress_comes_at_once_then_newest_only_even_if_nothing_follows(tracked):
    for _ in range(10):
        tracked.request.tokens()
    tracked.clock.advance(5)
    published = events_of(tracked.timeline(), "generation_progress")
    assert [event["data"]["output_tokens"] for event in published] == [1, 10]
    assert tracked.companion.bus_monitor.snapshot()["coalesced"] == 8


def test_a_token_in_flight_at_a_preemption_does_not_end_the_pause_under_hooks(tracked):
    tracked.runtime.engine.set_hooks("scheduler", every_step=False, has_work=None, is_busy=None)
    tracked.request.tokens()
    tracked.request.preempted()
    tracked.request.tokens()
    tracked.clock.advance(3)
    assert tracked.timeline()["explanation"].endswith("preempted once, which cost 3.0 s.")


@pytest.mark.parametrize("tokens_before", [0, 1])
def test_a_token_means_that_a_preempted_sequence_resumed(tracked, tokens_before):
    tracked.request.prefill_started()
    tracked.request.tokens(tokens_before)
    tracked.request.preempted()
    tracked.clock.advance(3)
    for _ in range(100):
        tracked.request.tokens()
        tracked.clock.advance(0.02)
    timeline = tracked.end()
    assert "tokens in 2.0 s; preempted once, which cost 3.0 s." in timeline["explanation"]
    assert kinds(timeline).count("request_resumed") == 1


def test_the_context_window_is_warned_of_once_and_then_exhausted():
    tracked = Tracked(context_tokens=100)
    tracked.request.prefill_started(85)
    for _ in range(15):
        tracked.request.tokens()
    tracked.request.finished("length")
    timeline = tracked.end()
    assert data_of(timeline, "context_capacity_approaching_limit")["tokens"] == 91
    assert data_of(timeline, "context_exhausted")["during"] == "generation"
    assert "stop_condition_reached" not in kinds(timeline)


@pytest.mark.parametrize("word", ["abort", "error"])
def test_an_engine_abort_inside_a_clean_200_is_a_failure(tracked, word):
    tracked.request.tokens(4)
    tracked.request.finished(word)
    timeline = tracked.end()
    assert ending(timeline) == ("failed", f"engine_{word}")
    assert data_of(timeline, "generation_failed")["output_tokens"] == 4


@pytest.mark.parametrize(
    ("report", "violation"),
    [
        (lambda request: request.tokens(index=1), "after_finish"),
        (lambda request: request.queued(), "out_of_order"),
        (lambda request: request.tokens(-1), "bad_value"),
        (lambda request: request.tokens("many"), "bad_value"),
        (lambda request: request.prefill_started(1.5, index=2), "bad_value"),
        (lambda request: request.tokens(at="1.5"), "bad_value"),
    ],
)
def test_a_bad_report_is_flagged_and_changes_nothing(tracked, report, violation):
    tracked.request.tokens()
    tracked.request.finished(index=1)
    report(tracked.request)
    timeline = tracked.end()
    assert data_of(timeline, "invariant_protocol_violation")["violation"] == violation
    assert (timeline["outcome"], timeline["output_tokens"]) == ("completed", 1)


@pytest.mark.parametrize("scalar", [np.float64, np.float32])
def test_a_time_that_is_a_numpy_scalar_leaves_a_timeline_that_can_be_encoded(tracked, scalar):
    tracked.clock.advance(1)
    tracked.request.queued(at=scalar(0.25))
    tracked.request.tokens(at=scalar(0.5))
    timeline = msgspec.json.decode(msgspec.json.encode(tracked.end()))
    assert timeline["ttft_s"] == 0.5


def test_only_the_name_is_kept_of_a_tokenizers_error_that_is_false(tracked):
    class Problems(Exception):
        def __len__(self):
            return 0

    tracked.request.tokenization_failed(Problems())
    assert data_of(tracked.end(), "tokenization_failed")["error_type"] == "Problems"


def test_after_the_outcome_only_a_kv_export_is_still_published(tracked):
    before = tracked.end("cancelled", "client_disconnected")
    assert tracked.request.cancelled
    tracked.request.tokens()
    tracked.request.emit("custom.late")
    tracked.request.emit("runtime_state_export_failed")
    assert tracked.timeline() == before
    published = [event.kind for event in tracked.companion.bus.replay()[0]]
    assert published[-2:] == ["request_cancelled", "runtime_state_export_failed"]


def test_outside_a_request_the_handle_does_nothing():
    request = inferpulse.current_request()
    request.queued()
    request.tokens(3)
    request.emit("custom.x")
    assert (request.id, request.cancelled) == (None, False)


def test_reports_from_many_threads_are_all_counted(tracked):
    def decode(index):
        for _ in range(2000):
            tracked.request.tokens(index=index % 2)

    threads = [threading.Thread(target=decode, args=[index]) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert tracked.end()["output_tokens"] == 8000


def test_a_timeline_is_bounded_and_still_ends_with_its_outcome(tracked):
    for _ in range(400):
        tracked.request.tokens()
        tracked.request.preempted()
        tracked.request.resumed()
        tracked.clock.advance(1)
    timeline = tracked.end()
    assert len(timeline["events"]) <= MAX_EVENTS + 3
    assert len(timeline["phases"]) == MAX_PHASES
    assert timeline["omitted_events"] > 1000
    assert kinds(timeline)[-1] == "request_completed"
    assert "preempted 400 times" in timeline["explanation"]


def test_sequences_past_the_limit_have_no_events_and_are_still_counted(tracked):
    count, request = MAX_SEQUENCES + 44, tracked.request
    for index in range(count):
        request.prefill_started(10, 4, prompt_index=index - index % 2, index=index)
        request.tokens(3, index=index)
        request.finished("eos", index=index)
    timeline = tracked.end()
    counts = [timeline[f"{name}_tokens"] for name in ("input", "cached", "output")]
    assert counts == [count * 5, count * 2, count * 3]
    assert max(event["data"].get("index") or 0 for event in timeline["events"]) < MAX_SEQUENCES


def test_past_the_limit_of_those_too_totals_are_unknown_and_not_short(tracked):
    for index in range(MAX_SEQUENCES + MAX_UNLISTED_SEQUENCES + 1):
        tracked.request.tokens(index=index)
    assert tracked.end()["output_tokens"] is None


def wire_chunk(tracked, index):
    answer = tracked.state.response
    answer.chunks += 1
    answer.first_chunk_at = answer.first_chunk_at or tracked.clock.monotonic()
    tracked.state.reporter = tracked.state.reporter or "wire"
    tracked.requests.tell_response(tracked.state)


INPUTS = {
    "tokenize": lambda t, i: t.request.tokenization_started(),
    "queued": lambda t, i: t.request.queued(2, index=i),
    "prefill": lambda t, i: t.request.prefill_started(9, 4, index=i),
    "chunk": lambda t, i: t.request.prefill_progress(6, index=i),
    "tokens": lambda t, i: t.request.tokens(index=i),
    "preempt": lambda t, i: t.request.preempted(index=i),
    "resume": lambda t, i: t.request.resumed(index=i, at=0),
    "stop": lambda t, i: t.request.finished("stop", index=i),
    "abort": lambda t, i: t.request.finished("abort", index=i),
    "wire": wire_chunk,
    "wait": lambda t, i: t.clock.advance(0.6),
}
ENDINGS = {
    "answered": lambda t, i: t.end(),
    "left": lambda t, i: t.end("cancelled", "client_disconnected"),
    "late": lambda t, i: t.end("timed_out", "request_timeout"),
    "raised": lambda t, i: t.end("failed", "exception"),
}
PHASE_ENDS = {
    "prompt_processing_started": ("tokenization_completed", "tokenization_failed"),
    "prefill_started": ("prefill_completed", "prefill_cancelled", "prefill_failed"),
    "generation_started": tuple(
        f"generation_{end}" for end in ("completed", "cancelled", "timed_out", "failed")
    ),
}


@settings(max_examples=500)
@given(
    steps=st.lists(
        st.tuples(st.sampled_from([*INPUTS] * 4 + [*ENDINGS]), st.integers(0, 1)), max_size=25
    ),
    last=st.sampled_from(sorted(ENDINGS)),
)
def test_any_order_of_inputs_gives_one_outcome_last_and_ends_each_phase_once(steps, last):
    tracked = Tracked()
    for name, index in [*steps, (last, 0), ("tokens", 0), ("left", 0)]:
        {**INPUTS, **ENDINGS}[name](tracked, index)
    timeline = tracked.timeline()
    tracked.close()
    seen = Counter((event["kind"], event["data"].get("index")) for event in timeline["events"])
    assert [kind for kind in kinds(timeline) if kind in OUTCOME_KINDS] == kinds(timeline)[-1:]
    for (kind, index), starts in seen.items():
        if kind in PHASE_ENDS:
            assert (starts, sum(seen[end, index] for end in PHASE_ENDS[kind])) == (1, 1)
    assert kinds(timeline).count("first_token_produced") <= 1
    assert len({event["source"] for event in events_of(timeline, "generation_progress")}) <= 1
    times = [event["time"] for event in timeline["events"]]
    assert times == sorted(times)
    assert all(phase["duration_s"] >= 0 and not phase["open"] for phase in timeline["phases"])
    assert tracked.requests.totals().in_flight == 0
    assert not tracked.companion.requests.in_flight()
    assert not tracked.companion.errors.counts
    assert not tracked.runtime.errors.counts


def test_many_choices_keep_their_endings_and_fewer_such_requests_are_kept(tracked):
    store = tracked.companion.requests
    for _ in range(200):
        state, request = tracked.open("text_completion")
        for index in range(100):
            request.tokens(index=index)
        tracked.requests.close_exchange(state)
    record = store.get(state.id)
    assert [event.kind.name for event in record.events.kept].count("generation_completed") == 100
    kept = [found for found in store.all() if found.outcome]
    assert (kept[-1], 100 < len(kept) < 200) == (record, True)
