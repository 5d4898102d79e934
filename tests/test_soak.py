import pytest

from soak import checks
from soak.client import Answer
from soak.mix import Plan
from soak.run import soak

PLAN = Plan("stream", "/", b"", ("completed",))
UNWRAPPED = Answer(200, [], b"data: a\n\ndata: b\n\n", whole=True)


def test_a_short_soak_meets_every_fault_and_finds_no_problem(tmp_path):
    assert soak(2000, tmp_path) == []


@pytest.mark.parametrize(
    ("got", "endings"),
    [
        (Answer(200, [], b"data: a\n\n", whole=True), ["completed stop"]),
        (Answer(200, [], b"data: x\n\n"), ["timed_out request_timeout"]),
        (UNWRAPPED, ["failed exception"]),
        (UNWRAPPED, ["completed stop", "completed stop"]),
        (UNWRAPPED, []),
    ],
    ids=["lost bytes", "changed bytes", "wrong outcome", "two outcomes", "no outcome"],
)
def test_the_soak_would_notice(got, endings):
    assert list(checks.each_request({"1": checks.judge(PLAN, got, UNWRAPPED)}, {"1": endings}))
