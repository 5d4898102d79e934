import json
from collections import Counter

import jsonschema
import msgspec
import pytest

import inferpulse
from inferpulse.schema.catalogue import KINDS
from inferpulse.testing import capture_events
from tests.support.servers import ROOT


def test_the_catalogue_has_its_111_kinds():
    assert Counter(kind.family for kind in KINDS.values()) == {
        "request": 10,
        "prefill": 15,
        "generation": 8,
        "kv_cache": 22,
        "resource": 18,
        "diagnostic": 8,
        "node": 12,
        "event_system": 11,
        "training": 7,
    }
    assert all(kind.meaning and kind.sources for kind in KINDS.values())


def test_real_events_fit_the_published_schema_and_a_wrong_one_does_not(serve):
    schema = json.loads((ROOT / "docs/events.schema.json").read_text())
    validator = jsonschema.Draft202012Validator(schema)
    node = serve()
    node.ended(node.post())
    node.pulse.emit("custom.note", anything=[1])
    events = msgspec.to_builtins(list(node.events))
    assert len(events) > 8
    for event in events:
        validator.validate(event)
    first_token = next(event for event in events if event["kind"] == "first_token_produced")
    assert validator.is_valid({**first_token, "data": {"ttft_s": 1, "added_later": 2}})
    assert not validator.is_valid({**first_token, "data": {"ttft_s": "soon"}})


def test_an_emitted_kind_gets_every_field_and_a_copy_of_its_data():
    pulse, sizes = inferpulse.Pulse(), [1]
    with capture_events(pulse) as events:
        pulse.emit("checkpoint_restored", tokens=5)
        pulse.emit("custom.batch", sizes=sizes, kind="mixed")
        sizes.append(2)
    assert [(event.family, event.source, event.data) for event in events] == [
        ("kv_cache", "hook", {"index": None, "tokens": 5}),
        ("custom", "hook", {"sizes": [1], "kind": "mixed"}),
    ]


@pytest.mark.parametrize(
    ("kind", "data", "message"),
    [
        ("request_completed", {}, "cannot be emitted"),
        ("request_received", {}, "cannot be emitted"),
        ("node_draining", {}, "cannot be emitted"),
        ("cache_rest", {}, "Did you mean cache_reset"),
        ("custom.a b", {}, "Unknown event kind"),
        ("cache_eviction", {"block": 1}, "Its fields: blocks"),
        ("cache_eviction", {"blocks": "many"}, "Expected `int | null`"),
        ("custom.x", {"value": object()}, "not JSON"),
        ("custom.x", {"value": "x" * 20000}, "the limit is 16384"),
        ("custom.x", {"value": json.loads("[" * 64 + "]" * 64)}, "more than 64 levels"),
    ],
)
def test_a_bad_emit_names_the_cause(kind, data, message):
    with pytest.raises(ValueError, match=message):
        inferpulse.Pulse().emit(kind, **data)
