import pytest

import inferpulse
from inferpulse_app.proxy.address import parse_address
from inferpulse_app.proxy.app import Proxy
from inferpulse_app.proxy.launch import SERVER_OPTIONS
from tests.proxy.stand_in import StandIn
from tests.support.client import TOKEN


@pytest.fixture
def upstream():
    stand_in = StandIn()
    yield stand_in
    stand_in.close()


@pytest.fixture
def start_proxy(upstream, serve):
    """The proxy on a thread, under the command's own server options. Keywords are settings."""

    def start(url=None, *, clock=None, **settings):
        config = inferpulse.Config(admin_token=TOKEN, strict=True, **settings)
        app = Proxy(parse_address(url or upstream.url), config, clock=clock)
        return serve(app, uvicorn=SERVER_OPTIONS)

    return start


@pytest.fixture
def proxy(start_proxy):
    return start_proxy()
