"""Which methods and paths are tracked, and where our own routes are."""

import pytest
from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware

import inferpulse
from tests.support.client import TOKEN
from tests.support.frames import COMPLETION


def answering_app(**options):
    app = FastAPI(**options)
    app.api_route("/{path:path}", methods=["GET", "POST", "PUT"])(lambda: COMPLETION)
    return app


@pytest.mark.parametrize("paths", ["/predict, get /ask", ["/predict", "GET /ask/"]])
def test_each_method_and_path_that_does_inference_is_tracked(serve, monkeypatch, paths):
    monkeypatch.setenv("AIP_PREDICT_ROUTE", "/v1/endpoints/7/deployedModels/8:predict")
    monkeypatch.setenv("SGLANG_OLLAMA_CHAT_ROUTE", "/ollama/talk")
    node = serve(answering_app(), inference_paths=paths)

    def is_tracked(line):
        return "x-pulse-request-id" in node.http.request(*line.split()).headers

    tracked = ["PUT /generate", "PUT /v1/rerank", "PUT /predict", "POST /predict", "GET /ask"]
    tracked += ["POST /generate%0A", "POST /ollama/talk"]
    tracked += ["POST /v1/endpoints/7/deployedModels/8:predict"]
    untracked = ["GET /generate", "GET /predict", "POST /ask", "GET /v1/chat/completions"]
    assert list(filter(is_tracked, tracked + untracked)) == tracked


def test_sglangs_scores_are_read(serve):
    app = FastAPI()
    app.post("/v1/score")(lambda: {"scores": [[0.5]], "usage": {"prompt_tokens": 9}})
    node = serve(app)
    timeline = node.ended(node.post("/v1/score"))
    assert (timeline["unparsed"], timeline["input_tokens"]) == (None, 9)
    assert node.usage()[None]["uncounted_requests"] == 0


@pytest.mark.parametrize("wrap", [lambda app: app, CORSMiddleware], ids=["alone", "under CORS"])
def test_an_apps_own_root_path_is_ours_too(serve, wrap):
    app = wrap(answering_app(root_path="/llm"))
    node = serve(inferpulse.Middleware(app, inferpulse.Config(admin_token=TOKEN)))
    assert node.ended(node.post("/llm/generate"))["path"] == "/generate"
    assert node.admin.post("/llm/pulse/drain").json()["status"] == "draining"
    assert node.health("/llm/health")[:2] == node.health("/health")[:2] == (503, "draining")
