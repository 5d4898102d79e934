"""What we read from a request's body: its model, choices, session and admission's fields."""

import re
from typing import Any

import msgspec

from inferpulse.schema.cache import Outline
from inferpulse.schema.text import clean_name, clean_text
from inferpulse.server.wire.decoding import BOM, decode_object
from inferpulse.server.wire.outline import MAX_MESSAGES, outline_of
from inferpulse.server.wire.prompt_text import PromptText, measure_prompt
from inferpulse.server.wire.skimmer import Skimmer

# A body up to this size is held and decoded at once. Of a larger one, only an outline is kept.
MAX_REQUEST_BYTES = 1024 * 1024
# Of the top-level fields alone, with their values cut short. Those past it are not read.
MAX_FIELDS_BYTES = 32 * 1024

# As in the skimmer, no group is repeated with `*+`.
_STRING = rb'"(?:[^"\\]++|\\.)*"'
_VALUE = rb'%b|\[0?\]|\{(?:"":0)?\}|[\w.+-]++(?=[\s,}])' % _STRING
_FIELDS = rb"\{(?:\s*+,?\s*+%b\s*+:\s*+(?:%%b))*" % _STRING
_WHOLE_FIELDS = re.compile(_FIELDS % (rb"%b|%b\s*+\}" % (_VALUE, _FIELDS % _VALUE)))
_OUTPUT_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens", "n_predict")
_ALWAYS_READ = (
    *("model", "stream", "n", "sampling_params", *_OUTPUT_LIMITS),
    *("session_id", "session_params", "vllm_xargs", "prompt_cache_key"),
)
# Each may hold one prompt or a list of them. They are large, so they are not decoded.
_PROMPT_FIELDS = ("prompt", "text", "input_ids")
_starts_list_of_prompts = re.compile(rb'\[\s*["\[]').match
_decode_items = msgspec.json.Decoder(list[msgspec.Raw]).decode
# The Responses API has `instructions` and `input` for the first two.
_CHAT_FIELDS = ("system", "messages", "instructions", "input", "tools")
_CHAT_TYPES = {"messages": list[msgspec.Raw] | None}
_starts_list_of_objects = re.compile(rb"\[\s*\{").match
_FOR_ADMISSION = ("priority", "cache_salt", "kv_transfer_params")


class BodyFields:
    """The top-level fields that are read. The decoder passes over all others."""

    def __init__(
        self, tenant_path: tuple[str, ...] = (), *, for_admission: bool = False, marks: bool = False
    ) -> None:
        """With `marks`, admission is also given the hashes of the prompt's prefixes."""
        self.tenant_path, self.for_admission, self.marks = tenant_path, for_admission, marks
        names = (
            *_ALWAYS_READ,
            *(_FOR_ADMISSION if for_admission else ()),
        )
        keys = {name: name for name in names}
        if tenant_path:
            keys.setdefault(tenant_path[0], "tenant")
        self.keys = list(keys)
        # The attribute that holds the first part of the tenant's path.
        self.tenant_attribute = keys[tenant_path[0]] if tenant_path else ""
        self.prompt_fields = [name for name in _PROMPT_FIELDS if name not in keys]
        self.chat_fields = [name for name in _CHAT_FIELDS if name not in keys]
        self.struct = msgspec.defstruct(
            "Fields",
            [
                *((attribute, object, None) for attribute in keys.values()),
                *((name, msgspec.Raw, None) for name in self.prompt_fields),
                *((name, _CHAT_TYPES.get(name, msgspec.Raw), None) for name in self.chat_fields),
            ],
            rename={attribute: key for key, attribute in keys.items()},
            gc=False,
        )
        self.decode = msgspec.json.Decoder(self.struct).decode
        self.none = self.struct()


_DEFAULT_FIELDS = BodyFields()


class RequestBodyReader:
    """Takes a body of any size, part by part. Until it is `done`, ask it to `catch_up` first.

    A call takes time in proportion to its part, so a part of many MiB should be fed in slices.
    """

    # Nothing more will be learnt: the body has ended, is no JSON object, or has too many fields.
    done = False
    # The number of prompts in a batch. It is not known for a body over `MAX_REQUEST_BYTES`.
    prompts = 1
    # The bytes that it has been fed.
    size = 0
    is_json_object = False
    model: str | None = None
    stream: bool | None = None
    choices: int | None = None
    outline: Outline | None = None
    # For admission. It is not known for such a body either, or past `MAX_MESSAGES`.
    text: PromptText | None = None
    # The parts themselves, so that a body which waits for a slot is in memory only once.
    _held: list[bytes] | None = None
    _skimmer: Skimmer | None = None
    _outline_read = 0

    def __init__(self, fields: BodyFields = _DEFAULT_FIELDS, *, outlines: bool = False) -> None:
        self._outlines = outlines
        self._fields = fields
        self._wanted: Any = fields.none

    @property
    def priority(self) -> object:
        return getattr(self._wanted, "priority", None)

    @property
    def max_tokens(self) -> int | None:
        limits = [getattr(self._wanted, name, None) for name in _OUTPUT_LIMITS]
        if isinstance(sampling := self._wanted.sampling_params, dict):
            limits += sampling.get("max_new_tokens"), sampling.get("max_tokens")
        return next((limit for limit in limits if type(limit) is int and 0 < limit < 2**48), None)

    @property
    def remote_prefill(self) -> dict[str, Any] | None:
        """vLLM's `kv_transfer_params`, if they say that another node has computed the prompt."""
        params = getattr(self._wanted, "kv_transfer_params", None)
        return params if _field(params, "do_remote_prefill") is True else None

    @property
    def tenant(self) -> object:
        value = getattr(self._wanted, self._fields.tenant_attribute, None)
        for key in self._fields.tenant_path[1:]:
            value = _field(value, key)
        return value

    def session(self, header: str | None) -> str | None:
        """The engine's own field comes first, then `X-Session-ID`, and then OpenAI's."""
        wanted = self._wanted
        own = wanted.session_id or _field(wanted.session_params, "id")
        name = own or header or _field(wanted.vllm_xargs, "session_id") or wanted.prompt_cache_key
        return clean_name(name.strip()) if isinstance(name, str) else header

    def feed(self, part: bytes, *, last: bool) -> None:
        if self.done:
            return
        body, self.size = part, self.size + len(part)
        if self._skimmer is None and self.size <= MAX_REQUEST_BYTES:
            if not last:
                self._held = self._held or []
                self._held.append(part)
                return
            if self._held is not None:
                body, self._held = b"".join([*self._held, part]), None
            try:
                wanted = self._fields.decode(body)
            except (ValueError, RecursionError):
                pass  # the outline is read more leniently, as Python's servers read
            else:
                self.done = self.is_json_object = True
                self._take(wanted)
                return
        self._skim(body)
        if last and not self.done:
            self._finish()

    def _take(self, wanted: Any) -> None:
        self._wanted, self.model = wanted, clean_text(wanted.model)
        self.stream = wanted.stream if type(wanted.stream) is bool else None
        count, sampling = wanted.n, wanted.sampling_params
        if count is None and isinstance(sampling, dict):
            count = sampling.get("n")
        self.choices = count if type(count) is int and count > 0 else None
        prompts = []
        for name in self._fields.prompt_fields:
            if (value := getattr(wanted, name)) is not None:
                prompts.append(value)
                setattr(wanted, name, None)  # it would keep the whole body in memory
                if _starts_list_of_prompts(value):
                    self.prompts = len(_decode_items(value))
        parts = {name: getattr(wanted, name) for name in self._fields.chat_fields}
        for name in parts:
            setattr(wanted, name, None)
        if self._outlines:
            self.outline = _outline(parts)
        if (
            self._fields.for_admission
            and 0 < len(prompts := _in_prompt_order(parts) + prompts) <= MAX_MESSAGES
        ):
            namespace = self.model, wanted.cache_salt
            self.text = measure_prompt(prompts, namespace, with_marks=self._fields.marks)

    def _skim(self, part: bytes) -> None:
        if self._held:
            held, self._held = self._held, None
            self._skim(b"".join(held))
        if self.done:
            return
        if self._skimmer is None:
            if part[:1] != b"{":
                part = bytes(part).lstrip(BOM + b" \t\r\n")
            if part[:1] != b"{":
                self.done = bool(part)
                return
            depth = len(self._fields.tenant_path) or 1
            self._skimmer, self.is_json_object = Skimmer(MAX_FIELDS_BYTES, depth), True
        self._skimmer.feed(part)
        if self._skimmer.too_large:
            self.catch_up()
            self.done, self._skimmer = True, None

    def catch_up(self) -> None:
        """Read the fields that have arrived whole."""
        if self._held:
            self._skim(b"")
        if self._skimmer is not None and len(outline := self._skimmer.outline) > self._outline_read:
            self._outline_read = len(outline)
            if fields := _WHOLE_FIELDS.match(outline, 0, MAX_FIELDS_BYTES):
                self._read_fields(fields[0] + b"}")

    def _finish(self) -> None:
        skimmer, self._skimmer, self.done = self._skimmer, None, True
        self.is_json_object = skimmer is not None and self._read_fields(skimmer.outline)

    def _read_fields(self, outline: bytes | bytearray) -> bool:
        fields = decode_object(outline)
        self._take(self._fields.struct(*map((fields or {}).get, self._fields.keys)))
        return fields is not None


def _field(value: object, name: str) -> object:
    return value.get(name) if isinstance(value, dict) else None


def _in_prompt_order(parts: dict[str, Any]) -> list[Any]:
    first = [parts.get(name) for name in ("system", "instructions", "tools")]
    return list(filter(None, (*first, *(parts.get("messages") or ()), parts.get("input"))))


def _outline(parts: dict[str, Any]) -> Outline | None:
    messages = parts.get("messages") or ()
    if not messages and (items := parts.get("input")) and _starts_list_of_objects(items):
        messages = _decode_items(items)
    return outline_of(
        parts.get("system") or parts.get("instructions"), parts.get("tools"), messages
    )
