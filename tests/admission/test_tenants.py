"""Who a request is for."""

import hashlib
import re

import pytest
from fastapi import HTTPException

import inferpulse
from inferpulse.companion.analysis.steps.usage import MAX_UNLISTED_LABELS
from tests.support.client import data_of
from tests.support.scripted_app import create_app
from tests.support.waiting import wait_until

KEY = "sk-very-secret-key"
DIGEST = hashlib.sha256(KEY.encode()).hexdigest()
REQUESTS = "inferpulse_tenant_requests_total"


@pytest.mark.parametrize(
    ("source", "headers", "body", "tenant"),
    [
        ("header:X-Team", {"x-team": "chat"}, {}, "chat"),
        (" Header: x-team ", {"X-TEAM": "Zoë".encode()}, {}, "Zoë"),
        ("header:x-team", [("x-team", "forged"), ("x-team", "gateway")], {}, "gateway"),
        ("header:x-team", {}, {}, None),
        ("body:user", {}, {"messages": [{"user": "inner"}], "user": "ann"}, "ann"),
        ("body:user", {}, {"user": 1234}, "1234"),
        ("body:user", {}, {"user": {"name": "ann"}}, None),
        ("body:user", {}, {"prompt": "x" * 3_000_000, "user": "late"}, "late"),
        ("body:metadata.user_id", {}, {"metadata": {"user_id": "ann"}}, "ann"),
        ("baggage:team", {"baggage": "a=1, team = my%20team;ttl=1,b=2"}, {}, "my team"),
        ("baggage:team", {"baggage": "steam=x"}, {}, None),
        (lambda scope: scope["path"].rpartition("/")[2], {}, {}, "completions"),
    ],
)
def test_each_source_reaches_the_timeline_the_outcome_and_the_filter(
    serve, source, headers, body, tenant
):
    node = serve(tenant_from=source)
    timeline = node.ended(node.post(request_headers=headers, **body))
    assert timeline["tenant"] == data_of(timeline, "request_completed")["tenant"] == tenant
    assert list(node.usage()) == [tenant]
    matched = node.admin.get("/pulse/requests", params={"tenant": tenant or "any"}).json()[
        "matched"
    ]
    assert matched == (tenant is not None)


def test_a_function_that_raises_costs_only_the_tenant(serve):
    node = serve(tenant_from=lambda scope: scope["user"], expect_errors=True)
    timeline = node.ended(node.post())
    assert (timeline["outcome"], timeline["tenant"]) == ("completed", None)
    assert node.state()["events"]["internal_errors"] == {"tenant_from": 1}


def test_a_key_is_named_by_a_keyed_hash_or_its_entry_and_never_kept(collector, serve, tmp_path):
    def name_on(node, header="authorization", value=f"Bearer {KEY}"):
        return node.ended(node.post(request_headers={header: value}))["tenant"]

    folders = {"state_dir": tmp_path / "state", "journal_dir": tmp_path / "journal"}
    node = serve(tenant_from="api_key", export=collector.export(), **folders)
    name = name_on(node)
    assert re.fullmatch("key-[0-9a-f]{12}", name)
    assert name[4:] not in DIGEST
    assert name_on(node, "x-api-key", KEY) == name != name_on(node, value="Bearer another")
    assert name_on(serve(tenant_from="api_key", state_dir=folders["state_dir"])) == name
    replicas = [serve(tenant_from="api_key", tenant_secret="shared") for _ in range(2)]
    assert name_on(replicas[0]) == name_on(replicas[1]) != name
    listed = {"search": {"key_sha256": f"{DIGEST.upper()}  -"}}
    assert name_on(serve(tenant_from="api_key", tenants=listed)) == "search"

    shown = [node.admin.get(path).text for path in ("/metrics", "/pulse/state", "/pulse/trace")]
    wait_until(lambda: len(collector.spans("request")) == 3)
    node.close()
    shown += [path.read_text("latin-1") for path in tmp_path.rglob("*") if path.is_file()]
    everything = "".join([*shown, str(collector.received), str(node.events)])
    assert name in everything
    assert KEY not in everything
    assert DIGEST not in everything


def test_invented_names_are_bounded_and_a_listed_tenant_keeps_its_label(serve):
    node = serve(tenant_from="header:x-team", tenants={"chat": {}, "*": {"weight": 2}})
    assert node.metric(REQUESTS, with_token=True, tenant="chat") == 0
    node.ended(node.post(request_headers={"x-team": "refused"}, json={}, status=401))
    for name in [*(f"made-up-{number}" for number in range(MAX_UNLISTED_LABELS + 5)), "chat"]:
        node.ended(node.post(request_headers={"x-team": name}))
    labels = set(re.findall(rf'{REQUESTS}.*tenant="(.*?)"', node.admin.get("/metrics").text))
    assert len(labels) == MAX_UNLISTED_LABELS + 2
    assert "refused" not in labels
    assert node.metric(REQUESTS, with_token=True, tenant="chat") == 1
    assert node.metric(REQUESTS, with_token=True, tenant="other") == 6
    assert len(node.usage()) == MAX_UNLISTED_LABELS + 6


def test_the_metrics_token_gets_our_series_from_an_app_that_refuses_it(serve):
    app = create_app()

    @app.get("/metrics")
    def refuse():
        raise HTTPException(401)

    node = serve(app, metrics_token="scrape")
    assert node.http.get("/metrics").status_code == 401
    scraped = node.http.get("/metrics", headers={"authorization": "Bearer scrape"})
    assert "inferpulse_node_status" in scraped.raise_for_status().text


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('{"chat": {"priority": "urgent"}}', "'chat' has a bad priority 'urgent'"),
        ('{"a": {}, "chat": {"wieght": 2}}', "'chat' has the unknown field 'wieght'"),
        ('{"chat": {"weight": 0}}', "'chat' has a bad weight"),
        ('{"chat": {"max_concurrent": 1.5}}', "'chat' has a bad max_concurrent"),
        ('{"chat": {"first_token_target": "soon"}}', "'chat' has a bad first_token_target"),
        ('{"chat": "high"}', "'chat' must be an object"),
        ('{"chat": {}, "chat": {}}', "'chat' is given twice"),
        ('{"a": {}, "chat": {"weight": 2,}}', "in or after the entry 'chat'"),
        (f'{{"chat": {{"key_sha256": "{KEY}"}}}}', "'chat' has a bad key_sha256"),
        ('["chat"]', "expected an object by name"),
    ],
)
def test_a_malformed_entry_stops_start_up_and_is_named(monkeypatch, text, named):
    monkeypatch.setenv("INFERPULSE_TENANTS", text)
    with pytest.raises(ValueError, match="INFERPULSE_TENANTS") as raised:
        inferpulse.Config()
    assert named in str(raised.value)
    assert KEY not in str(raised.value)


def test_tenants_as_people_type_them(monkeypatch):
    typed = """'{" chat ": {"Priority": "HIGH", "weight": "2", "first-token-target": "500ms"}}' """
    monkeypatch.setenv("INFERPULSE_TENANTS", typed)
    clean = {"chat": {"priority": "high", "weight": 2, "first_token_target": 0.5}}
    assert inferpulse.Config().tenants == inferpulse.Config(tenants=clean).tenants


@pytest.mark.parametrize("source", ["x-team", "cookie:a", "header:", "header:Authorization"])
def test_a_source_that_is_unknown_or_holds_a_secret_is_refused(source):
    with pytest.raises(ValueError, match=r"tenant_from.*api_key"):
        inferpulse.Config(tenant_from=source)
