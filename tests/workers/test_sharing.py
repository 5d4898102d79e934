"""One queue's order, shares and tenants' limits, across two workers."""

import json

from tests.support.client import CHAT, ending
from tests.support.waiting import wait_until
from tests.workers.multi_worker import UVICORN, multi_worker_server

TEAMS = {"chat": {"priority": "high"}, "a": {}, "b": {}, "capped": {"max_concurrent": 1}}
SETTINGS = {"tenant_from": "header:x-team", "tenants": json.dumps(TEAMS), "first_token_target": 600}


def send(worker, name, tenant, reaches="request_queued", **body):
    headers = {"x-request-id": name, "x-team": tenant, "content-type": "application/json"}
    worker.connection().request("POST", CHAT, json.dumps(body), headers)
    return worker.reached(name, reaches)


def admitted_at(timeline):
    return next(e["time"] for e in timeline["events"] if e["kind"] == "request_admitted")


def test_priority_fairness_and_pushing_out_hold_across_workers(tmp_path):
    with multi_worker_server(UVICORN, tmp_path, max_concurrent=1, max_queue=7, **SETTINGS) as node:
        _, one, other = node
        send(one, "holder", "capped", "request_admitted", before=[{"gate": "go"}])
        for number in range(4):
            send(one, f"a{number}", "a")
        for number in range(3):
            send(other, f"b{number}", "b")
        send(other, "chat", "chat")
        assert ending(one.ended("a3")) == ("rejected", "overloaded")
        one.open_gate("go")
        names = ["chat", *(f"{tenant}{number}" for number in range(3) for tenant in "ab")]
        first, *order = sorted(names, key=lambda name: admitted_at(one.ended(name)))
        assert first == "chat"
        assert [sorted(order[at : at + 2]) for at in (0, 2, 4)] == [
            [f"a{n}", f"b{n}"] for n in range(3)
        ]
        for worker in (one, other):
            wait_until(lambda worker=worker: worker.state()["targets"]["met"] == 8)
            assert worker.metric("inferpulse_target_misses_total", cause="refused") == 1


def test_a_tenants_limit_is_for_the_node_and_its_oldest_request_goes_first(tmp_path):
    with multi_worker_server(UVICORN, tmp_path, max_queue=5, **SETTINGS) as node:
        _, one, other = node
        send(one, "holder", "capped", "request_admitted", before=[{"gate": "go"}])
        send(other, "older", "capped")
        send(one, "newer", "capped")
        send(other, "free", "a", "request_completed")
        one.open_gate("go")
        assert admitted_at(one.ended("older")) < admitted_at(one.ended("newer"))
