"""What the tests run in another process."""

import inferpulse
from tests.support.waiting import wait_until


class OutOfMemoryError(RuntimeError):
    pass


def out_of_memory():
    return OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


def answer(request, tokens):
    request.prefill_started(7, 4)
    request.emit("custom.routed", to=request.id, tenant=request.tenant)
    for _ in range(tokens):
        request.tokens()
    request.finished("eos")


def current_tenant():
    return inferpulse.current_request().tenant


def fail_all(requests):
    error = out_of_memory()
    for request in requests:
        request.failed(error)


def work_until_cancelled(request):
    request.prefill_started(7)
    request.tokens()
    return wait_until(lambda: request.cancelled)


def is_cancelled(request):
    return request.cancelled
