import pytest

from inferpulse.server.node.stall import StallTimer


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        # One letter a second: w has work, p has work and progress, and - is idle.
        ("wwww", "...S"),
        ("wwwpwwww", "......SS"),
        ("w------ww", "........."),
        # Clients that give up before the timeout do not hide the stall.
        ("ww-ww-ww", ".......S"),
        ("wwwwp", "...S."),
    ],
)
def test_only_time_with_work_and_no_progress_counts(clock, seconds, expected):
    timer, seen = StallTimer(3), ""
    for state in seconds:
        stalled = timer.stalled(clock.monotonic(), has_work=state != "-", advanced=state == "p")
        seen += "S" if stalled else "."
        clock.advance(1)
    assert seen == expected


def test_a_reset_forgets_the_time_so_far():
    timer = StallTimer(3)
    for now in (0, 2):
        timer.stalled(now, has_work=True, advanced=False)
    timer.reset()
    assert [timer.stalled(now, has_work=True, advanced=False) for now in (9, 11, 12)] == [
        False,
        False,
        True,
    ]
