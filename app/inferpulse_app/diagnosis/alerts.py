"""Whether a message reaches each address of `alert_url`. One is sent only if asked for."""

import asyncio
import socket

from inferpulse import Config, ConfigError
from inferpulse.companion.alerts.sending import name_of, send
from inferpulse_app.diagnosis.finding import Finding


async def check_alerts(*, send_test: bool) -> list[Finding]:
    try:
        config = Config()
    except ConfigError:
        return [Finding("alerts", "info", "not tried, since a setting is bad")]
    urls = [url.get_secret_value() for url in config.alert_url]
    if not urls:
        return [Finding("alerts", "fail" if send_test else "info", "no alert_url is set")]
    if not send_test:
        return [Finding("alerts", "info", "alert_url is set, and --test-alert sends a message")]
    text = f"inferpulse on {config.node_name or socket.gethostname()}: this is a test."
    failures = await asyncio.gather(*(asyncio.to_thread(send, url, text) for url in urls))
    return [
        Finding("alerts", "fail", f"{name_of(place)} did not take the test: {failure.why}")
        if failure
        else Finding("alerts", "ok", f"{name_of(place)} took the test")
        for place, failure in enumerate(failures)
    ]
