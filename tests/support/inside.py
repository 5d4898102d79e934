"""The parts behind a `Pulse`, for the few tests that cannot do with its public face."""


def server_of(pulse):
    return pulse._get_runtime()


def companion_of(pulse):
    """It must be on a thread."""
    return server_of(pulse).link.thread_companion().companion
