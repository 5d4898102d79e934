"""What the reports need to know of a call to `generate`, read as transformers reads it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

# transformers' own, when no length is given.
_DEFAULT_NEW_TOKENS = 20
# By the settings that can stop an answer early.
_OTHER_ENDINGS = {(): "length", ("stop_strings",): "stop_string", ("max_time",): "other"}


class Settings(NamedTuple):
    # For each row of the input, without padding. `None` if the input is not tokens.
    prompt_tokens: list[int | None]
    answers_per_prompt: int
    searches_beams: bool
    eos_tokens: frozenset[int]
    pad_token: int | None
    max_new_tokens: int
    # Why an answer ends that has no end token and is not at its limit.
    other_ending: str
    stop_strings: str | list[str] | None

    @property
    def pads_with_end_token(self) -> bool:
        """With no padding token, transformers pads a batch with an end token."""
        is_batch = len(self.prompt_tokens) * self.answers_per_prompt > 1 and not self.searches_beams
        return is_batch and (self.pad_token is None or self.pad_token in self.eos_tokens)


def read_settings(model: Any, arguments: Mapping[str, Any]) -> Settings:
    configs = arguments.get("generation_config"), getattr(model, "generation_config", None)

    def setting(name: str) -> Any:
        values = arguments.get(name), *(getattr(config, name, None) for config in configs)
        return next((value for value in values if value is not None), None)

    names = ("inputs", "input_ids", "inputs_embeds", getattr(model, "main_input_name", ""))
    name = next((name for name in names if arguments.get(name) is not None), None)
    prompts = None if name is None else arguments[name]
    # Only a decoder's `max_length` counts its prompt.
    is_encoded = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    start = 1 if is_encoded or prompts is None else prompts.shape[1]
    limit, max_length = setting("max_new_tokens"), setting("max_length")
    if limit is None:
        limit = _DEFAULT_NEW_TOKENS if max_length is None else max_length - start
    stops = [name for name in ("stop_strings", "stopping_criteria", "max_time") if setting(name)]
    pad_tokens = _as_tokens(setting("pad_token_id"))
    return Settings(
        _prompt_tokens(prompts, arguments.get("attention_mask"), name == "inputs_embeds"),
        setting("num_return_sequences") or 1,
        (setting("num_beams") or 1) > 1,
        frozenset(_as_tokens(setting("eos_token_id"))),
        pad_tokens[0] if pad_tokens else None,
        limit,
        _OTHER_ENDINGS.get(tuple(stops), "stop"),
        setting("stop_strings"),
    )


def _prompt_tokens(prompts: Any, mask: Any, is_embedded: bool) -> list[int | None]:
    if prompts is None:
        return [None]
    if prompts.is_floating_point() and not is_embedded:  # audio or an image
        return [None] * len(prompts)
    if getattr(mask, "shape", None) == prompts.shape[:2]:
        return list(mask.long().sum(-1).tolist())
    return [prompts.shape[1]] * len(prompts)


def _as_tokens(value: Any) -> list[int]:
    """A token, a list of them or a tensor."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return [] if value is None else [value] if isinstance(value, int) else list(value)
