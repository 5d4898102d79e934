"""An engine of a user's own reports its cache, and every interface then shows the same."""

import re
from types import SimpleNamespace

import pytest

import inferpulse
from inferpulse.companion.store.query import summing
from tests.cache.own_engine import CAPACITY, ask, evict_and_change, start, turn
from tests.cli.running import HOSTILE, run_in_process
from tests.support.client import lost
from tests.support.step_times import card
from tests.support.waiting import wait_until


@pytest.fixture
def scene(collector, serve, clock, tmp_path, monkeypatch):
    monkeypatch.setattr(summing, "SUMMED_AT_ONCE", 2)  # so that some rows have saved summaries
    places = {"journal_dir": tmp_path / "journal", "state_dir": tmp_path / "state"}
    node = start(serve, clock, first_token_target=0.1, export=collector.export(), **places)
    evicted, changed = evict_and_change(node, clock, HOSTILE)
    return SimpleNamespace(node=node, evicted=evicted, changed=changed, **places)


def test_timelines_say_why_and_what_it_cost(scene):
    evicted, changed = scene.evicted, scene.changed
    assert list(evicted["cache"].values())[:5] == [0, 320, 6560, 0, 0]
    seconds = card([(6560, 0, True)])
    assert lost(evicted, "cache_evicted", tenant="batch") == pytest.approx(seconds, rel=0.03)
    assert re.search(
        r"recomputed 6,560 tokens that tenant batch pushed out 2\.\d s earlier, which cost "
        r"0\.1[56] s; missed its 0\.10 s first-token target, mostly by cache_evicted\.$",
        evicted["explanation"],
    )
    assert (changed["miss_cause"], changed["cache"]["changed_at"]) == ("prompt_changed", "system")
    assert changed["cache"]["changed"] == pytest.approx(6880, rel=0.01)
    assert "Keep the start" in changed["advice"]


def test_the_route_the_command_history_and_a_journal_agree(scene):
    found = scene.node.admin.get("/pulse/cache").json()
    assert [(one["tenant"], one["requests"]) for one in found["tenants"]] == [
        ("agent", 3),
        ("batch", 2),
    ]
    (eviction,), (change,) = found["evictions"], found["changed_at"]
    assert (eviction["tenant"], eviction["evicted_by"], eviction["tokens"]) == (
        "agent",
        "batch",
        6560,
    )
    assert eviction["seconds"] == pytest.approx(found["eviction_delays"][0]["seconds"], abs=1e-5)
    assert (change["changed_at"], change["tokens"]) == ("system", scene.changed["cache"]["changed"])
    hits = {
        one["tokens"]: round(one["hit_ratio"] * found["curve_tokens"]) for one in found["curve"]
    }
    assert (hits[CAPACITY], hits[CAPACITY * 3 // 2], hits[CAPACITY * 2]) == (0, 4096, 6560)

    def journal_is_whole():
        return (
            sum(p.read_text().count('"timeline"') for p in scene.journal_dir.glob("*.jsonl")) == 5
        )

    wait_until(journal_is_whole)
    for source in (
        ("--url", scene.node.url),
        ("--file", scene.state_dir),
        ("--file", scene.journal_dir),
    ):
        answer = run_in_process("cache", *source, "--json").json
        assert {
            name: answer[name] for name in found.keys() & answer.keys()
        }.items() <= found.items()
        assert answer["curve"] == found["curve"]
        turns = run_in_process("explain", *source, "--session", scene.evicted["session"], "--json")
        assert [one["cache"] for one in turns.json["requests"][1:]] == [
            scene.evicted["cache"],
            scene.changed["cache"],
        ]
    assert scene.node.admin.get("/pulse/cache?tenant=batch").json()["evictions"] == []
    (point,) = (
        p for p in scene.node.admin.get("/pulse/trend?since=30d").json()["points"] if p["cache"]
    )
    assert [one["tenant"] for one in point["cache"]] == ["agent", "batch"]


def test_the_screens_name_the_culprit_and_the_size_that_is_enough(scene):
    url = "--url", scene.node.url
    out = run_in_process("cache", *url).out
    assert re.search(r"^ *6,560 +0\.1[56] s +1 +agent +batch$", out, re.M)
    assert "16,384 tokens, 2 times the cache, would be enough." in out
    out = run_in_process("explain", scene.evicted["id"], *url).out
    assert "Cache     0 reused, 320 new, 6,560 evicted by batch\n" in out
    assert "\x1b" not in out
    assert "by batch" in run_in_process("explain", "--session", HOSTILE, *url).out
    assert "'nobody'" in run_in_process("explain", "--session", "nobody", *url).failed(5)


def test_metrics_and_spans_have_the_counts(scene, collector):
    node, name = scene.node, "inferpulse_prefix_cache_tokens_total"
    assert node.metric(name, result="evicted") == 6560
    assert node.metric(name) == node.metric(
        "inferpulse_tenant_tokens_total", with_token=True, type="input"
    )
    assert node.metric("inferpulse_tenant_pushed_out_tokens_total") is None  # it names tenants

    def exported():
        spans = (span.attributes for span in collector.spans())
        return [one for one in spans if one.get("inferpulse.cache.evicted")]

    (span,) = wait_until(exported)
    assert (span["inferpulse.cache.evicted_by"], span["gen_ai.conversation.id"]) == (
        "batch",
        scene.evicted["session"],
    )


def test_with_no_step_log_the_counts_have_no_times(serve, clock):
    node = start(serve, clock, logs_steps=False)
    ask(node, clock, "agent", turn(1))
    cache = ask(node, clock, "agent", turn(2))["cache"]
    assert (cache["reused"], cache["new"], cache["seconds"]) == (6560, 320, None)
    assert node.admin.get("/pulse/cache").json()["seconds"] is None


def test_a_prefix_on_another_rank_is_neither_new_nor_evicted(serve, clock):
    node = start(serve, clock)
    ask(node, clock, "agent", turn(1))
    cache = ask(node, clock, "agent", turn(2), rank=1)["cache"]
    assert (cache["other"], cache["other_reason"], cache["new"]) == (6560, "other_rank", 320)


def test_with_no_reports_nothing_is_claimed(serve):
    node = serve()
    assert node.ended(node.post(request_headers={"x-session-id": "s"}))["cache"] is None
    found = node.admin.get("/pulse/cache").json()
    assert [found[name] for name in ("reused", "hit_ratio", "curve")] == [None] * 3
    assert found["unexplained_requests"] == 1
    assert "is not known" in run_in_process("cache", "--url", node.url).out
    assert node.admin.get("/pulse/requests?session=s").json()["matched"] == 1


def test_a_bad_description_is_refused_and_a_bad_report_is_counted(serve):
    node = serve(strict=False, expect_errors=True)
    with pytest.raises(ValueError, match="whole numbers above zero, not 0 and 1"):
        node.pulse.engine.prefix_cache(0)
    with pytest.raises(ValueError, match="not 'fifo'"):
        node.pulse.engine.prefix_cache(100, kind="fifo")
    cache = node.pulse.engine.prefix_cache(100)
    cache.looked_up(inferpulse.Request(), ["a"], 0)
    cache.looked_up(inferpulse.Request(), [1], 2)
    cache.released(inferpulse.Request(), [1])
    cache.evicted(None)
    assert node.state()["events"]["internal_errors"] == {"engine_hook": 3}
