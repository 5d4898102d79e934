"""`request.failed`, and handles in other processes."""

import concurrent.futures
import copy
import multiprocessing
import pickle
import queue
from pathlib import Path

import pytest
from fastapi import FastAPI, HTTPException

import inferpulse
from inferpulse.server.handles import remote
from tests.hand_written import worker
from tests.support.client import data_of, ending, kinds
from tests.support.inside import server_of
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def pool():
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        yield pool


@pytest.fixture
def held(serve):
    """A node whose handler hands out its request's handle, and waits to be let go."""
    app, handles, release = FastAPI(), queue.Queue(), queue.Queue()

    @app.post("/ask")
    def ask():
        handles.put(inferpulse.current_request())
        return release.get(timeout=60)

    node = serve(app, inference_paths=["/ask"])
    node.open = lambda name: (node.send_raw(name, "/ask"), handles.get(timeout=20))
    node.release = lambda: release.put("an answer")
    yield node
    for _ in range(2):
        node.release()


def test_a_reported_error_fails_a_request_whose_response_is_a_200(handling):
    timeline = handling(lambda request: request.failed(KeyError("secret")) or "half an answer")
    assert (handling.response.status_code, handling.response.json()) == (200, "half an answer")
    assert ending(timeline) == ("failed", "exception")
    assert data_of(timeline, "request_failed")["error_type"] == "KeyError"
    assert "secret" not in repr(timeline)


def test_a_reported_error_that_the_app_answers_with_a_400_is_the_callers(handling):
    def handler(request):
        request.failed(ValueError())
        raise HTTPException(400)

    assert ending(handling(handler)) == ("rejected", "bad_request")


def test_a_client_that_gives_up_on_a_failed_request_did_not_cancel_it(held):
    connection, request = held.open("stuck")
    request.failed(worker.out_of_memory())
    connection.close()
    assert ending(held.ended("stuck")) == ("failed", "out_of_memory")


def test_outside_a_request_a_handle_does_nothing_here_or_elsewhere(pool):
    request = inferpulse.current_request()
    request.failed(KeyError())
    pool.submit(worker.answer, request, 1).result()
    assert pool.submit(worker.is_cancelled, request).result() is False


@pytest.mark.parametrize("tokens", [3, 2_000])
def test_every_report_from_another_process_comes_before_the_outcome(handling, pool, tokens):
    def handler(request):
        return pool.submit(worker.answer, request, tokens).result()

    timeline = handling(handler, tenant_from=lambda scope: "acme")
    assert ending(timeline) == ("completed", "stop")
    counts = [timeline[f"{name}_tokens"] for name in ("input", "cached", "output")]
    assert counts == [7, 4, tokens]
    assert data_of(timeline, "custom.routed") == {"to": timeline["id"], "tenant": "acme"}
    assert [phase["name"] for phase in timeline["phases"]] == ["prefill", "decode"]


def test_a_finish_reason_that_is_not_valid_unicode_does_not_raise_in_a_worker(handling):
    def handler(request):
        passed_on = pickle.loads(pickle.dumps(request))
        passed_on.tokens()
        passed_on.finished("\ud800")

    assert data_of(handling(handler), "generation_completed")["finish_reason"] == "other"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_handle_works_in_a_process_that_the_handler_forks(handling):
    def handler(request):
        child = multiprocessing.get_context("fork").Process(target=worker.answer, args=(request, 3))
        child.start()
        child.join(20)

    assert handling(handler)["output_tokens"] == 3


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_pool_that_one_request_forked_does_not_keep_that_request(serve):
    app, context = FastAPI(), multiprocessing.get_context("fork")
    with concurrent.futures.ProcessPoolExecutor(1, context) as forked:

        @app.post("/ask")
        def ask():
            forked.submit(worker.answer, inferpulse.current_request(), 7).result()
            return forked.submit(worker.current_tenant).result()

        node = serve(app, inference_paths=["/ask"], tenant_from="header:x-team")
        for name in ("alice", "bob"):
            response = node.post("/ask", {"x-team": name})
            assert (response.json(), node.ended(response)["output_tokens"]) == (None, 7)


@pytest.mark.parametrize(("then", "tokens"), [("goes on", 30_000), ("dies", None)])
def test_an_answer_that_overtakes_its_reports_has_all_of_them_or_no_count(
    held, monkeypatch, then, tokens
):
    request = pickle.loads(pickle.dumps(held.open("fast")[1]))
    request.prefill_started(7)
    connection = remote.connection_to(request._address.folder)
    with monkeypatch.context() as starved:
        starved.setattr(connection._channel, "_write", lambda: None)
        for _ in range(30_000):
            request.tokens()
        request.finished("length")
        held.release()
        wait_until(
            lambda: any(one.answered_at for one in server_of(held.pulse).requests.in_flight())
        )
        if then == "dies":
            connection._channel.close()
    timeline = held.ended("fast")
    assert (timeline["outcome"], timeline["output_tokens"]) == ("completed", tokens)
    assert held.usage()[None]["uncounted_requests"] == (tokens is None)


def test_one_oom_in_a_workers_batch_fails_each_request_and_is_reported_once(held, pool):
    requests = [held.open(name)[1] for name in ("one", "two")]
    pool.submit(worker.fail_all, requests).result()
    for _ in requests:
        held.release()
    assert {ending(held.ended(name)) for name in ("one", "two")} == {("failed", "out_of_memory")}
    held.events.wait_for("request_failed", count=2)
    (oom,) = held.events.of("out_of_memory_condition")
    assert oom.data["requested_bytes"] == 2 * 2**30


def test_a_worker_learns_that_the_client_has_left_even_before_it_looks(held, pool):
    connection, request = held.open("leaver")
    stopped = pool.submit(worker.work_until_cancelled, request)
    held.reached("leaver", "first_token_produced")
    assert not stopped.done()
    connection.close()
    assert stopped.result(20)
    assert "generation_cancelled" in kinds(held.ended("leaver"))

    connection, request = held.open("early")
    connection.close()
    held.ended("early")
    assert pool.submit(worker.is_cancelled, request).result()


def test_a_server_that_does_not_read_holds_no_worker_up_and_lost_tokens_are_unknown(
    held, monkeypatch
):
    monkeypatch.setattr(remote, "MAX_BACKLOG_BYTES", 1000)
    request = pickle.loads(pickle.dumps(held.open("flooded")[1]))
    with held.pulse._get_runtime().lock:
        worker.answer(request, 20_000)
    held.reached("flooded", "first_token_produced")
    wait_until(lambda: held.timeline("flooded")["output_tokens"] is None)
    held.release()
    assert held.ended("flooded")["output_tokens"] is None


def test_a_handle_outlives_its_server_which_leaves_nothing_behind(held):
    _, request = held.open("last")
    assert copy.deepcopy(request) is request
    passed_on = pickle.loads(pickle.dumps(request))
    passed_on.queued()
    folder = Path(passed_on._address.folder)
    assert folder.parent.stat().st_mode & 0o077 == 0
    held.release()
    held.ended("last")
    held.close()
    assert not folder.exists()
    wait_until(lambda: passed_on.tokens() or passed_on.cancelled)
