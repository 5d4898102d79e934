"""Decoding a response's JSON: a frame, a whole body, or the outline of a large one."""

import json

import msgspec

from inferpulse.server.wire.dialect import Json
from inferpulse.server.wire.skimmer import Skimmer

BOM = b"\xef\xbb\xbf"

# Vectors, scores and token lists: the bulk of a body, and nothing that we read.
_BULK_FIELDS = ("data", "embeddings", "embedding", "context", "results")
# The only arrays that a dialect looks into, and the depth of `choices[].delta.function_call`.
_READ_ARRAYS = (b"choices", b"output")
_READ_DEPTH = 5
# Up to this size, building every field costs less than choosing among them.
_SMALL_BODY_BYTES = 2048
_decode_object = msgspec.json.Decoder(Json).decode
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_items = msgspec.json.Decoder(list[dict[str, msgspec.Raw]]).decode


def decode_object(data: bytes | bytearray) -> Json | None:
    try:
        message = msgspec.json.decode(data)
    except (ValueError, RecursionError):
        message = _decode_leniently(data) if data[:1] == b"{" else None
    return message if isinstance(message, dict) else None


def decode_list(data: bytes | bytearray) -> list[Json]:
    """Empty unless it is a list of objects."""
    try:
        return list(map(_without_bulk, _decode_items(data)))
    except (ValueError, RecursionError):
        return []


def decode_body(data: bytes | bytearray) -> Json | None:
    """Does not build the bulk of a large one. `None` unless it is an object in strict JSON."""
    try:
        if len(data) <= _SMALL_BODY_BYTES:
            return _decode_object(data)
        return _without_bulk(_decode_fields(data))
    except (ValueError, RecursionError):
        return None


def is_json(data: bytes | bytearray) -> bool:
    try:
        msgspec.json.decode(data, type=msgspec.Raw)
    except (ValueError, RecursionError):
        return False
    return True


def response_skimmer(max_bytes: int) -> Skimmer:
    return Skimmer(max_bytes, _READ_DEPTH, _READ_ARRAYS)


def _without_bulk(fields: dict[str, msgspec.Raw]) -> Json:
    return {
        name: None if name in _BULK_FIELDS else msgspec.json.decode(raw)
        for name, raw in fields.items()
    }


def _decode_leniently(data: bytes | bytearray) -> object:
    """Python servers write `NaN` and `-Infinity`, and a token can be half of a character."""
    try:
        return json.loads(data.decode(errors="replace"))
    except (ValueError, RecursionError):
        return None
