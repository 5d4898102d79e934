"""The saved fixture never changes: every later release must open it."""

import json
import os
import shutil

from inferpulse.companion.store.history.backlog import MAX_DELAYS
from tests.history.saved import NOON, SavedHistory, answer, callers, rounded, save, timeline
from tests.support.servers import ROOT
from tests.support.waiting import wait_until

FIXTURE = ROOT / "tests/export/fixtures/format-1-history"


def test_format_1_opens_whole(serve, tmp_path):
    shutil.copytree(FIXTURE, tmp_path / "history")
    (run,) = tmp_path.glob("history/run-*.json")
    os.utime(run, (NOON, NOON))
    node = serve(state_dir=tmp_path)
    (incident,) = wait_until(lambda: node.state()["incidents"])
    assert callers(answer(node, f"incidents/{incident['id']}")) == ["struck"]
    for expected in json.loads(FIXTURE.with_suffix(".json").read_text()):
        found = node.timeline(expected["client_id"])
        assert {name: found[name] for name in expected} == rounded(expected)
    usage = {name: row["requests"] for name, row in node.usage().items()}
    assert usage == {"t0": 150, "t1": 150, "chat": 2, "docs": 1}
    runs = answer(node, "summary")["nodes"]
    assert 3 < sum(one["requests"] for one in runs) < 303
    assert [one["events"][0]["kind"] for one in runs if one["culprits"]] == ["node_starting"]


def delay(seconds, cause="other_prefill", culprit=None, tenant=None):
    names = {"request_id": culprit, "tenant": tenant}
    return {"cause": cause, "seconds": seconds, "start_s": 1 / seconds, **names}


def test_of_many_delays_the_notable_keep_their_culprits_and_each_cause_its_total(tmp_path):
    ids = [f"{n:012x}{instance}" for n in range(20) for instance in ("0000beef", "0000cafe")]
    notable = [delay(40 - n, culprit=one, tenant=f"t{n % 3}") for n, one in enumerate(ids)]
    small = [delay(0.05, culprit=one, tenant="é") for one in ids] + [delay(0.01, "server_busy")]
    save(
        tmp_path,
        [
            timeline(id=f"{100 + n:012x}0000beef", client_id=f"r{n}", tenant="t1", delays=delays)
            for n, delays in enumerate((notable[:3] + small, notable, notable[:MAX_DELAYS]))
        ],
    )
    few, many, all_kept = (SavedHistory(tmp_path).find(f"r{n}")["delays"] for n in range(3))
    assert few == rounded([*notable[:3], delay(2.0, tenant="é") | {"start_s": 20.0}, small[-1]])
    assert all_kept == many[1:] == rounded(notable[:MAX_DELAYS])
    rest = sum(one["seconds"] for one in notable[MAX_DELAYS:])
    assert (many[0]["seconds"], many[0]["request_id"], many[0]["tenant"]) == (rest, None, None)
