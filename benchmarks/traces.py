"""Arrivals to replay: the Azure LLM inference traces, or a seeded load of a like shape."""

import csv
import os
import random
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

# Requests a second, and the median and spread of the input and the output tokens.
_SHAPES = {"conv": (5.4, 1020, 0.75, 130, 0.9), "code": (2.5, 1470, 1.0, 13, 1.1)}
_LONGEST_PROMPT = 7500


class Arrival(NamedTuple):
    at: float
    tenant: str
    prompt: int
    output: int


def describe() -> str:
    return f"the traces in {folder}" if (folder := os.environ.get("TRACES")) else "a seeded load"


def arrivals(name: str, seconds: float, skip: float = 0) -> list[Arrival]:
    """`name` is `conv` or `code`, and the tenant. TRACES is the folder with the CSV files."""
    folder = os.environ.get("TRACES")
    found = _read(Path(folder), name) if folder else _invent(name, skip + seconds)
    return [one._replace(at=one.at - skip) for one in found if skip <= one.at < skip + seconds]


def _read(folder: Path, name: str) -> list[Arrival]:
    with (folder / f"AzureLLMInferenceTrace_{name}.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    times = [datetime.fromisoformat(row["TIMESTAMP"]).timestamp() for row in rows]
    return [
        Arrival(at - times[0], name, int(row["ContextTokens"]), int(row["GeneratedTokens"]))
        for at, row in zip(times, rows, strict=True)
    ]


def _invent(name: str, seconds: float) -> list[Arrival]:
    rate, prompt, prompt_spread, output, output_spread = _SHAPES[name]
    rng, at, found = random.Random(name), 0.0, []
    while (at := at + rng.expovariate(rate)) < seconds:
        sizes = rng.lognormvariate(0, prompt_spread), rng.lognormvariate(0, output_spread)
        tokens = min(int(prompt * sizes[0]) + 2, _LONGEST_PROMPT)
        found.append(Arrival(at, name, tokens, min(int(output * sizes[1]) + 1, 1000)))
    return found
