"""Token counts, under each name that servers give them."""

from inferpulse.server.wire.dialect import Json, as_count, as_object
from inferpulse.server.wire.parsed import ParsedResponse, Usage

_INPUT_DETAILS = ("prompt_tokens_details", "input_tokens_details", "prompt_token_details")
_OUTPUT_DETAILS = ("completion_tokens_details", "output_tokens_details")
_CACHED = (
    "cached_tokens",
    "num_cached_tokens",
    "prompt_cache_hit_tokens",
    "cache_read_input_tokens",
    "cached_prompt_tokens",
)
_CACHED_KEYS = frozenset(_INPUT_DETAILS + _CACHED)


def read_counts(
    response: Usage,
    input_tokens: object,
    output_tokens: object,
    cached_tokens: object = None,
) -> None:
    """A count that is absent leaves the earlier one in place, and a number that cannot be a count
    makes it unknown. No prompt is empty, so zeros with no input count are from a server that does
    not count."""
    count = as_count(input_tokens)
    if count or (count is None and type(input_tokens) is int):
        response.input_tokens = count
    counts = response.input_tokens is not None
    count = as_count(output_tokens)
    is_impossible = count is None and type(output_tokens) is int
    if count or is_impossible or (count == 0 and counts and not response.output_tokens):
        response.output_tokens = count
    if cached_tokens is not None:
        count = as_count(cached_tokens)
        if count or (count == 0 and counts and not response.cached_tokens):
            response.cached_tokens = count


def read_usage(usage: Json, response: Usage, *, generates: bool = True) -> None:
    """A `usage` object of OpenAI's kind, in which the input count includes the cached tokens."""
    prompt = usage.get("prompt_tokens") or usage.get("input_tokens")
    output = usage.get("completion_tokens") or usage.get(
        "output_tokens", usage.get("completion_tokens")
    )
    cached = None if _CACHED_KEYS.isdisjoint(usage) else _cached_tokens(usage)
    total = usage.get("total_tokens")
    if type(total) is int:
        known_input, known_output = as_count(prompt), as_count(output) or 0
        if not known_input:
            prompt = None if generates else total - known_output
        elif generates and (rest := total - known_input - known_output) > 0:
            if rest == _cache_counted_apart(usage, cached) and rest != _reasoning_tokens(usage):
                prompt = known_input + rest
            else:  # reasoning that is counted in the total alone
                output = known_output + rest
    read_counts(response, prompt, output, cached)


def read_choice_usage(usage: Json, index: int, prompt: int, response: ParsedResponse) -> None:
    """A `usage` object that counts one choice so far. Outputs add up over the choices, and a
    prompt counts once, by the choice that reported it first."""
    if response.choice_usage is None:
        response.choice_usage = {}
        response.input_tokens = response.output_tokens = response.cached_tokens = None
    if (own := response.choice_usage.get(index)) is None:
        own = response.choice_usage[index] = Usage()
    before = own.input_tokens, own.output_tokens, own.cached_tokens
    read_usage(usage, own)
    response.output_tokens = _revised(response.output_tokens, before[1], own.output_tokens)
    if before[0] is not None or not response.prompts_counted >> prompt & 1:
        response.prompts_counted |= (own.input_tokens is not None) << prompt
        response.input_tokens = _revised(response.input_tokens, before[0], own.input_tokens)
        response.cached_tokens = _revised(response.cached_tokens, before[2], own.cached_tokens)
    else:
        own.input_tokens = own.cached_tokens = None


def _revised(total: int | None, old_part: int | None, new_part: int | None) -> int | None:
    if new_part is None:
        return total if old_part is None else None
    return (total or 0) + new_part - (old_part or 0)


def _cached_tokens(usage: Json) -> int | None:
    """A gateway may add a 0 under one name to the provider's count under another."""
    values = [as_object(usage.get(key)).get("cached_tokens") for key in _INPUT_DETAILS]
    counts = map(as_count, (*values, *map(usage.get, _CACHED)))
    return max((count for count in counts if count is not None), default=None)


def _cache_counted_apart(usage: Json, cached: int | None) -> int:
    """What a gateway in front of Anthropic's API may leave out of the input count."""
    return (cached or 0) + (as_count(usage.get("cache_creation_input_tokens")) or 0)


def _reasoning_tokens(usage: Json) -> object:
    details = next(filter(None, map(usage.get, _OUTPUT_DETAILS)), usage)
    return as_object(details).get("reasoning_tokens")
