import asyncio

import pytest
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from prometheus_client import CollectorRegistry, Gauge, make_asgi_app
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from inferpulse.companion.export.metrics.request import MAX_MODEL_LABELS
from tests.support.frames import ANSWER, COMPLETION
from tests.support.scripted_app import create_app
from tests.support.waiting import wait_until

OPENMETRICS = {"accept": "application/openmetrics-text;version=1.0.0,text/plain;q=0.5"}


@pytest.fixture
def app_with_metrics():
    app, registry = create_app(), CollectorRegistry()
    Gauge("app_waiting", "The app's own.", registry=registry).set(4)
    app.mount("/metrics", make_asgi_app(registry))
    return app


def test_the_apps_series_are_kept_beside_ours_in_each_format(serve, app_with_metrics):
    node = serve(app_with_metrics)
    node.ended(node.post())
    assert (node.metric("app_waiting"), node.metric("inferpulse_requests_total")) == (4, 1)
    response = node.http.get("/metrics", headers=OPENMETRICS)
    assert response.headers["content-type"].startswith("application/openmetrics-text")
    assert response.headers["content-encoding"] == "gzip"
    names = {family.name for family in text_string_to_metric_families(response.text)}
    assert {"app_waiting", "inferpulse_requests", "gen_ai_server_request_duration_seconds"} <= names
    plain = node.http.get("/metrics", headers={"accept-encoding": "gzip;q=0"})
    assert "content-encoding" not in plain.headers


def test_the_apps_auth_guards_ours_too(serve):
    app = create_app()

    @app.middleware("http")
    async def guard(request, call_next):
        if request.headers.get("x-key") != "k":
            return PlainTextResponse("who?", 401)
        return await call_next(request)

    node = serve(app)
    refused = node.http.get("/metrics")
    assert (refused.status_code, refused.text) == (401, "who?")
    assert (
        "inferpulse_requests_in_flight 0" in node.http.get("/metrics", headers={"x-key": "k"}).text
    )


def test_ours_are_served_with_a_warning_while_the_apps_route_is_broken(serve):
    app, bodies = create_app(), ["app_up 1\n", None]
    app.get("/metrics")(lambda: PlainTextResponse(bodies.pop().upper()))
    node = serve(app)
    assert node.metric("inferpulse_requests_in_flight") == 0
    assert node.events.of("warning_raised", key="app_metrics")
    assert node.metric("APP_UP") == 1
    assert node.events.of("warning_cleared", key="app_metrics")


def test_an_app_with_json_metrics_keeps_them_and_a_scraper_gets_ours(serve):
    app = create_app()
    app.get("/metrics")(lambda: JSONResponse({"mine": 1}))
    node = serve(app)
    assert node.http.get("/metrics").json() == {"mine": 1}
    assert "inferpulse_node_status" in node.http.get("/metrics", headers=OPENMETRICS).text


def test_a_family_that_the_app_declares_is_not_repeated(serve):
    app, theirs = (
        create_app(),
        "# TYPE inferpulse_requests_total counter\ninferpulse_requests_total 9",
    )
    app.get("/metrics")(lambda: PlainTextResponse(theirs))
    node = serve(app)
    node.ended(node.post())
    assert node.metric("inferpulse_requests_total") == 9


def test_model_labels_come_from_successes_only_are_bounded_and_stay_text(serve):
    node, odd = serve(), 'a"b\\c} 1'
    node.ended(node.post(model="made-up", json={}, status=500))
    for model in [odd, *map(str, range(MAX_MODEL_LABELS + 4))]:
        node.ended(node.post(json={**COMPLETION, "model": model}))
    assert "made-up" not in node.http.get("/metrics").text
    assert node.metric("inferpulse_tokens_total", model=odd, type="output") == 3
    assert node.metric("inferpulse_tokens_total", model="other", type="output") == 15


def test_engine_reports_feed_the_phase_histograms(serve, clock):
    node = serve(clock=clock)
    reports = [("queued", 2), ("prefill_started", 0.5), ("tokens", 0.25), ("tokens", 0)]
    script = [
        step for n, (hook, _) in enumerate(reports) for step in ({"hook": hook}, {"gate": f"g{n}"})
    ]
    response = node.stream(script=script + ANSWER)
    for number, (_, seconds) in enumerate(reports):
        wait_until(lambda number=number: f"g{number}" in node.app.state.waiting)
        clock.advance(seconds)
        node.open_gate(f"g{number}")
    node.ended(response)
    names = ("queue_time", "prefill_time", "inter_token_time")
    assert [node.metric(f"inferpulse_{name}_seconds_sum") for name in names] == [2, 0.5, 0.25]
    first_token = "gen_ai_server_time_to_first_token_seconds_bucket"
    assert [node.metric(first_token, le=bound) for bound in ("1.0", "2.5", "+Inf")] == [0, 1, 1]


@pytest.mark.parametrize("status", [204, 400, 410, 422, 429, 500])
def test_ours_are_served_whatever_error_the_app_answers_with(serve, status):
    app = create_app()
    app.get("/{job_id}")(lambda job_id: Response(status_code=status))
    assert serve(app, app_health_path=None).metric("inferpulse_requests_in_flight") == 0


async def cancelled():
    raise asyncio.CancelledError


def not_gzip():
    return PlainTextResponse("app_up 1\n", headers={"content-encoding": "gzip"})


@pytest.mark.parametrize("route", [cancelled, not_gzip])
def test_ours_are_served_when_the_apps_route_misbehaves(serve, route):
    app = create_app()
    app.get("/metrics")(route)
    node = serve(app)
    assert node.metric("inferpulse_requests_in_flight") == 0
    assert node.events.of("warning_raised", key="app_metrics")


def test_a_redirect_is_still_relayed(serve):
    app = create_app()
    app.get("/metrics")(lambda: Response(status_code=302, headers={"location": "/login"}))
    assert serve(app).http.get("/metrics").headers["location"] == "/login"


def test_outcome_series_exist_at_zero_before_their_first_request(serve):
    node = serve()
    for outcome, reason in (("rejected", "overloaded"), ("failed", "out_of_memory")):
        assert node.metric("inferpulse_requests_total", outcome=outcome, reason=reason) == 0
    assert node.metric("inferpulse_events_dropped_total") == 0


def test_buckets_tell_apart_long_waits_and_fast_tokens(serve, clock):
    node = serve(clock=clock)
    steps = [
        {"hook": "queued"},
        {"gate": "a"},
        {"hook": "tokens"},
        {"gate": "b"},
        {"hook": "tokens"},
    ]
    response = node.stream(script=steps + ANSWER)
    for gate, seconds in (("a", 14), ("b", 0.005)):
        wait_until(lambda gate=gate: gate in node.app.state.waiting)
        clock.advance(seconds)
        node.open_gate(gate)
    node.ended(response)
    for name, bounds in (("to_first", ("10.0", "15.0")), ("per_output", ("0.004", "0.006"))):
        bucket = f"gen_ai_server_time_{name}_token_seconds_bucket"
        assert [node.metric(bucket, le=bound) for bound in bounds] == [0, 1]
