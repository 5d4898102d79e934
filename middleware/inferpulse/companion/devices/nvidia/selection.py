"""Which devices a list such as `CUDA_VISIBLE_DEVICES` names. NVML itself ignores that variable."""

import itertools
import os
import re
from collections.abc import Iterable

from inferpulse.companion.devices.driver import ChosenDevices
from inferpulse.companion.devices.reading import Identity
from inferpulse.schema.devices import DeviceSelection


def choose_devices(selection: DeviceSelection, found: list[Identity]) -> ChosenDevices:
    named, bad_entry = _select(selection, found)
    # Nothing runs on a card in MIG mode but in its instances. A container is shown only its own.
    parts = [[one for one in found if one.parent == device.id] or [device] for device in named]
    chosen = list(dict.fromkeys(itertools.chain(*parts)))
    one_each = selection.entries is None or all(len(part) == 1 for part in parts)
    certain = selection.certain and one_each and not _is_ambiguous(selection, found)
    # -1 is the usual way to hide all devices, or all that follow.
    return ChosenDevices(chosen, certain, None if bad_entry == "-1" else bad_entry)


def _select(selection: DeviceSelection, found: list[Identity]) -> tuple[list[Identity], str | None]:
    """The devices, and the entry that ended the list: as in CUDA, a bad one hides the rest."""
    if selection.entries is None:
        return [device for device in found if device.parent is None], None
    chosen: list[Identity] = []
    for entry in selection.entries:
        matches = list(_matching(entry, found))
        if len(matches) != 1 or matches[0] in chosen:
            return chosen, entry
        chosen += matches
    return chosen, None


def _is_ambiguous(selection: DeviceSelection, found: list[Identity]) -> bool:
    """CUDA numbers mixed cards fastest first, unless told to go by the bus as NVML does."""
    by_index = any(entry.isdigit() for entry in selection.entries or ())
    names = {device.name for device in found if device.parent is None and device.name}
    return (
        selection.runtime_order
        and by_index
        and len(names) > 1
        and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
    )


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
