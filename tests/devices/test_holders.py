"""Who holds a card's memory, on a host and in a container."""

import multiprocessing
import os
import subprocess
import sys

import pytest

from inferpulse.common.process_tree import Processes
from inferpulse.companion.devices.nvidia import nvml
from tests.devices.watching import device, read_again, without_keep_alive
from tests.support.fake_nvml import ALL_ONES, GIB, LOST
from tests.support.waiting import wait_until

OOM = "CUDA out of memory. Tried to allocate 2.00 GiB"
# Above the kernel's highest, as the host's ids are beyond a container's.
HOST_PID, OTHER_HOST_PID = 5_000_001, 5_000_002


def held(found):
    prefix = "memory_" if "status" in found else ""
    return found[f"{prefix}own_bytes"], found[f"{prefix}neighbour_bytes"], found["neighbour_pid"]


@pytest.fixture
def child():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as process:
        yield process.pid
        process.kill()


@pytest.fixture
def container(tmp_path, monkeypatch):
    """A container's `/proc`, with this process in it. Returns the file of what that maps."""
    proc, pid = tmp_path / "proc", os.getpid()
    (proc / "self/ns").mkdir(parents=True)
    (proc / "self/ns/pid").symlink_to("pid:[4026532999]")
    (proc / str(pid)).mkdir()
    (proc / f"{pid}/status").write_text(f"Name:\tpython\nTgid:\t{pid}\nPPid:\t0\n")
    maps = proc / f"{pid}/maps"
    maps.write_text("2000-2200 rw-s 00000000 00:05 9 /dev/nvidia-uvm\n")
    monkeypatch.setattr(nvml, "Processes", lambda top: Processes(proc))
    return maps


def test_pressure_and_an_oom_say_that_a_neighbour_filled_the_card(gpu_node, fake_driver, child):
    gpu, ours = fake_driver.gpus[0], {os.getpid(): 4 * GIB, child: 6 * GIB}
    gpu.memory_used = 10 * GIB
    gpu.run(ours)
    node, neighbour = without_keep_alive(gpu_node()), os.getppid()
    assert held(device(node)) == (10 * GIB, 0, None)
    gpu.run({**ours, neighbour: 70 * GIB})
    read_again(node, gpu)
    gpu.memory_used = 80 * GIB
    expected = 10 * GIB, 70 * GIB, neighbour
    assert held(node.events.wait_for("memory_pressure_crossed", pool="device").data) == expected
    node.post(before=[{"oom": OOM}])
    assert held(node.events.wait_for("out_of_memory_condition").data) == expected
    assert node.metric("inferpulse_gpu_memory_held_bytes", holder="neighbour") == 70 * GIB
    assert wait_until(lambda: node.state()["incidents"])[0]["summary"] == (
        "Ran out of GPU memory asking for 2.0 GiB with 80.0 GiB of 80.0 GiB in use (this node held "
        f"10.0 GiB and neighbours 70.0 GiB, most of all pid {neighbour}); 1 request was in flight."
    )


def test_an_oom_of_our_own_making_blames_nobody(gpu_node, fake_driver):
    fake_driver.gpus[0].run({os.getpid(): 60 * GIB - 2**24})
    node = gpu_node()
    node.post(before=[{"oom": OOM}])
    summary = wait_until(lambda: node.state()["incidents"])[0]["summary"]
    assert "(this node held 60.0 GiB and no neighbour held any)" in summary


def test_a_driver_that_hides_other_containers_leaves_their_memory_to_be_seen(
    gpu_node, fake_driver, container
):
    fake_driver.gpus[0].run({os.getpid(): 10 * GIB})
    assert held(device(gpu_node())) == (10 * GIB, 50 * GIB, None)


def test_the_hosts_id_for_us_is_learnt_while_we_are_alone(gpu_node, fake_driver, container):
    gpu = fake_driver.gpus[0]
    gpu.run({HOST_PID: 60 * GIB})
    node = gpu_node()
    assert held(device(node)) == (60 * GIB, 0, None)
    gpu.run({HOST_PID: 20 * GIB, OTHER_HOST_PID: 40 * GIB})
    read_again(node, gpu)
    assert held(device(node)) == (20 * GIB, 40 * GIB, OTHER_HOST_PID)


@pytest.mark.parametrize(
    "listed",
    [{HOST_PID: 20 * GIB, OTHER_HOST_PID: 40 * GIB}, {}, {os.getpid(): ALL_ONES}],
    ids=["the host's ids", "nobody listed", "no size"],
)
def test_where_it_cannot_be_told_it_is_unknown(gpu_node, fake_driver, container, listed):
    fake_driver.gpus[0].run(listed)
    assert held(device(gpu_node())) == (None, None, None)


def test_all_is_a_neighbours_until_we_use_the_card(gpu_node, fake_driver, container):
    gpu, with_context = fake_driver.gpus[0], container.read_text()
    container.write_text("2000-2200 rw-s 00000000 00:05 9 /dev/nvidiactl\n")
    gpu.run({})
    node = gpu_node()
    assert held(device(node)) == (0, 60 * GIB, None)
    container.write_text(with_context)
    gpu.memory_used += GIB
    read_again(node, gpu)
    assert held(device(node)) == (None, None, None)


def test_a_spawned_worker_knows_its_siblings_but_not_who_started_the_node(child):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        processes = pool.apply(Processes)
    assert [processes.is_ours(pid) for pid in (child, os.getppid())] == [True, False]


def test_a_forked_worker_knows_its_supervisor():
    program = (
        "import os; from inferpulse.common.process_tree import Processes\n"
        "above = os.getpid(), os.getppid()\n"
        "os.wait() if os.fork() else print(*map(Processes().is_ours, above))"
    )
    assert subprocess.check_output([sys.executable, "-c", program]).split() == [b"True", b"False"]


@pytest.mark.parametrize(("lost", "status"), [(0, "degraded"), (1, "unavailable")])
def test_with_no_cards_named_only_one_that_the_node_uses_takes_it_out_of_service(
    gpu_node, fake_driver, lost, status
):
    fake_driver.set(cards=2)
    fake_driver.gpus[1].memory_used = GIB
    fake_driver.gpus[1].run({os.getpid(): GIB})
    node = gpu_node(visible=None)
    wait_until(lambda: any(card["memory_own_bytes"] for card in node.state()["devices"]))
    fake_driver.gpus[lost].error = LOST
    node.events.wait_for("device_lost")
    wait_until(lambda: node.health()[1] == status)
    assert node.post().status_code == (200 if status == "degraded" else 503)
