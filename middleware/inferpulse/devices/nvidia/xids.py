"""What each Xid means for a node. After the immediate actions in NVIDIA's Xid catalog."""

from collections.abc import Mapping

from inferpulse.devices.driver import FaultAction

_XIDS: dict[FaultAction, tuple[int, ...]] = {
    # The program faulted, and the card stays usable.
    "application": (8, 11, 13, 25, 31, 32, 39, 40, 41, 60, 68, 69, 80, 94),
    # Side effects of another fault, or for information.
    "notice": (37, 38, 43, 44, 45, 66, 67, 93, 106, 107, 121, 137, 141),
    "reset": (46, 48, 62, 64, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158),
    "lost": (79,),
}
_ACTIONS = {xid: action for action, xids in _XIDS.items() for xid in xids}


def action_for(xid: int, overrides: Mapping[int, FaultAction]) -> FaultAction:
    """Any other Xid degrades the device, and the driver's recovery action decides the rest."""
    return overrides.get(xid) or _ACTIONS.get(xid, "degraded")
