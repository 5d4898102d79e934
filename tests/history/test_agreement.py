"""The same requests give the same answers, wherever they are kept and however they are split."""

import math
import random
import time
from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from inferpulse.companion.store.query import summing
from inferpulse.companion.store.query.selection import Position, Search, Selection
from inferpulse.companion.store.query.summary import trend
from inferpulse.testing import ManualClock
from tests.cli.running import run_in_process
from tests.history.saved import NOON, SavedHistory, rounded, save, segments, timeline
from tests.support.frames import DONE, STOP, TOKEN, usage
from tests.support.waiting import wait_until

TENANTS = ("chat", "batch", "研究部", None)
SETTINGS = {"tenant_from": "header:x-team", "first_token_target": 2}


def send_seeded(rng, clock, nodes_for):
    """Each goes to several nodes at one time. Returns the number of tokens of each tenant."""
    tokens = Counter()
    for number in range(30):
        name, tenant, output = f"r{number}", rng.choice(TENANTS), rng.randrange(1, 9)
        kind = rng.choice(["whole"] * 4 + ["uncounted", "failed", "refused"])
        counts = usage(rng.randrange(10, 900), output, rng.randrange(10))
        ending = {"whole": [STOP, counts, DONE], "uncounted": [STOP, DONE]}
        body = {"script": [{"gate": f"{name}-a"}, TOKEN, {"gate": f"{name}-b"}], "stream": True}
        body["script"] += ending.get(kind, [{"raise": "broken"}])
        if kind == "refused":
            body = {"before": [{"gate": f"{name}-{x}"} for x in "ab"], "json": {}, "status": 401}
        tokens[tenant] += output * (kind == "whole")
        for node in (nodes := nodes_for(number)):
            node.send_raw(name, request_headers=tenant and {"x-team": tenant}, **body)
        for gate in (f"{name}-a", f"{name}-b"):
            for node in nodes:
                wait_until(lambda node=node, gate=gate: gate in node.app.state.waiting)
            clock.advance(rng.randrange(1, 4000) / 1000)
            for node in nodes:
                node.open_gate(gate)
        for node in nodes:
            node.ended(name)
        clock.advance(rng.randrange(20))
    return tokens


def ask(command, *arguments):
    result = run_in_process(command, *arguments, "--json")
    assert (result.code, result.err) == (0, ""), arguments
    return result.json


def report_of(*arguments):
    found = ask("report", *arguments, "--limit", 7)
    found = found.get("history") or found["journal"]
    lists = {k: [one["client_id"] for one in v] for k, v in found["requests"].items() if v}
    same = "outcomes", "reasons", "percentiles", "overview"
    return {"lists": lists, **{name: found[name] for name in same}}


@pytest.mark.parametrize("seed", range(3))
def test_memory_history_a_journal_and_several_nodes_agree(serve, tmp_path, seed):
    clock = ManualClock(time.mktime((2027, 1, 31, 23, 57, 0, 0, 0, -1)))
    rng, began = random.Random(seed), clock.unix()
    whole, left, right = (
        serve(clock=clock, state_dir=tmp_path / name, node_name=name, **SETTINGS, **more)
        for name, more in (("whole", {"journal_dir": tmp_path / "j"}), ("left", {}), ("right", {}))
    )
    memory = serve(clock=clock, history=False, **SETTINGS)
    tokens = send_seeded(rng, clock, lambda n: [whole, memory, (left, right)[n * 7 % 5 % 2]])
    since, until = sorted(rng.uniform(began, clock.unix()) for _ in range(2))
    filters = [["--since", 0], ["--since", since], ["--until", until, "--tenant", "研究部"]]
    by = "--by", "tenant,model,day,outcome"

    def answers(*sources):
        return [
            [report_of(*sources, *f), ask("usage", *sources, *f, *by)["tenants"]] for f in filters
        ]

    expected, totals = answers("--url", whole.url), ask("usage", "--url", memory.url)["tenants"]
    assert sum(expected[0][0]["outcomes"].values()) == 30
    assert +Counter({row["tenant"]: row["output_tokens"] or 0 for row in totals}) == +tokens
    assert [report_of("--url", memory.url, *f) for f in filters] == rounded(
        [e for e, _ in expected]
    )
    assert answers("--url", left.url, "--url", right.url) == rounded(expected)
    right.close()
    assert answers("--url", left.url, "--file", tmp_path / "right") == rounded(expected)
    left.close(), whole.close()
    for names in (["whole"], ["j"], ["left", "right"], ["whole", "j"]):
        files = [word for name in names for word in ("--file", tmp_path / name)]
        assert answers(*files) == rounded(expected), names
        assert ask("usage", *files)["tenants"] == totals


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    """Out of order and with ties, from two runs, in several files that have saved summaries."""
    rng, folder, rows = random.Random(7), tmp_path_factory.mktemp("many"), []
    for number in range(9000):
        lost = {"cause": rng.choice(["kv_full", "other_prefill"]), "seconds": 0.25, "start_s": 0}
        rows.append(
            timeline(
                NOON + number // 3 * 40 + rng.choice([0, 0, -500.5]),
                tenant=rng.choice(["big"] * 6 + ["a", "b", None]),
                outcome=rng.choice(["completed"] * 8 + ["failed", "cancelled"]),
                duration_s=round(rng.lognormvariate(0, 2), 2),
                delays=[lost | {"tenant": rng.choice(["big", "a"])}] * (number % 2),
                output_tokens=number,
            )
        )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(summing, "SUMMED_AT_ONCE", 600)
        patch.setattr(summing, "_ROWS_FOR_A_PERIOD", 200)
        for some in (rows[:4000], rows[4000:]):
            save(folder, some, max_bytes=2**23 + 2**20)
    assert len(segments(folder)) > 3
    return SavedHistory(folder), rows


@st.composite
def selections(draw):
    ends = sorted(draw(st.integers(-3000, 125_000)) + NOON for _ in range(2))
    since, until = (draw(st.sampled_from([end, None])) for end in ends)
    return {"since": since, "until": until, "tenant": draw(st.sampled_from([None, "big", "a"]))}


def chosen(rows, since, until, tenant):
    in_range = (r for r in rows if (since or 0) <= r["received_at"] < (until or math.inf))
    return [r for r in in_range if tenant in (None, r["tenant"])]


examples = settings(max_examples=40, deadline=None, suppress_health_check=list(HealthCheck))


@examples
@given(selections())
def test_any_range_adds_up_to_what_its_requests_do(many, selection):
    saved, rows = many
    wanted, total = chosen(rows, **selection), saved.summary(Selection(**selection))["total"]
    outcomes = {name: sum(reasons.values()) for name, reasons in total["outcomes"].items()}
    assert outcomes == Counter(r["outcome"] for r in wanted)
    if times := sorted(r["duration_s"] for r in wanted if r["outcome"] == "completed"):
        exact = {f"p{p}": times[math.ceil(len(times) * p / 100) - 1] for p in (50, 90, 99)}
        found = total["distributions"]["duration_s"]
        assert {name: found[name] for name in exact} == pytest.approx(exact, rel=0.005)
    losses = [(r["tenant"], d) for r in wanted for d in r["delays"]]
    for name, key, counts in (
        ("causes", "cause", Counter(d["cause"] for _, d in losses)),
        ("tenants", "tenant", Counter(d["tenant"] for own, d in losses if own != d["tenant"])),
        ("victims", "tenant", Counter(own for own, d in losses if own != d["tenant"])),
    ):
        assert {one[key]: one["seconds"] * 4 for one in total[name]} == counts
    days = Counter()
    for run in saved.usage(Selection(**selection), "day")["nodes"]:
        days.update({row["day"]: row["output_tokens"] for row in run["tenants"]})
    expected = Counter()
    for r in wanted:
        expected[f"2026-03-0{1 + int(r['received_at'] - NOON + 43200) // 86400}"] += r[
            "output_tokens"
        ]
    assert +days == +expected
    ends = {"since": selection["since"] or NOON - 600, "until": selection["until"] or NOON + 2e5}
    if ends["since"] < ends["until"]:
        found = saved.ask(trend, Selection(**selection | ends))
        step = found["interval_s"]
        points = {one["time"]: one["requests"] for one in found["points"] if one["requests"]}
        assert points == Counter(r["received_at"] // step * step for r in wanted)


@examples
@given(
    selections(), st.booleans(), st.sampled_from([(), ("failed",)]), st.sampled_from([0, 0.01, 9])
)
def test_the_pages_of_any_list_have_each_request_once_and_in_order(
    many, selection, slowest_first, outcomes, shortest
):
    saved, rows = many
    wanted = [r for r in chosen(rows, **selection) if r["duration_s"] >= shortest]
    wanted = [r for r in wanted if r["outcome"] in outcomes or not outcomes]
    key = "duration_s" if slowest_first else "received_at"
    wanted.sort(key=lambda r: (r[key], r["received_at"], r["id"]), reverse=True)
    how = {
        "slowest_first": slowest_first,
        "outcomes": frozenset(outcomes),
        "min_duration": shortest,
    }
    ids, after = [], None
    for limit in (1, 40, 500):
        page = saved.requests(Search(**selection, **how, limit=limit, after=after))
        ids += [one["id"] for one in page["requests"]]
        assert (page["matched"], "next" in page) == (len(wanted), len(ids) < len(wanted))
        if "next" not in page:
            break
        after = Position.parse(page["next"])
    assert ids == [r["id"] for r in wanted[:541]]
