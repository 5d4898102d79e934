"""The real pynvml against a compiled fake driver, behind a running node."""

import pytest

from tests.devices.watching import HEALTHY, device, read_again
from tests.support.client import ending
from tests.support.fake_nvml import (
    GIB,
    LOST,
    NO_PERMISSION,
    RESET_REQUIRED,
    UNKNOWN,
    UNSUPPORTED,
    uuid,
)
from tests.support.frames import TOKEN
from tests.support.servers import UVICORN, ProcessServer
from tests.support.waiting import wait_until


def test_readings_reach_state_and_metrics_in_their_units(gpu_node, fake_driver):
    fake_driver.gpus[0].clock_reasons = 0x4
    node = gpu_node()
    assert node.events.of("device_selected", device=uuid(0), name="Fake GPU 1")
    assert node.events.of("device_ready", memory_total_bytes=80 * GIB)
    assert (device(node)["status"], device(node)["clock_reasons"]) == ("ok", ["software_power_cap"])
    expected = {
        "hw_gpu_utilization_ratio": 0.85,
        "hw_gpu_memory_usage_bytes": 60 * GIB,
        "hw_gpu_memory_limit_bytes": 80 * GIB,
        "hw_gpu_memory_utilization_ratio": 0.75,
        "hw_power_watts": 350,
        "hw_energy_joules_total": 1000,
        "hw_temperature_celsius": 61,
        "hw_errors_total": 2,
    }
    assert {name: node.metric(name, hw_id=uuid(0)) for name in expected} == expected
    assert node.metric("hw_status", hw_state="ok") == 1


def test_an_unsupported_reading_is_absent_and_no_fault(gpu_node, fake_driver):
    gpu = fake_driver.gpus[0]
    gpu.memory_total, gpu.power_mw, gpu.utilization = NO_PERMISSION, UNSUPPORTED, UNKNOWN
    gpu.recovery_action = gpu.remap_pending = gpu.event_types = UNSUPPORTED
    node = gpu_node()
    absent = (
        "memory_used_bytes",
        "power_watts",
        "utilization_ratio",
        "recovery_action",
        "remap_pending",
    )
    assert [device(node)[name] for name in absent] == [None] * 5
    assert node.metric("hw_power_watts") is node.metric("hw_gpu_memory_usage_bytes") is None
    assert node.events.of("fallback_applied", feature="xid_events")
    assert (device(node)["temperature_celsius"], node.health()) == (61, HEALTHY)


@pytest.mark.parametrize(("code", "warnings"), [(9, []), (12, []), (18, ["nvml"])])
def test_no_driver_is_a_normal_node_and_a_mismatched_one_a_warning(
    gpu_node, fake_driver, code, warnings
):
    fake_driver.set(init_error=code)
    node = gpu_node()
    state = node.state()
    assert (state["devices"], list(state["node"]["warnings"]), node.health()) == (
        [],
        warnings,
        HEALTHY,
    )


def test_a_gpu_lost_on_an_idle_node_refuses_work_until_it_is_back(gpu_node, fake_driver):
    node = gpu_node()
    fake_driver.gpus[0].error = LOST
    node.events.wait_for("device_lost", device=uuid(0))
    assert node.health("/health/live") == (200, "unavailable", ["device_lost"])
    assert ending(node.ended(node.post())) == ("rejected", "unavailable")
    assert (node.metric("hw_status", hw_state="failed"), node.metric("hw_power_watts")) == (1, None)
    fake_driver.gpus[0].error = 0
    node.events.wait_for("device_recovered")
    assert (node.health(), node.post().status_code) == (HEALTHY, 200)


def test_a_card_that_is_already_lost_at_start_up_is_seen(gpu_node, fake_driver):
    fake_driver.gpus[0].error = LOST
    node = gpu_node()
    assert node.health() == (503, "unavailable", ["device_lost"])
    fake_driver.gpus[0].error = 0
    node.events.wait_for("device_recovered")


def test_a_neighbours_faults_are_not_ours(gpu_node, fake_driver):
    node = gpu_node()
    fake_driver.gpus[1].xid, fake_driver.gpus[1].error = 79, LOST
    read_again(node, fake_driver.gpus[0])
    assert node.health() == HEALTHY


def test_an_application_xid_leaves_the_card_usable_unless_the_table_says_otherwise(
    gpu_node, fake_driver
):
    node = gpu_node(xid_actions="13=reset")
    fake_driver.gpus[0].xid = 94
    node.events.wait_for("compute_failure", xid=94)
    assert (node.health(), node.metric("inferpulse_gpu_xids_total", xid="94")) == (HEALTHY, 1)
    fake_driver.gpus[0].xid = 13
    node.events.wait_for("device_unavailable", xid=13)


def test_after_a_fatal_xid_health_returns_with_the_reset(gpu_node, fake_driver):
    node, gpu = gpu_node(), fake_driver.gpus[0]
    gpu.xid, gpu.recovery_action = 48, 1
    node.events.wait_for("device_unavailable", reasons=["recovery_action", "xid"])
    assert (node.health()[2], node.post().status_code) == (["device_needs_reset"], 503)
    gpu.registered = gpu.recovery_action = 0
    node.events.wait_for("device_recovered")
    assert node.events.of("device_reset")
    assert node.health() == HEALTHY
    wait_until(lambda: gpu.registered)


def test_an_xid_that_the_driver_never_confirms_expires(gpu_node, fake_driver, clock):
    node = gpu_node()
    fake_driver.gpus[0].xid = 12345
    node.events.wait_for("device_degraded", xid=12345)
    assert node.health() == (200, "degraded", ["device_degraded"])
    clock.advance(61)
    node.events.wait_for("device_recovered")
    assert not node.events.of("device_reset")


def test_losing_access_to_a_card_is_a_warning_and_does_not_clear_its_fault(gpu_node, fake_driver):
    node, gpu = gpu_node(), fake_driver.gpus[0]
    gpu.error = RESET_REQUIRED
    node.events.wait_for("device_unavailable", reasons=["reset_required"])
    gpu.error = -UNKNOWN
    node.events.wait_for("warning_raised", key=f"readings:{uuid(0)}")
    assert node.health()[2] == ["device_needs_reset"]


def test_memory_steady_at_98_percent_is_no_alarm_but_the_last_free_bytes_are(
    gpu_node, fake_driver, clock
):
    gpu = fake_driver.gpus[0]
    gpu.memory_used = int(0.98 * 80 * GIB)
    node = gpu_node()
    node.pulse.engine.step(running=0, kv_usage=0.05)
    clock.advance(600)
    read_again(node, gpu)
    assert not [kind for kind in node.events.kinds() if "pressure" in kind or "degraded" in kind]
    gpu.memory_used = 80 * GIB - 2**20
    node.events.wait_for("memory_pressure_crossed", pool="device", device=uuid(0))
    assert node.health() == HEALTHY
    gpu.memory_used = 79 * GIB
    node.events.wait_for("memory_pressure_cleared", pool="device")


def test_while_the_driver_blocks_probes_answer_and_its_silence_is_reported(
    gpu_node, fake_driver, clock
):
    node = gpu_node(max_concurrent=1)
    node.stream(script=[{"gate": "never"}])
    fake_driver.set(blocked=1)
    wait_until(lambda: clock.advance(0.25) or "device_degraded" in node.health()[2])
    assert node.events.of("device_degraded", reasons=["driver_silent"])
    assert (node.health()[0], node.metric("hw_power_watts")) == (200, None)
    fake_driver.set(blocked=0)
    node.events.wait_for("device_recovered")


def test_a_hung_driver_holds_up_neither_start_nor_exit(fake_nvml_library, tmp_path):
    env = {
        "LD_LIBRARY_PATH": str(fake_nvml_library.parent),
        "FAKE_NVML_BLOCKED": "1",
        "CUDA_VISIBLE_DEVICES": "0",
    }
    with ProcessServer(UVICORN, tmp_path, env=env) as node:
        node.wait_until_ready().follow_events().wait_for(
            "warning_raised", key="driver_silent", timeout=30
        )
        node.process.send_signal(2)
        assert node.process.wait(20) == 0


@pytest.mark.parametrize(
    ("visible", "expected", "warned"),
    [
        (None, [4, 5, 1, 2], False),
        ("", [], False),
        ("2, 0", [2, 4, 5], False),
        ("0,2,-1,1", [4, 5, 2], False),
        ("2,9,1", [2], True),
        (f"{uuid(1)},GPU-2222", [1, 2], False),
        ("GPU-", [], True),
        (uuid(5), [5], False),
        (f"MIG-{uuid(0)}/2/0", [5], False),
    ],
)
def test_every_form_of_cuda_visible_devices(gpu_node, fake_driver, visible, expected, warned):
    fake_driver.set(cards=3)
    fake_driver.gpus[0].mig_instances = 2
    state = gpu_node(visible).state()
    assert [found["id"] for found in state["devices"]] == [uuid(number) for number in expected]
    assert ("device_list" in state["node"]["warnings"]) == warned


def test_a_mig_instance_has_its_own_memory_and_only_its_own_xids(gpu_node, fake_driver):
    card, ours = fake_driver.gpus[0], fake_driver.gpus[5]
    card.mig_instances, card.memory_total = 2, NO_PERMISSION
    ours.memory_total, ours.memory_used, ours.utilization = 10 * GIB, GIB, UNSUPPORTED
    node = gpu_node(uuid(5))
    found = device(node)
    assert (found["parent"], found["memory_total_bytes"], found["power_watts"]) == (
        uuid(0),
        10 * GIB,
        None,
    )
    card.xid_instance, card.xid = 1, 31
    wait_until(lambda: not card.xid)
    read_again(node, card)
    card.xid_instance, card.xid = 2, 13
    assert node.events.wait_for("compute_failure").data["xid"] == 13


def test_where_an_index_could_mean_another_card_a_fault_only_degrades(gpu_node, fake_driver):
    fake_driver.gpus[1].model = 2
    node = gpu_node()
    fake_driver.gpus[0].error = LOST
    node.events.wait_for("device_lost")
    assert node.health() == (200, "degraded", ["device_degraded"])
    assert node.events.of("warning_raised", key="device_choice")


def test_energy_per_output_token_is_unknown_unless_every_token_was_counted(
    gpu_node, fake_driver, clock
):
    node, name = gpu_node(), "inferpulse_energy_per_output_token_joules"
    clock.advance(1)
    assert node.metric(name) is None
    node.reached(
        node.stream(script=[{"hook": "tokens", "n": 7}, {"gate": "never"}]), "first_token_produced"
    )
    node.ended(node.post())
    fake_driver.gpus[0].energy_mj += 50_000
    wait_until(lambda: device(node)["energy_joules"] == 1050)
    clock.advance(1)
    assert node.metric(name) == 5
    node.ended(node.post(script=[TOKEN, "data: [DONE]\n\n"]))
    clock.advance(1)
    assert node.metric(name) is None
