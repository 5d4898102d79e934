"""The scripted app, with routes that steer the one worker which answers them."""

import os
from pathlib import Path

import pynvml
from fastapi import Request, Response

import inferpulse
from tests.support.fake_nvml import FakeDriver
from tests.support.scripted_app import create_app


def steerable_app():
    app = create_app()
    pulse = inferpulse.instrument(app)
    pulse.add_check("weights", lambda: not Path(f"broken-{os.getpid()}").exists(), interval=0.05)
    if library := os.environ.get("FAKE_NVML"):
        driver = FakeDriver(library)
        pynvml.nvmlLib = driver.library

    @app.get("/own-health")
    def health():
        return Response(status_code=503 if Path(f"unhealthy-{os.getpid()}").exists() else 200)

    @app.get("/pid")
    async def pid():
        return os.getpid()

    @app.post("/engine/{method}")
    async def engine(method: str, request: Request):
        getattr(pulse.engine, method)(**await request.json())

    @app.post("/gpu")
    async def gpu(request: Request):
        for name, value in (await request.json()).items():
            setattr(driver.gpus[0], name, value)
        return driver.get("references")

    return app


def two_apps():
    """Each half has an inferpulse of its own."""
    outer, inner = steerable_app(), steerable_app()
    outer.mount("/inner", inner)
    return outer
