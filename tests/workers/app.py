"""The scripted app, with routes that steer the one worker which answers them."""

import os
from pathlib import Path

from fastapi import Request, Response

import inferpulse
from tests.support.scripted_app import create_app


def steerable_app():
    app = create_app()
    pulse = inferpulse.instrument(app)
    pulse.add_check("weights", lambda: not Path(f"broken-{os.getpid()}").exists(), interval=0.05)

    @app.get("/own-health")
    def health():
        return Response(status_code=503 if Path(f"unhealthy-{os.getpid()}").exists() else 200)

    @app.get("/pid")
    async def pid():
        return os.getpid()

    @app.post("/engine/{method}")
    async def engine(method: str, request: Request):
        getattr(pulse.engine, method)(**await request.json())

    return app


def two_apps():
    """Each half has an inferpulse of its own."""
    outer, inner = steerable_app(), steerable_app()
    outer.mount("/inner", inner)
    return outer
