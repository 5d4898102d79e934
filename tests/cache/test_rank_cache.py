"""One rank's account of its cache, with no server."""

import random
from collections import Counter

import pytest

from inferpulse.companion.analysis.cache import memory, rank_cache
from inferpulse.companion.analysis.cache.rank_cache import DOUBT_S, RankCache
from inferpulse.engines.prefixes import PrefixRecorder
from inferpulse.schema.cache import SIZES, CacheShape
from tests.cache.lru import BlockCache
from tests.support.memory import peak_memory


class Follower:
    def __init__(self, capacity=1024, block=16, **shape):
        shape, self.reports, self.now = CacheShape(capacity, block, **shape), [], 0.0
        self.cache, self.recorder = RankCache(shape, -1), PrefixRecorder(shape, self.reports.append)

    def start(self, key, tokens, reused=0, tenant=None, namespace=None, **options):
        self.now += 1
        self.recorder.looked_up(key, self.now, tokens, reused, namespace, **options)
        return self.cache.look_up(self.reports.pop(), tenant, 1)

    def end(self, key, tokens):
        self.recorder.released(key, self.now, len(tokens), lambda start: tokens[start:])
        self.cache.release(self.reports.pop())

    def serve(self, tokens, reused=0, tenant=None, **options):
        found = self.start("only", tokens, reused, tenant, **options)
        self.end("only", tokens)
        return found

    def evict(self, tokens):
        self.recorder.evicted(self.now, tokens)
        self.cache.note_evicted(self.reports.pop())


def reasons(found):
    counts = Counter()
    for start, end, reason, _ in found.missed:
        counts[reason or "evicted"] += end - start
    return dict(counts)


def prompt(seed, length):
    return random.Random(seed).choices(range(50_000), k=length)


def branching_prompts(rng, count):
    prompts = [[]]
    for number in range(count):
        earlier = rng.choice(prompts[-40:])
        kept = rng.choice([len(earlier), len(earlier), rng.randint(0, len(earlier)), 0])
        prompts.append((earlier[:kept] + prompt(rng.random(), rng.randint(1, 90)))[:250])
        yield prompts[-1], f"tenant {number % 3}"


@pytest.mark.parametrize("seed", range(3))
def test_counts_victims_and_the_curve_are_those_of_real_caches(seed, monkeypatch):
    monkeypatch.setattr(memory, "MAX_USES", 250)  # so that the order is closed up several times
    follower, endless = Follower(1024), BlockCache(2**30)
    caches = [BlockCache(int(1024 * size)) for size in SIZES]
    victims, told, evicted = Counter(), Counter(), 0
    for tokens, tenant in branching_prompts(random.Random(seed), 550):
        results = [cache.serve(tokens, tenant) for cache in caches]
        reused, gone = results[SIZES.index(1)]
        found = follower.start("only", tokens, reused, tenant)
        follower.evict(len(gone) * 16)
        follower.end("only", tokens)
        assert reasons(found).get("evicted", 0) == endless.serve(tokens)[0] - reused
        assert found.reused_by_size == [hits for hits, _ in results]
        victims.update(gone)
        evicted += reasons(found).get("evicted", 0)
        told += Counter({one.tenant: one.blocks for one in follower.cache.take_evictions()})
    assert (told, evicted > 1000) == (victims, True)


def test_the_culprit_wrote_most_since_the_last_use_and_need_not_have_written_last():
    follower = Follower()
    follower.serve(prompt(0, 900), tenant="earlier")
    follower.serve(prompt(1, 320), tenant="agent")
    follower.serve(prompt(2, 600), tenant="batch")
    follower.serve(prompt(0, 900), 896, tenant="earlier")  # reuse is not writing
    follower.serve(prompt(3, 200), tenant="last")
    follower.evict(1500)
    follower.now += 40
    found = follower.serve(prompt(1, 400), tenant="agent")
    assert (reasons(found), found.evicted_by) == ({"evicted": 320}, "batch")
    assert follower.now - found.evicted_at == 41


@pytest.mark.parametrize(
    ("shape", "options", "evictions", "expected"),
    [
        ({}, {}, 0, {"unknown": 320}),
        ({}, {"limit": 100}, 16, {"evicted": 96, "bypassed": 224}),
        ({}, {"namespace": "another salt"}, 16, {}),
        ({}, {"media": [(100, "another image")]}, 16, {"evicted": 96}),
        ({"kind": "hybrid_cache"}, {}, 16, {"hybrid_cache": 320}),
        ({"kind": "offload"}, {}, 16, {"offload": 320}),
        ({"kind": "other_policy"}, {}, 16, {"evicted": 320}),
        ({"block": 784}, {}, 784, {"partial_block": 320}),
        ({"margin_tokens": 16}, {}, 16, {"evicted": 304, "partial_block": 16}),
    ],
)
def test_only_what_the_engine_can_have_evicted_is_called_so(shape, options, evictions, expected):
    follower = Follower(**shape)
    follower.serve(prompt(0, 320))
    follower.evict(evictions)
    found = follower.serve(prompt(0, 400), **options)
    assert reasons(found) == expected
    assert (found.reused_by_size is None) == ("kind" in shape)
    named = [one for one in follower.cache.take_evictions() if one.blocks]
    assert sum(one.tokens for one in named) == evictions


def test_a_prompt_that_runs_or_was_cut_short_is_not_evicted():
    follower, tokens = Follower(), prompt(0, 640)
    follower.start("first", tokens)
    follower.evict(16)
    assert reasons(follower.start("second", [*tokens, 1])) == {"being_computed": 640}
    for key in ("first", "second"):
        follower.end(key, tokens[:160])
    follower.evict(16)
    assert reasons(follower.serve([*tokens, 2], 160)) == {"unknown": 480}


def test_a_prefix_older_than_is_remembered_is_not_new(monkeypatch):
    monkeypatch.setattr(rank_cache, "MAX_USES", 8)
    follower = Follower()
    for seed in range(20):
        assert not follower.serve(prompt(seed, 320)).is_forgotten
    found = follower.serve(prompt(0, 400))
    assert (found.seen, found.is_forgotten) == (0, True)
    # Only 2,560 tokens are remembered, so a cache of three times 1,024 might have had it.
    assert len(found.reused_by_size) == SIZES.index(3)


def test_after_lost_reports_only_a_known_conversation_goes_on_with_new_tokens():
    follower = Follower()
    follower.start("never ended", prompt(0, 320))
    follower.cache.lose(follower.now)
    assert follower.serve(prompt(1, 320)).is_doubtful
    assert not follower.serve(prompt(0, 400), 320).is_doubtful
    follower.now += DOUBT_S
    assert not follower.serve(prompt(2, 320)).is_doubtful


def test_memory_levels_off_even_if_nothing_is_released(monkeypatch):
    for name, limit in (("MAX_USES", 64), ("_MAX_WRITES", 256), ("_MAX_DIGESTS", 64)):
        monkeypatch.setattr(rank_cache, name, limit)
    monkeypatch.setattr(memory, "MAX_USES", 64)
    monkeypatch.setattr("inferpulse.engines.prefixes.MAX_OPEN", 64)

    def follow(count):
        follower = Follower()
        for number in range(count):
            follower.start(number, [number] * 64, tenant=f"tenant {number}")

    assert peak_memory(lambda: follow(8000)) < peak_memory(lambda: follow(2000)) + 50_000
