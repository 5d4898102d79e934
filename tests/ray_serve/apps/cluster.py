"""Starts a local cluster and deploys each way of writing an app. Takes a port and a folder."""

import signal
import sys
from pathlib import Path

import bare
import chat
import ray
from ray import serve

port, ray_folder = sys.argv[1:]
exec(Path(chat.__file__).read_text())  # the example again, as if it were the main script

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
in_main = globals()["Chat"].options(num_replicas=1).bind()
serve.run_many(
    [
        serve.RunTarget(chat.application, name="chat", route_prefix="/"),
        serve.RunTarget(in_main, name="main", route_prefix="/main"),
        serve.RunTarget(bare.Bare.bind(), name="bare", route_prefix="/bare"),
    ]
)
Path("deployed").touch()
signal.pause()
