"""A bill: several sources together, by any dimension, with prices."""

import codecs
import csv
import io
import shutil
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from inferpulse.parsing.times import parse_time
from tests.cli.running import run, run_in_process
from tests.history.saved import NOON, answer, save, segments, timeline
from tests.steps.own_engine import OwnEngine

USED = {"input_tokens": 1_000_000, "cached_tokens": 400_000, "output_tokens": 50_000}
PRICES = "input=2,cached=0.2,output=10,gpu_hour=4"


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def requests_in(*arguments):
    result = run_in_process("usage", *arguments, "--json")
    assert result.code == 0, result.err
    return sum(row["requests"] for row in result.json["tenants"])


@pytest.fixture
def one(tmp_path):
    save(tmp_path / "one", [timeline(tenant="研究部", gpu_seconds=900, **USED)])
    return "--file", tmp_path / "one"


def test_folders_files_copies_and_nodes_add_up_with_each_request_once(serve, tmp_path):
    retired = tmp_path / "retired"
    save(retired / "a", [timeline(NOON + n) for n in range(900)], name="a", max_bytes=2**18)
    shutil.copytree(retired / "a", tmp_path / "backup")
    save(retired / "a", [timeline(NOON + n) for n in range(500)], name="a", max_bytes=2**18)
    save(deep := retired / "zone-2/volume", [timeline() for _ in range(700)], max_bytes=2**20)
    (retired / "lost+found").mkdir()
    node = serve(state_dir=tmp_path / "live")
    node.ended(node.post())
    assert requests_in("--file", retired / "a", "--file", deep) == 2100
    assert requests_in("--file", retired, "--file", deep, "--file", tmp_path / "backup") == 2100
    assert len(files := segments(deep)) > 1
    assert requests_in(*(word for path in files for word in ("--file", path))) == 700
    assert requests_in("--url", node.url, "--file", retired) == 2101
    assert requests_in("--url", node.url, "--file", tmp_path) == 2101
    node.close()
    result = run_in_process("usage", "--url", node.url, "--file", retired, "--json")
    assert (result.code, result.json["partial"], result.json["tenants"][0]["requests"]) == (
        3,
        True,
        2100,
    )
    assert "No such file" in run_in_process("usage", "--file", retired, "--file", "typo").failed(6)


@pytest.mark.parametrize(
    ("price", "cost"),
    [
        ([PRICES], 1.2 + 0.08 + 0.5 + 1),
        ([" Input = $2; CACHED=.2 ", "--price", "output=10. gpu-hour=4"], 2.78),
        (["input=2"], 2),
        (["input=2,cached=0"], 1.2),
        (["gpu_hour=0.00004"], 0.00001),
    ],
)
def test_prices(one, price, cost):
    result = run_in_process("usage", *one, "--csv", "--price", *price)
    (row,) = rows_of(result.out)
    assert (float(row["cost"]), "e" in row["cost"], result.err) == (pytest.approx(cost), False, "")


def test_a_cost_says_what_it_leaves_out(tmp_path):
    unknown = dict.fromkeys(USED)
    embedding = {"operation": "embeddings", "input_tokens": 500_000, "output_tokens": None}
    save(tmp_path, [timeline(tenant="a", **embedding), timeline(tenant="b", **unknown)])
    for tenant, cost, is_short in (("a", 1.0, False), ("b", None, True)):
        priced = "--tenant", tenant, "--price", "input=2,output=10", "--json"
        result = run_in_process("usage", "--file", tmp_path, *priced)
        assert (result.json["tenants"][0]["cost"], "not known" in result.err) == (cost, is_short)


@pytest.mark.parametrize(
    "words",
    [
        *(["--price", text] for text in ("2", "input=-1", "input=nan", "input=0,2", "in=2", "")),
        *(["--price", "input=1", "--price", "input=2"], ["--by", "team"], ["--by", ""]),
    ],
)
def test_a_bad_price_or_dimension_is_refused(one, words):
    assert f"for {words[0]}: expected" in run_in_process("usage", *one, *words).failed(2)


def test_a_file_for_excel_has_a_bom_and_standard_output_has_none(one, tmp_path):
    path, how = tmp_path / "bill.csv", ["--by", "tenant,model,month", "--price", PRICES]
    printed = run("usage", *one, *how, "--csv", PYTHONUTF8=None, PYTHONIOENCODING="latin-1").out
    assert printed.splitlines()[1].startswith(
        "研究部,tiny,2026-03,1,1000000,50000,400000,900.0,,0,"
    )
    receipt = run_in_process("usage", *one, *how, "--output", path).out
    assert path.read_bytes() == codecs.BOM_UTF8 + printed.replace("\n", "\r\n").encode()
    assert (f"Wrote 1 row to {path}" in receipt, "2.7800 in all" in receipt) == (True, True)
    assert "cannot be written" in run_in_process("usage", *one, "-o", tmp_path).failed(2)


@pytest.mark.parametrize("zone", ["Europe/Berlin", "Asia/Kathmandu", "America/Santiago"])
def test_days_and_months_are_local_also_where_the_clocks_change(serve, tmp_path, zone):
    times = [NOON + 26 * 86400 + n * 1234 for n in range(900)]
    save(tmp_path, [timeline(at) for at in times])
    days = [datetime.fromtimestamp(at, ZoneInfo(zone)).date().isoformat() for at in times]
    april = "--since", "2026-04", "--until", "2026-05", "--by", "month", "--csv"
    for source in (("--file", tmp_path), ("--url", serve(state_dir=tmp_path).url)):
        found = rows_of(run("usage", *source, "--by", "day", "--csv", TZ=zone).out)
        assert {row["day"]: int(row["requests"]) for row in found} == {
            d: days.count(d) for d in days
        }
        (row,) = rows_of(run("usage", *source, *april, TZ=zone).out)
        assert (row["month"], int(row["requests"])) == (
            "2026-04",
            sum(d >= "2026-04" for d in days),
        )


@pytest.mark.parametrize(
    ("text", "day"),
    [("last month", "2026-12-01"), ("This  Month", "2027-01-01"), ("2027-2", "2027-02-01")],
)
def test_a_month_as_people_type_it(text, day):
    now = parse_time("2027-01-31T23:00Z", 0)
    assert parse_time(text, now) == parse_time(day, now)


def test_idle_time_is_shown_apart_and_with_the_tenants_makes_up_the_whole(serve, clock):
    engine, began = OwnEngine(serve, clock), clock.unix()
    engine.send(4000, 30, tenant="chat")
    engine.finish()
    clock.advance(1800)
    found = answer(engine.node, "usage", group_by="tenant,day")
    (used,), (idle,) = found["tenants"], found["idle"]
    assert used["gpu_seconds"] == pytest.approx(engine.busy_s, abs=1e-3)
    assert used["gpu_seconds"] + idle["gpu_seconds"] == pytest.approx(clock.unix() - began, abs=0.1)
    priced = "usage", "--url", engine.node.url, "--price", "gpu_hour=4"
    assert run_in_process(*priced, "--json").json["idle"][0]["cost"] == pytest.approx(2, abs=0.001)
    assert "Idle  no tenant is charged for it" in run_in_process(*priced).out
    assert [row["tenant"] for row in rows_of(run_in_process(*priced, "--csv").out)] == ["chat"]
