"""Readings that can be believed: the real pynvml, on a fake driver that gives odd answers."""

import psutil
import pynvml
import pytest

from inferpulse.companion.devices.energy import EnergyPerToken
from inferpulse.companion.devices.nvidia.energy_counter import EVERY_READINGS
from inferpulse.companion.devices.nvidia.nvml import Nvml
from inferpulse.companion.devices.nvidia.xids import action_for
from inferpulse.schema.devices import DeviceSelection
from tests.devices.watching import HEALTHY, device, read_again
from tests.support.fake_nvml import ALL_ONES, GIB, NO_PERMISSION, UNKNOWN, UNSUPPORTED, uuid
from tests.support.waiting import wait_until

ACTIVITY = ("sm_activity_ratio", "tensor_activity_ratio", "memory_bandwidth_ratio")


@pytest.fixture
def read(fake_driver):
    """Takes one reading of card 0."""
    nvml = Nvml({})
    card = nvml.choose_devices(DeviceSelection()).devices[0]
    yield lambda: nvml.read(card)
    nvml.close()
    assert fake_driver.get("samples") == 0


def test_a_name_that_is_not_utf8_and_a_missing_uuid_stop_nothing(gpu_node, fake_driver):
    gpu = fake_driver.gpus[0]
    gpu.name, gpu.uuid_failures = b"\xf8\x95H100\n", 1000
    node = gpu_node()
    found = device(node)
    assert (found["id"], found["name"]) == ("index:0", "\ufffd\ufffdH100\ufffd")
    assert (found["status"], node.metric("hw_power_watts", hw_name=found["name"])) == ("ok", 350)


@pytest.mark.parametrize(("visible", "failures"), [("0", 1), (uuid(0), 5)])
def test_a_uuid_that_fails_for_a_while_is_found(gpu_node, fake_driver, visible, failures):
    fake_driver.gpus[0].uuid_failures = failures
    assert gpu_node(visible).events.wait_for("device_ready").data["device"] == uuid(0)


def test_an_answer_that_trips_the_binding_costs_only_its_own_value(gpu_node, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlDeviceGetPowerUsage", lambda card: 1 / 0)
    monkeypatch.delattr(pynvml, "nvmlDeviceGetTemperatureV")  # as in an older binding
    found = device(gpu_node())
    assert (found["status"], found["power_watts"], found["temperature_celsius"]) == ("ok", None, 61)


@pytest.mark.parametrize(
    "odd", [{"init_error": 999}, {"count_error": 999}, {"cards": 2**32 - 1}], ids=str
)
def test_a_driver_that_fails_at_first_is_asked_again(gpu_node, fake_driver, odd):
    fake_driver.set(**odd)
    node = gpu_node()
    assert (list(node.state()["node"]["warnings"]), node.health()) == (["nvml"], HEALTHY)
    fake_driver.set(init_error=0, count_error=0, cards=2)
    node.events.wait_for("device_ready", device=uuid(0))
    assert node.state()["node"]["warnings"] == {}


def test_a_card_that_does_not_answer_at_first_is_watched_once_it_does(gpu_node, fake_driver):
    gpu = fake_driver.gpus[0]
    gpu.error = -UNKNOWN
    node = gpu_node()
    assert (device(node)["status"], node.health()) == ("unknown", HEALTHY)
    gpu.error = 0
    node.events.wait_for("device_ready")
    gpu.xid = 13
    node.events.wait_for("compute_failure", xid=13)


def test_unknown_errors_degrade_blank_the_readings_and_refuse_nothing(gpu_node, fake_driver):
    node, gpu = gpu_node(clock=None, gpu_interval="1s"), fake_driver.gpus[0]
    gpu.error = -UNKNOWN
    node.events.wait_for("device_degraded", reasons=["no_readings"])
    known = {name for name, value in device(node).items() if value not in (None, {})}
    assert known == {"id", "index", "name", "status", "reasons"}
    assert node.metric("hw_energy_joules_total") is node.metric("hw_power_watts") is None
    assert (node.post().status_code, node.health()) == (200, (200, "degraded", ["device_degraded"]))
    gpu.error = 0
    node.events.wait_for("device_recovered")
    assert (device(node)["energy_joules"], node.health()) == (1000, HEALTHY)


@pytest.mark.parametrize(
    ("field", "value", "reading", "series"),
    [
        ("memory_total", ALL_ONES, "memory_total_bytes", "hw_gpu_memory_limit_bytes"),
        ("memory_total", 0, "memory_total_bytes", "hw_gpu_memory_limit_bytes"),
        ("memory_used", 81 * GIB, "memory_used_bytes", "hw_gpu_memory_usage_bytes"),
        ("memory_used", ALL_ONES, "memory_used_bytes", "hw_gpu_memory_usage_bytes"),
        ("utilization", 101, "utilization_ratio", "hw_gpu_utilization_ratio"),
        ("power_mw", ALL_ONES, "power_watts", "hw_power_watts"),
        ("power_limit_mw", 0, "power_limit_watts", None),
        ("energy_mj", ALL_ONES, "energy_joules", "hw_energy_joules_total"),
        ("temperature", 255, "temperature_celsius", "hw_temperature_celsius"),
        ("clock_reasons", ALL_ONES, "clock_reasons", "inferpulse_gpu_clock_limited"),
        ("ecc_corrected", 0x7FFFFFF0, "ecc_corrected", None),
        ("ecc_uncorrected", ALL_ONES, "ecc_uncorrected", None),
        ("remap_failed", ALL_ONES, "remap_failed", None),
        ("recovery_action", ALL_ONES, "recovery_action", None),
        ("sm", 400, "sm_activity_ratio", "inferpulse_gpu_sm_activity_ratio"),
        ("tensor", ALL_ONES, "tensor_activity_ratio", "inferpulse_gpu_tensor_activity_ratio"),
    ],
)
def test_an_impossible_value_is_null_counted_and_no_fault(
    gpu_node, fake_driver, field, value, reading, series
):
    node = gpu_node()
    setattr(fake_driver.gpus[0], field, value)
    wait_until(lambda: device(node)["invalid_readings"].get(reading))
    assert (device(node)[reading], list(device(node)["invalid_readings"])) == (None, [reading])
    assert node.metric("inferpulse_gpu_invalid_readings_total", reading=reading) >= 1
    assert series is None or node.metric(series) is None
    assert (node.health(), node.events.of("memory_pressure_crossed")) == (HEALTHY, [])


@pytest.mark.parametrize("visible", [None, "0", uuid(0)])
def test_in_a_mig_container_the_instance_is_watched(gpu_node, fake_driver, visible):
    fake_driver.set(cards=1)
    card, ours = fake_driver.gpus[0], fake_driver.gpus[4]
    card.mig_instances, card.memory_total = 1, NO_PERMISSION
    ours.memory_total, ours.memory_used, ours.sm = 10 * GIB, GIB, 33
    node = gpu_node(visible)
    (found,) = node.state()["devices"]
    assert (found["id"], found["memory_total_bytes"]) == (uuid(4), 10 * GIB)
    assert wait_until(lambda: device(node)["sm_activity_ratio"]) == 0.33
    assert node.state()["node"]["warnings"] == {}


def test_which_of_a_cards_several_instances_is_used_is_not_certain(gpu_node, fake_driver):
    fake_driver.gpus[0].mig_instances = 2
    assert list(gpu_node().state()["node"]["warnings"]) == ["device_choice"]


@pytest.mark.parametrize("field", [("memory_total", UNSUPPORTED), ("name", b"NVIDIA GB10")])
def test_unified_memory_is_the_hosts_and_says_so(gpu_node, fake_driver, field):
    setattr(fake_driver.gpus[0], *field)
    node, total = gpu_node(), psutil.virtual_memory().total
    found = device(node)
    assert (found["memory_source"], found["memory_total_bytes"]) == ("host", total)
    assert found["memory_used_bytes"] + found["memory_free_bytes"] == total
    assert node.metric("inferpulse_gpu_unified_memory") == 1
    node.events.wait_for("fallback_applied", feature="unified_memory")
    fake_driver.gpus[0].error = -UNKNOWN
    node.events.wait_for("device_degraded", reasons=["no_readings"])
    assert device(node)["memory_total_bytes"] is None


def test_a_card_that_has_given_its_own_memory_never_gets_the_hosts(fake_driver, read):
    assert read().memory_source == "device"
    fake_driver.gpus[0].memory_total = UNSUPPORTED
    assert read().memory_total_bytes is None


def test_the_xid_table_follows_the_catalog():
    """By the catalog's column of immediate actions, as of October 2025."""

    def having(action):
        return [xid for xid in range(1, 173) if action_for(xid, {}) == action]

    restart_app = [8, 11, 13, 25, 31, 32, 39, 40, 41, 60, 68, 69, 70, 71, 72, 75, 76, 77, 80]
    restart_app += [82, 83, 84, 85, 86, 88, 89, 94, *range(96, 106), *range(126, 136), 139]
    ignore = [14, 37, 38, 43, 44, 63, 66, 67, 92, 93, 106, 107, 108, 121, 137, 141, 152, 153]
    reset_gpu = [46, 62, 64, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158]
    assert having("application") == restart_app
    assert having("notice") == sorted([*ignore, 157, 160, 161, 45, 162])
    assert (having("reset"), having("lost")) == (sorted([*reset_gpu, 48, 151]), [79])


@pytest.mark.parametrize(
    ("xid", "kind", "status"),
    [
        (70, "compute_failure", "accepting"),
        (63, "warning_raised", "accepting"),
        (151, "device_unavailable", "unavailable"),
    ],
)
def test_an_xid_has_its_effect_on_the_node(gpu_node, fake_driver, xid, kind, status):
    node = gpu_node()
    fake_driver.gpus[0].xid = xid
    node.events.wait_for(kind)
    read_again(node, fake_driver.gpus[0])
    assert node.health()[1] == status


def test_ecc_errors_have_opentelemetrys_unit(fake_driver, collector, serve):
    node = serve(export=collector.export(), devices="0")
    node.events.wait_for("device_ready")
    assert node.metric("hw_errors_total") == 2
    node.close()
    assert collector.latest_metrics()["hw.errors"].unit == "{error}"


@pytest.mark.parametrize(
    ("percents", "workload"),
    [
        ((79, 76, 14), "compute_bound"),
        ((96, 9, 77), "memory_bound"),
        ((7, 0, 0), "idle"),
        ((60, 20, 30), "mixed"),
    ],
)
def test_gpm_says_what_a_busy_card_does(gpu_node, fake_driver, percents, workload):
    gpu = fake_driver.gpus[0]
    gpu.utilization, (gpu.sm, gpu.tensor, gpu.bandwidth) = 99, percents
    node, ratios = gpu_node(), [percent / 100 for percent in percents]
    assert wait_until(lambda: device(node)["workload"]) == workload
    assert [device(node)[name] for name in ACTIVITY] == ratios
    assert [node.metric(f"inferpulse_gpu_{name}") for name in ACTIVITY] == ratios


def test_activity_is_null_without_gpm_and_for_a_counter_that_fails(gpu_node, fake_driver):
    fake_driver.set(cards=3)
    none, old, partial = fake_driver.gpus[:3]
    none.gpm, old.gpm, partial.tensor = 0, UNSUPPORTED, UNSUPPORTED
    node = gpu_node(None)
    wait_until(lambda: node.state()["devices"][2]["sm_activity_ratio"])
    found = [[one[name] for name in (*ACTIVITY, "workload")] for one in node.state()["devices"]]
    assert found == [[None] * 4, [None] * 4, [0.79, None, 0.14, None]]
    assert node.metric("inferpulse_gpu_tensor_activity_ratio") is None


def test_the_energy_counter_is_read_seldom_and_loses_no_joule(fake_driver, read):
    gpu, joules = fake_driver.gpus[0], []
    for _ in range(5 * EVERY_READINGS + 1):
        joules.append(read().energy_joules)
        gpu.energy_mj += 7000
    assert gpu.energy_reads == 6
    assert (joules == sorted(joules), joules[-1] - joules[0]) == (True, 7 * 5 * EVERY_READINGS)


@pytest.mark.parametrize("stray", [0, 2**32 - 1])
def test_one_stray_energy_count_is_left_out_but_a_reset_is_followed(fake_driver, read, stray):
    def count(millijoules):
        gpu = fake_driver.gpus[0]
        gpu.energy_mj, reads = millijoules, gpu.energy_reads
        while (reading := read()) and gpu.energy_reads == reads:
            pass
        return reading.energy_joules

    counts = [count(value) for value in (5000, stray, 6000, 1000, 2000)]
    assert counts == [5, None, 6, None, 2]


def test_an_old_energy_count_is_not_set_against_newer_tokens():
    energy = EnergyPerToken()
    for second in range(35):  # 500 W and 100 tokens a second, with a count every 10 s
        energy.add(second, 5000.0 * (second // 10), 100 * second, 0)
        assert energy.joules == (None if second < 10 else 5)
