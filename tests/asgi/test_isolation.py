"""Nothing of one caller's, or of ours, reaches another."""

import asyncio

import httpx
import pytest
from fastapi import FastAPI, Request

import inferpulse
from tests.support.client import CHAT, TOKEN
from tests.support.frames import COMPLETION

METRICS_TOKEN = "test-metrics-token"
LONG = "team-" + "x" * 200


@pytest.mark.parametrize(
    ("source", "header", "prefix"),
    [
        ({"tenant_from": "header:x-team"}, "x-team", b""),
        ({"tenant_from": "baggage:team"}, "baggage", b"team="),
        ({"gateway": "llm-d"}, "x-llm-d-inference-fairness-id", b""),
        ({"tenant_from": lambda scope: dict(scope["headers"])[b"x-team"]}, "x-team", b""),
    ],
)
def test_two_names_never_become_one_tenant(serve, source, header, prefix):
    names = ["Bäcker".encode("latin-1"), "Böcker".encode("latin-1"), "Bücker".encode()]
    names += ["Šimon".encode("cp1252"), "Žimon".encode("cp1252"), b"a\xa0", b"a"]
    names += [f"{LONG}{end}".encode() for end in "12"]
    names += [f"a{mark}b".encode() for mark in "\u200b\u200e"]
    node = serve(**source)
    for name in names:
        node.ended(node.post(request_headers={header: prefix + name}))
    tenants = list(node.usage())
    assert len(tenants) == len(names)
    assert {"Bäcker", "Böcker", "Bücker", "a"} < set(tenants)
    assert all(name.isprintable() and len(name) <= 128 for name in tenants)


def test_percent_encoded_latin_1_in_baggage_and_a_callers_id_in_latin_1(serve):
    node = serve(tenant_from="baggage:team")
    node.post(request_headers={"baggage": "team=B%E4cker", "x-request-id": b"b\xf6-1"})
    assert node.ended("bö-1")["tenant"] == "Bäcker"


def echoing_app():
    app = FastAPI()
    app.state.seen = []

    @app.api_route("/{path:path}", methods=["GET", "POST"])
    def echo(request: Request):
        app.state.seen.append(repr(request.scope))
        return COMPLETION

    return app


@pytest.mark.parametrize("route", ["GET /metrics", "GET /ping", "GET /pulse/x", f"POST {CHAT}"])
def test_no_token_of_ours_reaches_the_app_and_its_own_key_does(serve, route):
    node = serve(echoing_app(), metrics_token=METRICS_TOKEN, app_health_path="none")
    for token in (TOKEN, METRICS_TOKEN):
        headers = [("authorization", f"bearer  {token}"), ("authorization", "Bearer serving-key")]
        node.http.request(*route.split(), headers=[*headers, ("x-api-key", token)])
        seen = node.app.state.seen.pop()
        assert (token in seen, "Bearer serving-key" in seen) == (False, True)
    assert ("token_withheld" in node.state()["node"]["fallbacks"]) == (CHAT in route)


def test_a_wrapped_app_that_is_mounted_in_another_still_takes_their_shared_token(serve):
    inner, outer = FastAPI(), FastAPI()
    outer.mount("/inner", inferpulse.Middleware(inner, inferpulse.Config(admin_token=TOKEN)))
    node = serve(outer)
    assert node.admin.get("/inner/pulse/state").status_code == 200
    assert node.http.get("/inner/pulse/state").status_code == 401


def test_a_batching_task_does_not_keep_the_request_that_started_it(serve):
    app, questions, tasks = FastAPI(), asyncio.Queue(), []

    async def batch():
        while True:
            (await questions.get()).set_result(inferpulse.current_request().tenant)

    @app.post(CHAT)
    async def chat():
        tasks.append(tasks or asyncio.create_task(batch()))
        questions.put_nowait(answer := asyncio.Future())
        return {"tenant": await answer}

    node = serve(app, tenant_from="header:x-team")
    node.ended(node.post(request_headers={"x-team": "alice"}))
    assert node.post(request_headers={"x-team": "bob"}).json() == {"tenant": None}


def test_a_connections_next_request_does_not_get_the_last_ones_handle(serve):
    """uvicorn resumes reading from inside a request, once a large body has made it pause."""
    app = FastAPI()

    @app.post(CHAT)
    async def chat(request: Request):
        await request.body()
        inferpulse.current_request().continues_in(asyncio.Future())

    @app.get("/who")
    async def who():
        return inferpulse.current_request().tenant

    node = serve(app, tenant_from="header:x-team", uvicorn={"loop": "asyncio"})
    with httpx.Client(base_url=node.url, trust_env=False) as gateway:
        gateway.post(CHAT, content=b"x" * 2_000_000, headers={"x-team": "alice"})
        assert gateway.get("/who").json() is None
