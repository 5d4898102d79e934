import pytest

from tests.steps.own_engine import OwnEngine


@pytest.fixture
def start_engine(serve, clock):
    engines = []

    def start(**options):
        engines.append(OwnEngine(serve, clock, **options))
        return engines[-1]

    yield start
    for engine in engines:
        for job in engine.running + engine.waiting:
            job.respond()
