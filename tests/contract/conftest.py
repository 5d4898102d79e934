import pytest

from tests.contract.engines import ENGINES
from tests.support.interference import close_all
from tests.support.waiting import wait_until


@pytest.fixture(
    scope="module",
    params=[pytest.param(one, id=one.id, marks=pytest.mark.xdist_group(one.id)) for one in ENGINES],
)
def engine(request):
    return request.param


@pytest.fixture
def _idle_and_clean_afterwards(server):
    yield
    close_all()
    if server.process.poll() is None:
        wait_until(server.is_idle)
        server.assert_clean()
