import pytest

from tests.docs.pages import find


@pytest.fixture
def block(request):
    return find(*request.param)
