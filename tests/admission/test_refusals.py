"""A refusal names its rule and its figures, and its `Retry-After` is true for that caller."""

import json

import pytest

from inferpulse.server.wire.request_body import BodyFields, RequestBodyReader
from tests.cli.running import run_in_process
from tests.support.frames import DONE, STOP, TOKEN

HOLD = {"before": [{"gate": "go"}]}


def test_the_rule_reaches_the_client_the_timeline_and_history(serve, tmp_path):
    node = serve(max_concurrent=1, state_dir=tmp_path / "state")
    node.send_raw("holder", **HOLD)
    node.reached("holder", "request_admitted")
    response = node.post()
    timeline, sentence = node.ended(response), "1 running, and max_concurrent is 1"
    assert sentence in response.json()["error"]["message"]
    assert timeline["refusal"] == {
        "rule": "max_concurrent",
        "value": 1,
        "limit": 1,
        "held_by": None,
        "retry_after_s": int(response.headers["retry-after"]),
    }
    assert timeline["advice"].startswith("Raise max_concurrent")
    node.open_gate("go")
    assert node.ended("holder")["refusal"] is None
    node.close()
    saved = run_in_process("explain", timeline["id"], "--file", tmp_path / "state", "--json").out
    assert json.loads(saved)["refusal"] == timeline["refusal"]
    assert f"refused by max_concurrent: {sentence}" in json.loads(saved)["explanation"]


@pytest.mark.parametrize("rule", ["max_queue", "queue_timeout"])
def test_advice_is_for_what_it_waited_for_and_not_for_a_limit_that_is_unset(serve, clock, rule):
    def describe(pulse):
        pulse.engine.describe(batch_slots=1)
        pulse.engine.step(running=0, waiting=0)

    node = serve(clock=clock, admission="adaptive", max_queue=1, queue_timeout=2, prepare=describe)
    for name, kind in (("holder", "request_admitted"), ("queue_timeout", "request_queued")):
        node.send_raw(name, **HOLD)
        node.reached(name, kind)
    node.send_raw("max_queue")
    node.ended("max_queue")
    clock.advance(2)
    timeline = node.ended(rule)
    assert timeline["refusal"]["rule"] == rule
    assert timeline["refusal"]["held_by"] == {"rule": "slots", "value": 1, "limit": 1}
    assert timeline["advice"] == "Give the engine more batch slots, or add a replica."
    node.open_gate("go")


def test_retry_after_follows_a_limited_tenants_own_requests(serve, clock):
    node = serve(clock=clock, tenant_from="body:user", tenants={"slow": {"max_concurrent": 1}})
    node.send_raw("first", user="slow", script=[{"gate": "first"}, TOKEN, STOP, DONE])
    node.reached("first", "request_admitted")
    clock.advance(20)
    node.open_gate("first")
    node.ended("first")
    for _ in range(20):
        node.ended(node.post(user="quick"))
    node.send_raw("second", user="slow", **HOLD)
    node.reached("second", "request_admitted")
    response = node.post(user="slow")
    assert response.headers["retry-after"] == "20"
    assert node.ended(response)["refusal"]["rule"] == "tenant_max_concurrent"
    node.open_gate("go")


def test_a_key_that_the_app_has_never_accepted_waits_behind_one_that_it_has(serve, clock):
    tenants = {"chat": {"priority": "high"}, "batch": {"priority": "low"}}
    limits = {"max_concurrent": 1, "max_queue": 2}
    node = serve(clock=clock, tenant_from="header:x-team", tenants=tenants, **limits)
    real, forged = {"x-team": "batch", "authorization": "Bearer real"}, {"x-team": "chat"}
    assert node.post(request_headers=real).status_code == 200
    assert node.post(request_headers=forged, status=401, json={}).status_code == 401
    node.send_raw("holder", request_headers=real, **HOLD)
    node.reached("holder", "request_admitted")
    for name, headers in (("forged", forged), ("real", real)):
        node.send_raw(name, request_headers=headers)
        node.reached(name, "request_queued")
    assert node.post(request_headers=forged).status_code == 429
    node.open_gate("go")
    names = {node.ended(name)["id"]: name for name in ("forged", "real")}
    admitted = [names.get(event.request_id) for event in node.events.of("request_admitted")]
    assert admitted[-2:] == ["real", "forged"]


def read(**body):
    reader = RequestBodyReader(BodyFields(for_admission=True, marks=True))
    reader.feed(json.dumps({"model": "m", **body}).encode(), last=True)
    return reader.text


def user(content):
    return {"role": "user", "content": content}


def test_a_later_turn_has_the_marks_of_the_earlier_one_whatever_else_its_body_holds():
    history = [user("a" * 100_000), user("b" * 333)]
    earlier, later = read(messages=history), read(seed=5, messages=[*history, user("c")])
    assert later.marks[:-1] == earlier.marks
    for other in ({"cache_salt": "s"}, {"model": "adapter"}, {"tools": [{"name": "t"}]}):
        assert not set(read(messages=history, **other).marks) & set(earlier.marks)


@pytest.mark.parametrize(
    "part",
    [
        lambda data: {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
        lambda data: {"type": "image", "source": {"type": "base64", "data": data}},
    ],
)
def test_an_inline_image_counts_as_a_fixed_amount_and_is_told_from_another(part):
    one, other = (read(messages=[user([part(letter * 500_000)])]) for letter in "AB")
    assert 2000 < one.size == other.size < 2300
    assert one.marks[-1] != other.marks[-1]


def test_a_body_of_countless_messages_is_not_measured():
    assert read(messages=[0] * 3000) is None


def test_token_ids_are_counted():
    assert read(prompt=[1, 22, 333]).tokens == read(prompt=[[1], [2, 3]]).tokens == 3
    assert read(prompt="1, 2").tokens is None
