"""A count has one source, holds only work that was done, and is unknown if it cannot be true."""

import pytest
from starlette.middleware.gzip import GZipMiddleware

from tests.support.client import CHAT, ending
from tests.support.frames import ANSWER, COMPLETION, DONE, STOP, TOKEN, sse, usage
from tests.support.scripted_app import create_app
from tests.support.waiting import wait_until

HOLD = {"gate": "never"}
TEXTS = "/v1/completions"


def counts(timeline):
    return timeline["input_tokens"], timeline["cached_tokens"], timeline["output_tokens"]


def hook(name, **values):
    return {"hook": name, **values}


def running(index, prompt, output, finish=None, *, chat=False):
    """As with `continuous_usage_stats`."""
    said = {"delta": {"content": "a"}} if chat else {"text": "a"}
    so_far = {"prompt_tokens": prompt, "completion_tokens": output}
    return sse({"choices": [{"index": index, **said, "finish_reason": finish}], "usage": so_far})


def leave(node, script, path=CHAT, **body):
    response = node.stream(path, script=[*script, HOLD], **body)
    wait_until(lambda: node.app.state.waiting)
    response.close()
    return node.ended(response)


@pytest.mark.parametrize(
    ("path", "body", "prompts", "input_tokens"),
    [
        (CHAT, {"n": 4}, [9, 9, 9, 9], 9),
        (TEXTS, {"n": 4, "prompt": "a"}, [9, 9, 9, 9], 9),
        (TEXTS, {"prompt": list("abcd")}, [9, 8, 7, 6], 30),
        (TEXTS, {"n": 2, "prompt": [[1], [2]]}, [9, 9, 5, 5], 14),
    ],
)
def test_a_running_count_is_one_choices(serve, path, body, prompts, input_tokens):
    frames = [
        running(index, prompt, output, chat=path == CHAT)
        for output in range(1, 6)
        for index, prompt in enumerate(prompts)
    ]
    node = serve()
    timeline = leave(node, frames, path, **body)
    assert (timeline["outcome"], counts(timeline)) == ("cancelled", (input_tokens, None, 20))
    assert node.usage()[None]["output_tokens"] == 20


@pytest.mark.parametrize(
    "last", [[], [usage(9, 5)], [running(0, 9, 5)]], ids=["none", "no choice", "an ended choice"]
)
def test_a_last_total_is_not_added_to_the_running_counts(serve, last):
    frames = [running(0, 9, 1), running(1, 9, 3, "stop"), running(0, 9, 2, "stop"), *last, DONE]
    node = serve()
    assert counts(node.ended(node.post(TEXTS, n=2, script=frames))) == (9, None, 5)


def test_the_engines_count_wins_and_the_wire_fills_in_what_it_does_not_report(serve):
    node = serve()
    reports = [hook("prefill_started", prompt_tokens=20, cached_tokens=4), hook("tokens", n=5)]
    assert counts(node.ended(node.post(script=reports + ANSWER))) == (20, 4, 5)
    assert counts(node.ended(node.post(script=[hook("tokens", n=2), *ANSWER]))) == (7, None, 2)
    assert node.metric("inferpulse_tokens_total", type="output") == 7


@pytest.mark.parametrize(
    ("reports", "expected"),
    [
        ([], (0, None, 0)),
        ([hook("prefill_started", prompt_tokens=2000, cached_tokens=64)], (64, 64, 0)),
        (
            [
                hook("prefill_started", prompt_tokens=2000),
                hook("prefill_progress", computed_tokens=512),
            ],
            (512, None, 0),
        ),
        ([hook("tokens")], (2000, None, 1)),
    ],
    ids=["in the queue", "just scheduled", "in prefill", "in decode"],
)
def test_a_prompt_counts_as_far_as_it_was_computed(serve, reports, expected):
    node = serve()
    queued = [hook("tokenization_completed", prompt_tokens=2000), hook("queued")]
    assert counts(leave(node, queued + reports)) == expected
    for query in ({}, {"since": "1h"}):
        (row,) = node.admin.get("/pulse/usage", params=query).json()["tenants"]
        assert (row["input_tokens"], row["uncounted_requests"]) == (expected[0], 0)


def test_a_prompt_that_the_wire_states_and_then_refuses_is_not_counted(serve):
    node, refusal = serve(), sse({"error": {"type": "BadRequestError", "code": 400}})
    assert counts(node.ended(node.post(script=[usage(2000, 0), refusal]))) == (0, None, 0)
    assert counts(leave(node, [usage(2000, 0)])) == (None, None, None)


@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        ([TOKEN, STOP], (None, None, None)),
        ([TOKEN, STOP, usage(0, 0)], (None, None, None)),
        ([TOKEN, STOP, usage(7, -1)], (7, None, None)),
        ([TOKEN, usage(7, 1), STOP, usage(7, 2**32 - 1)], (7, None, None)),
        ([TOKEN, STOP, usage(2**31 - 1, 1)], (None, None, 1)),
        ([TOKEN, usage(7, 1), *[TOKEN] * 9, STOP], (7, None, None)),
    ],
    ids=["none", "zeros", "negative", "an unsigned -1", "a marker", "left behind"],
)
def test_a_total_says_how_many_requests_it_could_not_count(serve, frames, expected):
    node = serve(tenant_from=lambda scope: "acme")
    node.ended(node.post())
    embedded = {"object": "list", "data": [], "usage": {"prompt_tokens": 5}}
    node.ended(node.post("/v1/embeddings", json=embedded))
    node.ended(node.post(json={}, status=401))
    for _ in range(3):
        assert counts(node.ended(node.post(script=[*frames, DONE]))) == expected
    for query in ({}, {"since": "1h"}):
        (row,) = node.admin.get("/pulse/usage", params=query).json()["tenants"]
        assert (row["requests"], row["uncounted_requests"]) == (5, 3)
    assert node.metric("inferpulse_uncounted_requests_total") == 3
    assert node.metric("inferpulse_tenant_uncounted_requests_total", with_token=True) == 3


def test_more_cached_tokens_than_the_prompt_has_are_unknown(serve):
    node = serve()
    assert counts(node.ended(node.post(script=[TOKEN, STOP, usage(7, 1, 8), DONE]))) == (7, None, 1)


def test_a_request_that_never_reached_the_app_is_known_to_have_used_nothing(serve):
    node = serve(max_concurrent=1, max_queue=1)
    node.stream(script=[TOKEN, HOLD])
    leaver = node.send_raw("leaver")
    node.reached("leaver", "request_queued")
    leaver.close()
    assert counts(node.ended("leaver")) == (0, None, 0)
    assert node.usage()[None]["uncounted_requests"] == 0


def test_the_official_client_offers_gzip_and_its_answer_is_still_counted(serve):
    app = create_app()
    app.add_middleware(GZipMiddleware)
    node = serve(app)
    body = {"json": {**COMPLETION, "padding": "x" * 2000}}
    raw = node.openai().chat.completions.with_raw_response.create(
        model="m", messages=[], extra_body=body
    )
    assert raw.headers["content-encoding"] == "gzip"
    timeline = node.ended(raw.headers["x-pulse-request-id"])
    assert (ending(timeline), counts(timeline)) == (("completed", "stop"), (7, None, 3))


def test_the_explanation_has_the_timelines_counts(serve):
    node, reports = serve(), []
    for index, (size, cached) in enumerate([(30, 0), (30, 16), (3000, 0), (3000, 2944)]):
        prompt = {"prompt_tokens": size, "cached_tokens": cached, "prompt_index": index // 2 * 2}
        reports += [hook("prefill_started", **prompt, index=index), hook("tokens", index=index)]
        reports.append(hook("finished", index=index))
    timeline = node.ended(node.post(script=reports + ANSWER))
    assert counts(timeline) == (3030, 0, 4)
    assert "prefilled 3030 tokens in" in timeline["explanation"]
