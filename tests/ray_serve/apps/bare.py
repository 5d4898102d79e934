"""A bare ASGI app. Its functions are pickled by name, so they see what a replica's import made."""

import loopback  # noqa: F401
from ray import serve
from starlette.responses import JSONResponse

import inferpulse


async def answer(scope, receive, send):
    if scope["type"] == "lifespan":
        for stage in ("startup", "shutdown"):
            await receive()
            await send({"type": f"lifespan.{stage}.complete"})
        return
    if scope["path"].endswith("/crash"):
        app.pulse.engine.died()
    await JSONResponse({})(scope, receive, send)


app = inferpulse.Middleware(answer)


@serve.deployment(health_check_period_s=0.2, graceful_shutdown_wait_loop_s=0.1)
@serve.ingress(app)
class Bare:
    def __init__(self):
        app.pulse.engine.describe("bare")

    def check_health(self):
        app.pulse.check_health()
