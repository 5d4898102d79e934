import os
import subprocess

import pytest

from inferpulse.common import node_folder as folder
from inferpulse.common.node_folder import NodeFolder
from tests.support.servers import ProcessServer
from tests.workers.multi_worker import UVICORN


def aged(node_folder):
    os.utime(node_folder.path, (0, 0))
    return node_folder


def test_the_folder_is_private_and_is_cleared_away_only_once_its_server_is_gone():
    with subprocess.Popen(["true"]) as gone:
        pass
    held, between_workers, abandoned = (
        NodeFolder(gone.pid, "held"),
        NodeFolder(os.getpid(), "between"),
        NodeFolder(gone.pid, "abandoned"),
    )
    assert held.path.stat().st_mode & 0o777 == 0o700
    aged(held)
    aged(between_workers).close()
    aged(abandoned).close()
    NodeFolder(os.getpid(), "sweeping").close()
    assert [one.path.exists() for one in (held, between_workers, abandoned)] == [True, True, False]
    held.close()


def test_a_place_that_others_can_write_to_is_not_used(monkeypatch):
    monkeypatch.setattr(folder, "is_open_to_others", lambda path: True)
    with pytest.raises(OSError, match="open to other users"):
        NodeFolder(os.getpid(), "refused")


def test_a_worker_with_nowhere_to_meet_the_others_says_so_and_serves(tmp_path):
    (tmp_path / "cramped.py").write_text(
        "from inferpulse.common import node_folder as folder\n"
        "from tests.workers.app import steerable_app\n"
        "folder.MAX_PATH_BYTES = 0\n"
    )
    command = [str(word).replace("tests.workers.app", "cramped") for word in UVICORN]
    with ProcessServer(command, tmp_path) as server:
        assert server.wait_until_ready().post().status_code == 200
        assert "a node of its own" in server.state()["node"]["warnings"]["workers"]
