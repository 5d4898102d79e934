import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.collector import Collector
from tests.support.servers import ROOT, ProcessServer
from tests.support.waiting import wait_until


def offline_environment(home):
    # Even with usage statistics off, Ray asks the clouds' metadata servers, unless it finds this.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        # On any system, this makes the node's address loopback, with no search for a public one.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "PYTHONPATH": os.pathsep.join([str(home), *sys.path]),
    }


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Ray's HTTP proxy. `collector` is where the replicas export to."""
    folder = tmp_path_factory.mktemp("cluster")
    shutil.copytree(Path(__file__).with_name("apps"), folder, dirs_exist_ok=True)
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/ray.md").read_text(), re.DOTALL)
    (folder / "chat.py").write_text(example)
    collector = Collector("http").listen()
    with (
        # Ray's sockets are in this folder, and pytest's paths are too long for a socket.
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as ray_folder,
        ProcessServer(
            [sys.executable, "cluster.py", "{port}", ray_folder],
            folder,
            env=offline_environment(folder),
            endpoint=collector.endpoint,
            export_interval=0.25,
        ) as server,
    ):
        server.collector = collector
        deployed = folder / "deployed"
        wait_until(lambda: deployed.exists() or server.process.poll() is not None, 240, "Ray")
        assert deployed.exists(), server.log[-6000:]
        yield server
        server.terminate()
        server.process.wait(60)
    collector.close()
