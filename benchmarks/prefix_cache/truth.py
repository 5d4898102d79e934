"""What really happened to each prompt: from its tokens, the injected causes and the steps."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from transformers import AutoTokenizer

from benchmarks.prefix_cache.load import TEMPLATE, Turn
from tests.support.engine_server import MODEL


class Served(NamedTuple):
    turn: Turn
    request_id: str
    # From the response's `usage`.
    prompt_tokens: int
    cached_tokens: int
    # From the scripted device: the start of each of its steps, with the tokens that it computed.
    steps: list[tuple[float, int]]

    @property
    def began_at(self) -> float:
        return self.steps[0][0]

    @property
    def ended_at(self) -> float:
        return self.steps[-1][0]


class TrueMiss(NamedTuple):
    counts: Counter[str]
    evicted_by: str | None


def true_misses(served: list[Served], resets: list[float], block: int) -> list[TrueMiss]:
    """`served` is in the order of their first steps."""
    tokenizer, found = AutoTokenizer.from_pretrained(MODEL), []

    def tokens_of(messages: Any, tools: Any) -> Any:
        options = {"chat_template": TEMPLATE, "add_generation_prompt": True, "return_dict": False}
        return np.array(tokenizer.apply_chat_template(messages, tools=tools or None, **options))

    prompts = [tokens_of(one.turn.messages, one.turn.tools) for one in served]
    last_turns: dict[str, Turn] = {}
    for number, (one, prompt) in enumerate(zip(served, prompts, strict=True)):
        assert len(prompt) == one.prompt_tokens, "the engine rendered it differently"
        common = np.array([0, *(_in_common(prompt, earlier) for earlier in prompts[:number])])
        seen, counts = max(int(common.max()), one.cached_tokens), Counter[str]()
        whole = max(min(seen, len(prompt) - 1) // block * block, one.cached_tokens)
        # By the request that used them last, the tokens that were seen and not reused.
        users, place = Counter[int](), one.cached_tokens
        for earlier in range(number - 1, -1, -1):
            if (end := min(int(common[earlier + 1]), whole)) > place:
                users[earlier], place = end - place, end
        for earlier, tokens in list(users.items()):
            was_reset = any(served[earlier].ended_at < at < one.began_at for at in resets)
            if was_reset or served[earlier].ended_at >= one.began_at:
                counts["other"] += users.pop(earlier)
            else:
                counts["evicted"] += tokens
        counts["other"] += seen - whole
        if one.turn.changed_at is not None:
            before = last_turns[one.turn.conversation]
            kept = _kept_messages(before, one.turn)
            ends = (tokens_of(t.messages[:kept], t.tools)[::-1] for t in (before, one.turn))
            counts["changed"] = min(_in_common(*ends), len(prompt) - seen)
        counts["new"] = len(prompt) - one.cached_tokens - counts.total()
        last_turns[one.turn.conversation] = one.turn
        since = served[users.most_common(1)[0][0]].ended_at if users else None
        found.append(
            TrueMiss(counts, None if since is None else _top_writer(served[:number], since))
        )
    return found


def _in_common(one: Any, other: Any) -> int:
    size = min(len(one), len(other))
    differing = np.flatnonzero(one[:size] != other[:size])
    return int(differing[0]) if len(differing) else size


def _kept_messages(before: Turn, now: Turn) -> int:
    """Up to the last message that the two have in the same place."""
    pairs = enumerate(zip(before.messages, now.messages, strict=False), 1)
    return max(count for count, (one, other) in pairs if one == other)


def _top_writer(served: list[Served], since: float) -> str | None:
    written = Counter[str]()
    for one in served:
        written[one.turn.tenant] += sum(tokens for at, tokens in one.steps if at > since)
    return max(written, key=written.__getitem__, default=None)
