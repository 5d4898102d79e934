"""What explaining a prompt's cache use adds to each process, for a short prompt and a long one."""

import json
import statistics
import time
from array import array
from collections.abc import Callable
from random import Random
from typing import Any

import msgspec

from benchmarks.report import row, target
from benchmarks.rounds import resident_bytes
from inferpulse.common.channel import encode
from inferpulse.companion.analysis.cache.conversations import Conversations
from inferpulse.companion.analysis.cache.rank_cache import RankCache
from inferpulse.engines.prefixes import PrefixRecorder
from inferpulse.engines.updates import Update, decode_update
from inferpulse.schema.cache import CacheReport, CacheShape
from inferpulse.schema.facts import BodyRead, Steps
from inferpulse.server.wire.outline import outline_of
from inferpulse.server.wire.request_body import RequestBodyReader
from tests.support.prompts import conversation, text

ROUNDS = 200
SHAPE = CacheShape(1_000_000, 16)
# By the prompt's tokens, the most that the API server may add, in milliseconds.
TARGETS = {2000: 0.1, 120_000: 1}
# A server does other work between two prompts, which empties the CPU's nearer caches.
_OTHER_WORK = bytes(4 * 2**20)


def run() -> None:
    for tokens, limit in TARGETS.items():
        system = text(min(tokens // 2, 15_000), "rules")
        turns = conversation(
            "cost",
            max((tokens - 15_000) // 800, 3),
            system=system,
            each=400 if tokens > 2000 else 200,
        )
        bodies = {"an agent's turn": turns, "one message": conversation("cost", 1, each=tokens)}
        for name, messages in bodies.items():
            print(f"\n  {tokens:,} tokens in {name}")
            measure(json.dumps({"model": "m", "messages": messages}).encode(), tokens, limit)
    print()
    row("the companion's memory with every limit reached", f"{fill_memory() / 1e6:.0f} MB")


def fill_memory() -> int:
    """Unrelated prompts of 1,100 tokens, for a cache of 4 million."""
    shape, reports = CacheShape(4_000_000, 16), list[Any]()
    recorder, tokens = PrefixRecorder(shape, reports.append, "i"), array("i", range(1100))
    before, cache, conversations = resident_bytes(), RankCache(shape, 0), Conversations()
    for number in range(300_000):
        tokens[0] = number
        recorder.looked_up(number, 0.0, tokens, 0, None)
        recorder.released(number, 0.0, len(tokens), lambda start: tokens[start:])
        cache.look_up(reports[0], f"tenant {number % 50}", 1)
        cache.release(reports[1])
        reports.clear()
        if outline := outline_of(None, None, [msgspec.Raw(b'{"content": %d}' % number)]):
            conversations.follow(None, None, outline, len(tokens), 0)
    return resident_bytes() - before


def measure(body: bytes, size: int, limit: float) -> None:
    tokens, reports = array("i", Random(0).choices(range(50_000), k=size)), list[Any]()
    recorder = PrefixRecorder(SHAPE, reports.append, "i")

    def in_scheduler() -> bytes:
        reports.clear()
        recorder.looked_up("key", 0.0, tokens, 0, None)
        recorder.released("key", 0.0, size, lambda start: tokens[start:])
        return encode(Update([], steps=encode(reports)))

    def in_server(*, explains: bool) -> Any:
        (reader := RequestBodyReader(outlines=explains)).feed(body, last=True)
        steps = decode_update(update).steps if explains else None
        encode(
            [
                BodyRead(0.0, "id", "m", True, reader.session(None), reader.outline),
                Steps(0.0, 0, steps or []),
            ]
        )
        return reader.outline

    def in_companion() -> None:
        looked_up, released = msgspec.msgpack.decode(encode(reports), type=list[CacheReport])
        cache.look_up(looked_up, None, 1)
        conversations.follow(None, None, outline, size, 0)
        cache.release(released)

    update, cache, conversations = in_scheduler(), RankCache(SHAPE, 0), Conversations()
    outline = in_server(explains=True)
    added = milliseconds(lambda: in_server(explains=True)) - milliseconds(
        lambda: in_server(explains=False)
    )
    target("added to the API server", added, limit, " ms")
    row("to the scheduler", f"{milliseconds(in_scheduler):.2f} ms")
    row("to the companion", f"{milliseconds(in_companion):.2f} ms")


def milliseconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(ROUNDS):
        bytearray(_OTHER_WORK)
        began = time.thread_time()
        work()
        times.append(time.thread_time() - began)
    return 1000 * statistics.median(times)
