"""Stands in for the model of the example in docs/ray.md. It repeats the prompt's words."""

import asyncio
import os

import loopback  # noqa: F401


class EngineDead(Exception):
    pass


class Model:
    async def generate(self, messages):
        yield str(os.getpid())
        for word in messages[-1]["content"].split():
            if word == "hang":
                await asyncio.Event().wait()
            if word == "crash":
                raise EngineDead
            yield f" {word}"
