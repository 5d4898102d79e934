import pytest

from soak import checks
from soak.client import Response
from soak.mix import RequestPlan
from soak.run import soak

PLAN = RequestPlan("stream", "/", b"", ("completed",))
UNWRAPPED = Response(200, [], b"data: a\n\ndata: b\n\n", complete=True)


def test_a_short_soak_meets_every_fault_and_finds_no_problem(tmp_path):
    assert soak(2000, tmp_path) == []


@pytest.mark.parametrize(
    ("got", "endings"),
    [
        (Response(200, [], b"data: a\n\n", complete=True), ["completed stop"]),
        (Response(200, [], b"data: x\n\n"), ["timed_out request_timeout"]),
        (UNWRAPPED, ["failed exception"]),
        (UNWRAPPED, ["completed stop", "completed stop"]),
        (UNWRAPPED, []),
    ],
    ids=["lost bytes", "changed bytes", "wrong outcome", "two outcomes", "no outcome"],
)
def test_the_soak_would_notice(got, endings):
    assert list(
        checks.each_request({"1": checks.classify_response(PLAN, got, UNWRAPPED)}, {"1": endings})
    )
