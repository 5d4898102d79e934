"""A request's token counts. Timelines, events, metrics, usage and history all take them from here.

Each count has one source: the engine if it reports that count, and otherwise the response's
`usage`. A count holds only work that was done. One that is missing or cannot be true is `None`.
"""

from typing import TYPE_CHECKING, NamedTuple

from inferpulse.companion.analysis.requests.sequence import Sequence

if TYPE_CHECKING:
    from inferpulse.companion.analysis.requests.record import Record


class TokenCounts(NamedTuple):
    # The prompts' tokens that were computed or reused. Choices of one prompt count it once.
    input: int | None = None
    # Of `input`, those that were reused.
    cached: int | None = None
    output: int | None = None
    # All of the prompts' tokens, whether or not the engine got to them.
    prompt_size: int | None = None


def count_tokens(record: "Record") -> TokenCounts:
    """Any thread may ask."""
    if record.http.admitted_at is None:  # the app never saw it
        adds_to_usage = record.outcome not in (None, "rejected")
        return TokenCounts(input=0, output=0) if adds_to_usage else TokenCounts()
    engine, wire = _from_engine(record), _from_wire(record)
    done, cached, output, size = [w if e is None else e for e, w in zip(engine, wire, strict=True)]
    if output and wire.output and _may_have_run_on(record):
        output = min(output, wire.output)
    if cached is not None and done is not None and cached > done:
        cached = None
    return TokenCounts(done, cached, output, size)


def _may_have_run_on(record: "Record") -> bool:
    """A front end in another process finds a stop string, and the scheduler can take further steps
    before it hears of that. Their tokens are not part of the answer."""
    if record.outcome != "completed" or record.context.engine.facts.hooks != "scheduler":
        return False
    return any(one.finish_reason == "stop" for one in record.engine.sequences.values())


def _from_engine(record: "Record") -> TokenCounts:
    engine, response = record.engine, record.response
    if record.reporter != "engine" or engine.reports_lost:
        return TokenCounts(prompt_size=engine.tokenized_tokens)
    sequences = engine.all_sequences()
    # With an adapter's hooks, what was not reported did not happen.
    reports_all = record.context.engine.facts.hooks is not None
    has_answer = record.outcome == "completed" or response.chunks > 0
    size, done, cached = _add_up_prompts(sequences)
    if size is None or (engine.tokenized_tokens or 0) > size:
        size = engine.tokenized_tokens
    output: int | None
    if engine.tokens:
        output = engine.tokens
    elif has_answer:  # an engine that reports no tokens has not said that there were none
        output, done = 0 if reports_all and sequences and not engine.active else None, None
    else:
        output = 0 if sequences or reports_all else None
    if done is None and (has_answer or (sequences and all(s.output_tokens for s in sequences))):
        done = size
    elif not sequences and reports_all:
        done = 0
    if record.operation == "embeddings" or (output == 0 and response.output_tokens):
        output = output or None
    return TokenCounts(done, cached, output, size)


def _add_up_prompts(sequences: list[Sequence]) -> tuple[int | None, int | None, int | None]:
    """Their size, the tokens that are done, and those that were reused. A prompt's later choices
    reuse the first one's work, so it has the most that any has done, and the least reuse."""
    sizes, done, cached = dict[int, int](), dict[int, int](), dict[int, int]()
    is_known = bool(sequences)
    for one in sequences:
        prompt, size = one.prompt, one.prompt_tokens
        if size is not None:
            sizes[prompt] = size
        if one.cached_tokens is not None:
            cached[prompt] = min(one.cached_tokens, cached.get(prompt, one.cached_tokens))
        if one.is_prefilled:
            is_known &= size is not None
            done[prompt] = size or 0
        elif computed := one.computed_tokens:
            done[prompt] = max(min(computed, size or computed), done.get(prompt, 0))
    return (
        sum(sizes.values()) if sizes else None,
        sum(done.values()) if is_known else None,
        sum(cached.values()) if cached else None,
    )


def _from_wire(record: "Record") -> TokenCounts:
    response, size = record.response, record.response.input_tokens
    output, is_whole = response.output_tokens, record.outcome == "completed"
    if not (is_whole or output or response.chunks):
        # A server may state a prompt's size before it computes it, or as it refuses it.
        was_refused = record.outcome == "failed" and response.fault in ("caller", "overload")
        return TokenCounts(0, None, 0, size) if was_refused else TokenCounts(prompt_size=size)
    # A running count is short if output followed it, or if a choice has none.
    is_stale = response.chunks > response.chunks_counted
    if is_whole:
        is_short = is_stale and (output or 0) < response.chunks
    else:
        is_short = is_stale or response.lacks_a_choice
    return TokenCounts(size, response.cached_tokens, None if is_short else output, size)
