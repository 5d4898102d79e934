"""Which devices a list such as `CUDA_VISIBLE_DEVICES` names. NVML itself ignores that variable."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from inferpulse.devices.reading import Identity


class DeviceSelection(NamedTuple):
    """Indices, `GPU-` UUIDs or unique prefixes, and `MIG-` ids. `None` is every card."""

    entries: tuple[str, ...] | None = None
    # Indices count as CUDA does, which on mixed cards may differ from NVML.
    cuda_order: bool = True
    # False when the node may use only some of them.
    certain: bool = True


def parse_visible(variable: str | None) -> tuple[str, ...] | None:
    if variable is None:
        return None
    return tuple(entry.strip(" \"'") for entry in variable.split(",")) if variable.strip() else ()


def select(wanted: DeviceSelection, found: list[Identity]) -> tuple[list[Identity], str | None]:
    """The devices, and the entry that ended the list: as in CUDA, a bad one hides the rest."""
    if wanted.entries is None:
        return [device for device in found if device.parent is None], None
    chosen: list[Identity] = []
    for entry in wanted.entries:
        matches = list(_matching(entry, found))
        if len(matches) != 1 or matches[0] in chosen:
            return chosen, entry
        chosen += matches
    return chosen, None


def is_ambiguous(wanted: DeviceSelection, found: list[Identity], device_order: str | None) -> bool:
    """CUDA numbers mixed cards fastest first, unless told to go by the bus as NVML does."""
    by_index = any(entry.isdigit() for entry in wanted.entries or ())
    names = {device.name for device in found if device.parent is None and device.name}
    return wanted.cuda_order and by_index and len(names) > 1 and device_order != "PCI_BUS_ID"


def _matching(entry: str, found: list[Identity]) -> Iterable[Identity]:
    text = entry.lower()
    if re.fullmatch(r"[0-9]{1,4}", text):
        return (d for d in found if d.parent is None and d.index == int(text))
    if old_form := re.fullmatch(r"mig-(gpu-[^/]+)/([0-9]{1,4})/([0-9]{1,4})", text):
        instance = int(old_form[2]), int(old_form[3])
        return (
            d
            for d in found
            if d.instance == instance and (d.parent or "").lower().startswith(old_form[1])
        )
    if re.match(r"(gpu|mig)-.", text):
        return (d for d in found if d.id.lower().startswith(text))
    return ()
