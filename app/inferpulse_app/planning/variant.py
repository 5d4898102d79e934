"""What a replay runs on: the engine and the settings as they were recorded, or with changes."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from inferpulse.config import Config
from inferpulse.config.base import ConfigError
from inferpulse.config.tenants import parse_tenants
from inferpulse.parsing.values import is_none, parse_switch, unquote, whole_number
from inferpulse.schema.catalogue import suggest
from inferpulse.schema.runs import RECORDED_SETTINGS, Setup
from inferpulse.schema.tenants import Tenant
from inferpulse_app.simulation.engine import EngineShape

# For each engine: its flags, by the field of `EngineShape` that they set. The first is its usual.
_FLAGS: dict[str | None, dict[str, tuple[str, ...]]] = {
    "vllm": {
        "slots": ("max-num-seqs",),
        "step_tokens": ("max-num-batched-tokens",),
        "chunk_tokens": ("long-prefill-token-threshold",),
        "kv_tokens": ("kv-capacity-tokens", "num-gpu-blocks-override", "kv-cache-memory-bytes"),
        "caches_prefixes": ("enable-prefix-caching",),
    },
    "sglang": {
        "slots": ("max-running-requests",),
        "step_tokens": ("chunked-prefill-size",),
        "kv_tokens": ("max-total-tokens", "kv-capacity-tokens"),
        "caches_prefixes": ("disable-radix-cache",),
        "mixes_prompts": ("enable-mixed-chunk",),
    },
    None: {
        "slots": ("batch-slots", "max-num-seqs"),
        "step_tokens": ("step-tokens", "max-num-batched-tokens"),
        "chunk_tokens": ("chunk-tokens", "long-prefill-token-threshold"),
        "kv_tokens": ("kv-capacity-tokens",),
    },
}
# These are for all of a node's ranks together.
_OF_ALL_RANKS = ("max-running-requests", "batch-slots", "kv-capacity-tokens")
# Flags that change how an engine schedules in ways that the model lacks, with their plain values.
_NOT_MODELLED: dict[str, tuple[object, ...]] = {
    "scheduling-policy": ("fcfs",),
    "schedule-policy": ("fcfs",),
    "pipeline-parallel-size": (1,),
    "pp-size": (1,),
    "enable-chunked-prefill": (True,),
    "disaggregation-mode": ("null",),
    **dict.fromkeys(
        (
            *("enable-priority-scheduling", "enable-lora", "enable-hierarchical-cache"),
            *("kv-transfer-config.kv_connector", "kv-offloading-size", "scheduler-cls"),
            *("enable-prefill-hold", "long-prefill-token-threshold-adaptive", "watermark"),
            *("cache-aware-admission-window", "max-num-queued-reqs", "max-queued-requests"),
        ),
        (False,),
    ),
}
_SGLANG_BOOKED = "SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION", 4096
# For a size that an engine has not given.
_UNLIMITED = 2**40
_NUMBER = re.compile(r"(\d+(?:\.\d+)?) ?([kmgKMGxX]?)", re.ASCII)
# As vLLM reads them.
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


class BadChange(ValueError):
    """Its text is a sentence for the operator."""


class Variant(NamedTuple):
    setup: Setup
    # The engines in one node, and the shape of each.
    ranks: int
    shape: EngineShape
    settings: dict[str, Any]
    tenants: dict[str, Tenant]
    # `None` leaves each request on the node that had it.
    replicas: int | None = None

    @classmethod
    def recorded(cls, setup: Setup, ranks: int) -> "Variant":
        sizes, flags, is_sglang = setup.sizes, setup.flags, setup.engine == "sglang"
        booked = setup.variables.get(*_SGLANG_BOOKED)
        overlaps = flags and flags.get(
            "async-scheduling", not flags.get("disable-overlap-schedule")
        )
        shape = EngineShape(
            slots=max(sizes.get("batch_slots", _UNLIMITED) // ranks, 1),
            kv_tokens=max(sizes.get("kv_capacity_tokens", _UNLIMITED) // ranks, 1),
            step_tokens=sizes.get("step_tokens", _UNLIMITED),
            chunk_tokens=sizes.get("chunk_tokens"),
            caches_prefixes=bool(
                flags.get("enable-prefix-caching", not flags.get("disable-radix-cache"))
            ),
            mixes_prompts=bool(flags.get("enable-mixed-chunk", not is_sglang)),
            context_tokens=sizes.get("context_tokens", _UNLIMITED),
            block_size=sizes.get("block_size", 1),
            booked_tokens=booked if is_sglang and isinstance(booked, int) else 0,
            pipeline="overlapped" if overlaps else "serial",
        )
        return cls(setup, ranks, shape, dict(setup.settings), parse_tenants(setup.tenants))

    @property
    def config(self) -> Config:
        """It takes nothing from this process's environment."""
        given = {**self.settings, "tenants": self.tenants}
        return Config.model_construct(set(given), **given)

    @property
    def target_settings(self) -> object:
        node = self.settings.get("first_token_target"), self.settings.get("token_time_target")
        return node, self.tenants

    def flag_for(self, field: str) -> str | None:
        """The usual flag of this engine's that sets a field of its shape."""
        return self._flags().get(field, (None,))[0]

    def value_of(self, field: str) -> int | None:
        """As `flag_for`'s flag would give it. `None` if it is off, or not known."""
        value = getattr(self.shape, field)
        if value is None or value * self.ranks > _UNLIMITED // 2:
            return None
        return int(value * (self.ranks if self.flag_for(field) in _OF_ALL_RANKS else 1))

    def not_modelled(self) -> Iterator[str]:
        """Of what it was recorded with."""
        for flag, plain in _NOT_MODELLED.items():
            if (value := self.setup.flags.get(flag, plain[0])) not in plain:
                yield f"--{flag}" if value is True else f"--{flag} {value}"
        engines = self.ranks * self.setup.sizes.get("engines", 1)
        if engines > 1 and self.settings.keys() & {"admission", "max_concurrent", "max_kv_usage"}:
            yield "one admission limit over several engines"

    def changed(self, change: str) -> "Variant":
        """`change` is NAME=VALUE, as people type it. Raises `BadChange`."""
        given, *rest = re.split(r"\s*=\s*|\s+", unquote(change), maxsplit=1)
        name, text = given.lstrip("-").lower().replace("_", "-"), unquote("".join(rest))
        setting = name.removeprefix("inferpulse-").replace("-", "_")
        try:
            if setting == "tenants" or setting in RECORDED_SETTINGS:
                return self._with_setting(setting, text)
            if setting.startswith("tenants."):
                return self._with_tenant(given.partition(".")[2], text)
            return self._with_flag(name, text)
        except ConfigError as error:
            raise BadChange(str(error)) from None
        except BadChange:
            raise
        except ValueError as error:
            raise BadChange(f"Bad value {text[:80]!r} for {name}: expected {error}.") from None

    def _flags(self) -> dict[str, tuple[str, ...]]:
        return _FLAGS.get(self.setup.engine, _FLAGS[None])

    def _with_setting(self, name: str, text: str) -> "Variant":
        if not text:
            raise ValueError(f"a value, as in {name}=VALUE")
        given: dict[str, Any] = {name: text}
        value = getattr(Config(**given), name)
        if name == "tenants":
            return self._replace(tenants=value)
        return self._replace(settings={**self.settings, name: value})

    def _with_tenant(self, path: str, text: str) -> "Variant":
        name, _, field = path.rpartition(".")
        entry = dataclasses.asdict(self.tenants.get(name, Tenant()))
        if not name:
            raise BadChange("A tenant's setting is written tenants.NAME.FIELD=VALUE.")
        entry.pop(field.lower().replace("-", "_"), None)
        return self._replace(tenants=parse_tenants({**self.tenants, name: {**entry, field: text}}))

    def _with_flag(self, name: str, text: str) -> "Variant":
        fields = {flag: field for field, flags in self._flags().items() for flag in flags}
        is_negated = name not in fields and name.removeprefix("no-") in fields
        if (field := fields.get(name := name.removeprefix("no-") if is_negated else name)) is None:
            known = [*fields, *RECORDED_SETTINGS, "tenants"]
            raise BadChange(
                f"plan does not model {name[:80]!r} on {self.setup.engine or 'this engine'}."
                f"{suggest(name[:80], known)} It models: {', '.join(known)}."
            )
        value: Any
        if isinstance(getattr(self.shape, field), bool):
            value = parse_switch(text or "true") ^ is_negated ^ name.startswith("disable-")
        elif field == "chunk_tokens" and (is_none(text) or text == "0"):
            value = None
        else:
            value = self._parse_size(name, field, text)
        return self._replace(shape=self.shape._replace(**{field: value}))

    def _parse_size(self, flag: str, field: str, text: str) -> int:
        """Of one rank."""
        found = _NUMBER.fullmatch(text.replace("_", "").replace(",", ""))
        if found is None or not 0 < float(found[1]) < _UNLIMITED:
            raise ValueError(
                "a whole number above zero, or a multiple of the recorded one as in 2x"
            )
        now = getattr(self.shape, field) if self.value_of(field) else None
        if found[2].lower() == "x":
            if now is None:
                raise ValueError("a number, since none was recorded")
            return max(round(now * float(found[1])), 1)
        number = whole_number(1)(float(found[1]) * _UNITS[found[2]] if found[2] else found[1])
        if flag == "kv-cache-memory-bytes":
            had = self.setup.flags.get(flag)
            if not (now and isinstance(had, int) and had) or _BLOCKS in self.setup.flags:
                raise ValueError(
                    "a multiple as in 2x, since this flag did not size the run's cache"
                )
            return max(round(now * number / had), 1)
        number *= self.shape.block_size if flag == _BLOCKS else 1
        return max(number // (self.ranks if flag in _OF_ALL_RANKS else 1), 1)


_BLOCKS = "num-gpu-blocks-override"
