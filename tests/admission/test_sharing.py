"""Priorities, fairness, tenants' limits and gateways, through HTTP and with no engine."""

import itertools

import pytest

from tests.support.client import ending
from tests.support.frames import DONE, STOP, TOKEN, usage
from tests.support.waiting import wait_until

TEAMS = {"chat": {"priority": "high"}, "batch": {"priority": "low"}}


class Line:
    """A node with one slot, which is taken until `serve_all`."""

    def __init__(self, serve, **settings):
        settings = {
            "tenant_from": "header:x-team",
            "max_concurrent": 1,
            "max_queue": 99,
            **settings,
        }
        self.node, self._names = serve(**settings), []
        self.node.send_raw("holder", request_headers={"x-team": "holder"}, before=[{"gate": "go"}])
        self.node.reached("holder", "request_admitted")

    def add(self, name, tenant=None, headers=(), tokens=(10, 10), **body):
        headers = {**({"x-team": tenant} if tenant else {}), **dict(headers)}
        script = [TOKEN, STOP, usage(*tokens), DONE]
        self.node.send_raw(name, request_headers=headers, script=script, **body)
        self._names.append(name)
        return wait_until(
            lambda: (
                (found := self.node.timeline(name))
                and (found["outcome"] or found["phases"])
                and found
            )
        )

    def serve_all(self):
        """The names of those that were served, in order."""
        self.node.open_gate("go")
        names = {self.node.ended(name)["id"]: name for name in self._names}
        admitted = self.node.events.of("request_admitted")
        return [names[event.request_id] for event in admitted if event.request_id in names]


def test_priority_goes_before_arrival(serve):
    line = Line(serve, tenants=TEAMS)
    for name, tenant in [
        ("b1", "batch"),
        ("n1", None),
        ("c1", "chat"),
        ("b2", "batch"),
        ("c2", "chat"),
    ]:
        line.add(name, tenant)
    assert line.serve_all() == ["c1", "c2", "n1", "b1", "b2"]
    assert [line.node.timeline(name)["priority"] for name in ("c1", "n1", "b1")] == [
        "high",
        "normal",
        "low",
    ]
    assert "behind 2 requests" in line.node.timeline("c2")["explanation"]


@pytest.mark.parametrize("tenants", [{}, {"a": {}, "b": {}}], ids=["unlisted", "listed"])
def test_a_tenant_that_comes_later_does_not_wait_for_anothers_backlog(serve, tenants):
    line = Line(serve, tenants=tenants)
    for tenant, number in itertools.product("ab", range(4)):
        line.add(f"{tenant}{number}", tenant)
    order = line.serve_all()
    assert [sorted(order[at : at + 2]) for at in range(0, 8, 2)] == [
        [f"a{n}", f"b{n}"] for n in range(4)
    ]


@pytest.mark.parametrize(("weight", "tokens", "share"), [(3, 100, 9), (1, 300, 9), (1, 100, 6)])
def test_shares_follow_weights_and_tokens_and_not_requests(serve, weight, tokens, share):
    line = Line(serve, tenants={"a": {"weight": weight}, "b": {}})
    for number in range(12):
        line.add(f"a{number}", "a", tokens=(100, 100))
        line.add(f"b{number}", "b", tokens=(tokens, tokens))
    assert [name[0] for name in line.serve_all()[:12]].count("a") == share


def test_tokens_that_are_not_known_are_not_free(serve):
    line = Line(serve, tenants={"silent": {}, "counted": {}})
    for number in range(6):
        line.node.send_raw(f"s{number}", request_headers={"x-team": "silent"}, json={})
        line.node.reached(f"s{number}", "request_queued")
        line._names.append(f"s{number}")
    for number in range(6):
        line.add(f"c{number}", "counted", tokens=(20, 250))
    assert 2 <= [name[0] for name in line.serve_all()[:6]].count("s") <= 4


@pytest.mark.parametrize("tenants", [{}, {"honest": {}}], ids=["unlisted", "listed"])
def test_inventing_names_buys_no_larger_share(serve, tenants):
    line = Line(serve, tenants=tenants)
    for number in range(10):
        line.add(f"x{number}", f"invented-{number}")
    for number in range(5):
        line.add(f"h{number}", "honest")
    assert [name[0] for name in line.serve_all()[:10]].count("h") == 5


def test_a_full_queue_pushes_out_its_least_deserving_request(serve):
    line = Line(serve, tenants={**TEAMS, "bulk": {"priority": "low"}}, max_queue=3)
    for name, tenant in [("b1", "batch"), ("b2", "batch"), ("b3", "batch"), ("k1", "bulk")]:
        line.add(name, tenant)
    line.add("c1", "chat")
    assert ending(line.add("b4", "batch")) == ("rejected", "overloaded")
    assert line.serve_all() == ["c1", "b1", "k1"]
    for pushed_out in map(line.node.timeline, ("b2", "b3")):
        assert (*ending(pushed_out), pushed_out["status_code"]) == ("rejected", "overloaded", 429)


@pytest.mark.parametrize("entry", ["batch", "*"])
def test_a_tenants_limit_holds_only_its_own_requests_back(serve, entry):
    node = serve(
        tenant_from="body:user", tenants={entry: {"max_concurrent": 1}, "chat": {}}, max_queue=1
    )
    second = "batch" if entry == "batch" else "another-name"
    for name, user in (("running", "batch"), ("waiting", second)):
        node.send_raw(name, user=user, before=[{"gate": "go"}])
        node.reached(name, "request_admitted" if name == "running" else "request_queued")
    refused = node.post(user=second)
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert node.post(user="chat").status_code == 200
    node.open_gate("go")
    assert ending(node.ended("waiting")) == ("completed", "stop")


@pytest.mark.parametrize(("order", "sign"), [("lower_first", 1), ("higher_first", -1), (None, 0)])
def test_a_requests_own_priority_counts_in_the_engines_sign(serve, order, sign):
    def describe(pulse):
        pulse.engine.describe(priority_order=order, priority_header="X-Priority")

    line = Line(serve, tenant_from=None, prepare=describe)
    line.add("last", priority=9 * sign)
    line.add("later", priority=2 * sign)
    line.add("plain", priority="soon")
    line.add("early", priority=-1 * sign)
    line.add("first", headers={"x-priority": -5 * sign}, priority=9 * sign)
    expected = ["first", "early", "plain", "later", "last"]
    assert line.serve_all() == (expected if order else expected[::-1])


def test_a_client_can_lower_its_priority_but_not_raise_it_above_its_tenants(serve):
    line = Line(
        serve, tenants=TEAMS, prepare=lambda p: p.engine.describe(priority_order="lower_first")
    )
    line.add("modest", "chat", priority=3)
    line.add("pushy", "batch", priority=-100)
    line.add("nameless", priority=-100)
    line.add("chat", "chat")
    assert line.serve_all() == ["chat", "nameless", "pushy", "modest"]


NEW = ("x-llm-d-inference-fairness-id", "x-llm-d-inference-objective", "x-llm-d-slo-ttft-ms")
OLD = ("x-gateway-inference-fairness-id", "x-gateway-inference-objective", "x-slo-ttft-ms")


@pytest.mark.parametrize("names", [NEW, OLD])
@pytest.mark.parametrize("gateway", ["llm-d", None])
def test_a_gateways_headers_count_only_if_the_operator_says_so(serve, clock, names, gateway):
    line = Line(serve, gateway=gateway, tenants=TEAMS, clock=clock, max_queue=4)
    for name, objective, target in [
        ("shed", "batch", "nan"),
        ("plain", "other", "9000"),
        ("entry", "chat", "500"),
        ("claimed", "999", ""),
    ]:
        line.add(name, "own", zip(names, ("team", objective, target), strict=True))
    refused = (
        line.node.post(request_headers={names[0]: "team", names[1]: "batch"}) if gateway else None
    )
    clock.advance(1)
    order = line.serve_all()
    found = [line.node.timeline(name) for name in ("shed", "plain", "entry")]
    if gateway:
        assert [name for name in order if name != "shed"] == ["entry", "plain", "claimed"]
        assert [(one["tenant"], one["priority"]) for one in found] == [
            ("team", "low"),
            ("team", "normal"),
            ("team", "high"),
        ]
        assert [one["met_targets"] for one in found[1:]] == [True, False]
        assert refused.headers["x-llm-d-request-dropped-reason"] == "rejected-saturated"
    else:
        assert order == ["shed", "plain", "entry", "claimed"]
        assert {(one["tenant"], one["priority"], one["met_targets"]) for one in found} == {
            ("own", "normal", None)
        }
