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


def applies(item):
    engine = item.callspec.params.get("engine") if hasattr(item, "callspec") else None
    if engine not in ENGINES:
        return True
    if engine.id.endswith("alone"):
        return item.get_closest_marker("engine_alone") is not None
    return engine.front_end == "python" or item.get_closest_marker("python_front_end") is None


def pytest_collection_modifyitems(items):
    items[:] = filter(applies, items)


@pytest.fixture
def _idle_and_clean_afterwards(server):
    yield
    close_all()
    if server.process.poll() is None:
        wait_until(server.is_idle)
        server.assert_clean()
