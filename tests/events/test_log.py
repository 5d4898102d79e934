import logging
import threading

import pytest

from inferpulse.common.log import MAX_WAITING_RECORDS, Log, logger


class BlockedHandler(logging.Handler):
    def __init__(self):
        super().__init__()
        self.entered, self.released = threading.Event(), threading.Event()
        self.messages = []

    def emit(self, record):
        self.entered.set()
        self.released.wait(60)
        self.messages.append(record.getMessage())


@pytest.fixture
def handler():
    handler = BlockedHandler()
    logger.addHandler(handler)
    yield handler
    handler.released.set()
    logger.removeHandler(handler)


def test_a_blocked_handler_holds_up_no_request_and_no_other_warning(serve, handler):
    node = serve()
    node.pulse.add_check("first", lambda: False)
    assert handler.entered.wait(20)
    node.pulse.add_check("second", lambda: False)
    node.events.wait_for("warning_raised", key="check:second")
    assert (node.post().status_code, handler.messages) == (200, [])
    handler.released.set()


def test_records_keep_their_order_and_those_past_the_limit_are_counted(handler):
    log = Log()
    log.write(logging.WARNING, "first")
    assert handler.entered.wait(20)
    for number in range(MAX_WAITING_RECORDS + 7):
        log.write(logging.WARNING, f"100% {number}")
    handler.released.set()
    log.flush(20)
    assert handler.messages == [
        "inferpulse: first",
        *(f"inferpulse: 100% {number}" for number in range(MAX_WAITING_RECORDS)),
        "inferpulse: 7 log records were dropped while a log handler was blocked",
    ]
