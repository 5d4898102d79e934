import pytest

from inferpulse import Config
from inferpulse.companion.devices.health import DeviceHealth
from inferpulse.companion.devices.reading import Reading

FINE = {"temperature_celsius": 60}


def kinds_after(health, now, **values):
    return [event.kind.name for event in health.on_reading(Reading(**FINE, **values), now)]


@pytest.fixture
def health():
    health = DeviceHealth("GPU-a")
    assert kinds_after(health, 0, ecc_uncorrected=3) == ["device_ready"]
    return health


def test_only_a_lasting_hardware_slowdown_degrades(health):
    steps = [
        (1, "software_power_cap", []),
        (100, "software_power_cap", []),
        (101, "hardware_thermal", []),
        (105, "idle", []),
        (106, "hardware_thermal", []),
        (116, "hardware_thermal", ["device_degraded"]),
        (117, "idle", []),
        (127, "idle", ["device_recovered"]),
    ]
    assert [kinds_after(health, now, clock_reasons=[why]) for now, why, _ in steps] == [
        s[2] for s in steps
    ]


def test_readings_with_no_value_degrade_within_5_s_at_the_default_interval(health):
    interval_s = Config().gpu_interval
    times = [count * interval_s for count in range(1, 100)]
    degraded_at = next(now for now in times if health.on_reading(Reading(), now))
    assert (health.status, health.reasons) == ("degraded", ["no_readings"])
    assert interval_s < degraded_at < 5


def test_ecc_counts_by_its_rise_and_not_its_total(health):
    assert kinds_after(health, 1, ecc_uncorrected=3, ecc_corrected=900) == []
    assert kinds_after(health, 2, ecc_uncorrected=4) == ["device_degraded"]
    assert kinds_after(health, 602, ecc_uncorrected=4) == ["device_recovered"]


@pytest.mark.parametrize(
    ("values", "status"),
    [
        ({"remap_pending": True}, "degraded"),
        ({"remap_failed": True}, "degraded"),
        ({"recovery_action": 3}, "degraded"),
        ({"recovery_action": 99}, "degraded"),
        ({"recovery_action": 2, "recovery_is_reset": True}, "needs_reset"),
        ({"recovery_action": 0}, "ok"),
    ],
)
def test_what_the_driver_reports_decides_the_status(health, values, status):
    kinds_after(health, 1, **values)
    assert health.status == status


def test_a_reset_that_leaves_a_lesser_fault_is_not_a_recovery(health):
    assert kinds_after(health, 1, recovery_is_reset=True, remap_failed=True) == [
        "device_unavailable"
    ]
    assert kinds_after(health, 2, remap_failed=True) == ["device_reset", "device_degraded"]


def test_an_xid_for_information_is_a_passing_warning(health):
    assert [event.kind.name for event in health.on_fault(43, "notice", 1)] == ["warning_raised"]
    assert (health.status, kinds_after(health, 61)) == ("ok", ["warning_cleared"])


def test_a_card_that_starts_nearly_full_is_measured_against_that(health):
    assert kinds_after(health, 1, memory_free_bytes=100) == []
    assert kinds_after(health, 2, memory_free_bytes=40) == ["memory_pressure_crossed"]
    assert kinds_after(health, 3, memory_free_bytes=60) == []
    assert kinds_after(health, 4, memory_free_bytes=100) == ["memory_pressure_cleared"]
