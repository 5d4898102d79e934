import sys
from dataclasses import dataclass
from types import SimpleNamespace

import msgspec
import pytest

from inferpulse.engines.patching import Patcher


class Struct(msgspec.Struct):
    declared: int


@dataclass
class Data:
    declared: int


class Base:
    def __init__(self):
        self.inherited = 1


class Plain(Base):
    def __init__(self):
        super().__init__()
        self.assigned, self.unpacked = 1, 2

    @property
    def computed(self):
        return 1


@pytest.fixture
def patcher(monkeypatch):
    monkeypatch.setitem(
        sys.modules, "engine", SimpleNamespace(Struct=Struct, Data=Data, Plain=Plain)
    )
    return Patcher(on_error=None)


def test_fields_are_found_however_a_class_gets_them(patcher):
    plain = ["inherited", "assigned", "unpacked", "computed"]
    fields = {"engine:Struct": ["declared"], "engine:Data": ["declared"], "engine:Plain": plain}
    assert (patcher.has_fields(fields), patcher.missing) == (True, [])


def test_each_missing_field_and_class_is_named(patcher):
    fields = {"engine:Data": ["declared", "gone"], "engine:Plain": ["absent"], "engine:Old": []}
    assert not patcher.has_fields(fields)
    assert patcher.missing == ["Data.gone", "Plain.absent", "Old"]
