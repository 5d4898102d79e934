"""Why prompts miss the prefix cache, on every engine."""

import itertools
import json
import time

import pytest

from inferpulse.schema.timeline import CACHE_COUNTS
from tests.cli.running import run_in_process
from tests.contract.engines import KV_TOKENS
from tests.support.client import lost
from tests.support.engine_server import MODEL
from tests.support.interference import streaming
from tests.support.prompts import conversation, text
from tests.support.step_times import card
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("_idle_and_clean_afterwards")
_names = (f"turn{number}x" for number in itertools.count())
_salts = itertools.count(3000)
TENANTS = {"agent": {"first_token_target": 0.25}}


@pytest.fixture(scope="module")
def server(engine, tmp_path_factory):
    settings = {"tenant_from": "header:x-team", "tenants": json.dumps(TENANTS)}
    with engine.launch(tmp_path_factory.mktemp(engine.name), **settings) as server:
        yield server.start()


def ask(server, tenant, headers=(), **body):
    name, path = next(_names), "/v1/chat/completions" if "messages" in body else "/v1/completions"
    headers = {"x-team": tenant, "x-request-id": name, **dict(headers)}
    body = {"model": MODEL, "max_tokens": 2, **server.call_options(name), **body}
    timeline = server.ended(server.post(path, headers, **body).raise_for_status())
    cache = timeline["cache"]
    assert cache, timeline
    assert sum(cache[name] for name in CACHE_COUNTS) == timeline["input_tokens"]
    assert cache["reused"] == timeline["cached_tokens"]
    return timeline


def prompt(length):
    return [next(_salts)] + [100] * (length - 1)


def flood(server, tenant="batch", tokens=KV_TOKENS + 5000):
    return [ask(server, tenant, prompt=prompt(5000)) for _ in range(tokens // 5000)]


def test_a_batch_job_that_pushes_an_agent_out_is_named_with_the_seconds(server):
    since, history = time.time(), conversation("row", 50, each=196)
    first = ask(server, "agent", messages=history)
    assert first["cache"]["new"] > 19_000
    second = ask(server, "agent", messages=conversation("row", 51, each=196))
    assert second["cache"]["reused"] >= first["input_tokens"] - 16
    assert second["cache"]["evicted"] == 0
    ask(server, "small", prompt=prompt(500))
    pushing = flood(server)
    ask(server, "small", prompt=prompt(500))

    (stream,) = streaming(server, 1, prompt=20, output=3000)
    third = ask(server, "agent", messages=conversation("row", 52, each=196))
    bystander, cache = stream.leave(), third["cache"]
    assert cache["evicted"] == pytest.approx(second["input_tokens"] - cache["reused"], abs=16)
    assert (cache["evicted"] > 19_000, cache["evicted_by"], cache["changed"]) == (True, "batch", 0)
    went_at = third["received_at"] - cache["evicted_ago_s"]
    assert pushing[0]["received_at"] - 1 < went_at < third["received_at"]

    steps = [s for s in server.worker.true_steps() if third["client_id"] in " ".join(s.rows)]
    scripted_s = card([(cache["evicted"], cache["reused"], True)])
    seconds = lost(third, "cache_evicted", tenant="batch")
    assert 0.85 * scripted_s <= seconds <= 1.1 * (steps[-1].end - steps[0].start) + 0.1
    assert cache["seconds"]["evicted"] == pytest.approx(seconds, rel=0.02)
    assert third["miss_cause"] == "cache_evicted"
    told = f"recomputed {cache['evicted']:,} tokens that tenant batch pushed out"
    assert told in third["explanation"]
    assert "KV cache more room" in third["advice"]
    # What the recomputing cost a third party is the batch job's doing too.
    assert lost(bystander, "cache_evicted", tenant="batch") == pytest.approx(seconds, rel=0.1)
    assert lost(bystander, "other_prefill", tenant="agent") < 0.2 * seconds

    summary = server.admin.get("/pulse/summary", params={"since": since}).json()["total"]
    assert summary["tenants"][0]["tenant"] == "batch"
    found = server.admin.get("/pulse/cache", params={"since": since}).json()
    (eviction,) = (one for one in found["evictions"] if one["tenant"] == "agent")
    assert (eviction["evicted_by"], eviction["tokens"]) == ("batch", cache["evicted"])
    ratios = {round(p["tokens"] / KV_TOKENS, 2): p["hit_ratio"] for p in found["curve"]}
    assert (min(ratios), ratios[1]) == (0.25, found["hit_ratio"])
    tokens = sum(found[name] for name in CACHE_COUNTS)
    assert ratios[2] == pytest.approx((found["reused"] + found["evicted"]) / tokens, abs=0.001)

    def evicted_of_agent():
        events = [e.data for e in server.events.of("cache_eviction", tenant="agent")]
        return events if sum(one["tokens"] for one in events) >= 0.9 * cache["evicted"] else None

    assert {one["evicted_by"] for one in wait_until(evicted_of_agent)} == {"batch"}
    labels = {"with_token": True, "tenant": "batch"}
    assert server.metric("inferpulse_tenant_pushed_out_tokens_total", **labels) >= cache["evicted"]
    shown = run_in_process("cache", "--url", server.url, "--since", since)
    assert shown.code == 0
    assert "would be enough" in shown.out


def test_a_time_stamp_in_a_system_prompt_is_found_with_no_session(server):
    def turn(number):
        system = f"The time is 09:{number}7:{number}1. {text(7800, 'rules')}"
        return ask(server, "agent", messages=conversation("stamp", number, system=system))

    first, second = turn(1), turn(2)
    cache = second["cache"]
    assert (first["cache"]["changed"], cache["changed_at"], second["session"]) == (
        0,
        "system",
        None,
    )
    assert cache["changed"] == pytest.approx(first["input_tokens"], rel=0.01)
    assert cache["seconds"]["changed"] >= 0.8 * card([(cache["changed"], 0, True)])
    assert (
        f"the system prompt changed, which cost {cache['changed']:,} tokens"
        in second["explanation"]
    )


def test_a_change_is_found_through_the_other_official_clients(server):
    def through_messages(system, messages):
        create = server.anthropic().messages.with_raw_response.create
        return create(model=MODEL, system=system, messages=messages, max_tokens=2)

    def through_responses(system, messages):
        create = server.openai().responses.with_raw_response.create
        return create(model=MODEL, instructions=system, input=messages, max_output_tokens=2)

    for send in (through_messages, through_responses):
        rules = text(600, send.__name__)
        answers = [send(f"Day {n}. {rules}", conversation(send.__name__, n)) for n in (1, 2)]
        first, second = map(server.ended, answers)
        assert second["cache"]["changed_at"] == "system"
        assert second["cache"]["changed"] == pytest.approx(first["input_tokens"], rel=0.05)


def test_the_advice_for_a_changed_prompt_works(server):
    def turn(number, *, stamp_first):
        stamp, rules = f"The time is 10:{number}3. ", text(14_000, f"rules {stamp_first}")
        system = stamp + rules if stamp_first else rules
        messages = conversation(f"advice {stamp_first}", number, system=system)
        if not stamp_first:
            messages[-1]["content"] += stamp
        return ask(server, "agent", messages=messages)

    _, before = (turn(number, stamp_first=True) for number in (1, 2))
    assert (before["miss_cause"], before["advice"][:14]) == ("prompt_changed", "Keep the start")
    _, after = (turn(number, stamp_first=False) for number in (1, 2))
    assert after["cache"]["changed"] == 0
    assert after["gpu_seconds"] < before["gpu_seconds"] / 2


def test_other_conversations_tenants_and_salts_have_not_changed(server):
    def turn(name, number, stamp, tenant="team", **body):
        system = f"For {stamp}. {text(500, 'shared rules')}"
        return ask(server, tenant, messages=conversation(name, number, system=system), **body)[
            "cache"
        ]

    turn("mine", 1, "one")
    others = [
        turn("yours", 1, "two"),
        turn("mine", 2, "three", tenant="rival"),
        turn("mine", 2, "one", cache_salt="pepper"),
    ]
    assert [(one["changed"], one["evicted"], one["new"] > 500) for one in others] == [
        (0, 0, True)
    ] * 3
    assert turn("mine", 2, "four")["changed_at"] == "system"


def test_an_edited_message_is_named_by_its_place(server):
    ask(server, "team", messages=conversation("edit", 5, system="Be brief."))
    messages = conversation("edit", 6, system="Be brief.")
    messages[3]["content"] = "[removed]"
    cache = ask(server, "team", messages=messages)["cache"]
    assert cache["changed_at"] == "messages[3]"
    assert cache["changed"] == pytest.approx(6 * 105, rel=0.05)


@pytest.mark.engine_alone
def test_a_reset_and_a_part_of_a_block_are_not_evictions(engine, server):
    tokens = prompt(1000)
    assert ask(server, "team", prompt=tokens)["cache"]["new"] >= 1000 - 16
    again = ask(server, "team", prompt=tokens)["cache"]
    assert (again["new"], again["other_reason"]) == (0, "partial_block")
    assert 0 < again["other"] < 16
    engine.reset_cache(server).raise_for_status()
    cleared = ask(server, "team", prompt=tokens)["cache"]
    assert (cleared["other"], cleared["other_reason"]) == (1000, "reset")


@pytest.mark.engine_alone
def test_an_answer_that_comes_back_in_the_next_prompt_was_in_the_cache(server):
    start = text(300, "echo")
    response = server.post("/v1/completions", model=MODEL, prompt=start, max_tokens=200).json()
    flood(server)
    cache = ask(server, "team", prompt=f"{start}{response['choices'][0]['text']} and so")["cache"]
    assert cache["evicted"] == pytest.approx(500, abs=20)


def test_choices_count_their_prompt_once_and_a_batch_counts_each(server):
    known = prompt(640)
    assert ask(server, "team", prompt=known, n=3)["cache"]["new"] >= 640 - 16
    cache = ask(server, "team", prompt=[[*known, 7, 7], prompt(320)], rid=None)["cache"]
    assert cache["reused"] == pytest.approx(640, abs=16)
    assert cache["new"] == pytest.approx(320, abs=16)


def test_a_session_groups_its_turns(engine, server):
    name = "s/1 é" if engine.front_end == "python" else "s/1 e"  # Rust's refuses such a header
    turns = [
        ask(server, "team", {"x-session-id": name.encode()}, messages=conversation("s", 1)),
        ask(server, "team", messages=conversation("s", 2), prompt_cache_key=f" {name} "),
        ask(server, "team", {"x-session-id": "no"}, messages=conversation("s", 3), session_id=name),
    ]
    listed = server.admin.get("/pulse/requests", params={"session": name}).json()["requests"]
    assert [one["id"] for one in listed] == [one["id"] for one in reversed(turns)]
    shown = run_in_process("explain", "--url", server.url, "--session", name, "--json")
    assert [one["cache"] for one in json.loads(shown.out)["requests"]] == [
        t["cache"] for t in turns
    ]


@pytest.mark.engine_alone
def test_a_new_companion_does_not_call_a_prompt_new_that_it_may_have_missed(server):
    """It comes last, since the doubt lasts."""
    server.replace_companion()
    wait_until(lambda: server.ended(server.chat(max_tokens=1).id)["cache"], 60, "the step log")
    tokens = prompt(640)
    unknown = ask(server, "team", prompt=tokens)["cache"]
    assert (unknown["new"], unknown["other_reason"]) == (0, "forgotten")
    assert ask(server, "team", prompt=tokens + [5] * 160)["cache"]["new"] == 160
