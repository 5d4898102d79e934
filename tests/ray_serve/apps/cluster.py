"""Starts a local cluster and deploys each way of writing an app. Takes a port and a folder."""

import signal
import sys
from pathlib import Path

import bare
import chat
import my_model
import ray
from fastapi import FastAPI
from ray import serve

import inferpulse

app = FastAPI()
pulse = inferpulse.instrument(app)


@app.post("/v1/chat/completions")
async def complete():
    return {"choices": [{"finish_reason": "stop"}]}


@serve.deployment
@serve.ingress(app)
class InMain:
    """Pickled by value, and apart from the app, since no route is a method of it."""

    def __init__(self):
        self.model = my_model.Model()
        pulse.engine.describe("in_main")


port, ray_folder = sys.argv[1:]
ray.init(
    address="local",
    num_cpus=8,
    num_gpus=0,
    resources={"TPU": 0},  # on finding one, Ray would ask a metadata server about it
    object_store_memory=100 * 2**20,
    include_dashboard=False,
    _temp_dir=ray_folder,
    _system_config={"prestart_worker_first_driver": False, "enable_worker_prestart": False},
)
serve.start(http_options={"host": "127.0.0.1", "port": int(port)})
serve.run_many(
    [
        serve.RunTarget(chat.application, name="chat", route_prefix="/"),
        serve.RunTarget(InMain.bind(), name="main", route_prefix="/main"),
        serve.RunTarget(bare.Bare.bind(), name="bare", route_prefix="/bare"),
    ]
)
Path("deployed").touch()
signal.pause()
