"""What each Xid means for a node. After the immediate actions in NVIDIA's Xid catalog."""

from collections.abc import Mapping

from inferpulse.schema.devices import FaultAction

_XIDS: dict[FaultAction, tuple[int, ...]] = {
    # "Restart the app": the program faulted, and the card stays usable.
    "application": (
        *(8, 11, 13, 25, 31, 32, 69, 80, 94),
        # The copy engines.
        *(39, 40, 41, 70, 71, 72, 75, 76, 77, 85, *range(126, 136)),
        # The video, JPEG and optical flow engines.
        *(60, 68, 82, 83, 84, 86, 88, 89, *range(96, 106), 139),
    ),
    # "Ignore". Also 45, which follows another Xid, and 162, which says that a fault is over.
    "notice": (
        *(14, 37, 38, 43, 44, 45, 63, 66, 67, 92, 93, 106, 107, 108),
        *(121, 137, 141, 152, 153, 157, 160, 161, 162),
    ),
    # "Reset the GPU". Also 48, a double-bit ECC error, and 151, "restart the VM".
    "reset": (46, 48, 62, 64, 95, 109, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158),
    "lost": (79,),
}
_ACTIONS = {xid: action for action, xids in _XIDS.items() for xid in xids}


def action_for(xid: int, overrides: Mapping[int, FaultAction]) -> FaultAction:
    """Any other Xid degrades the device, and the driver's recovery action decides the rest."""
    return overrides.get(xid) or _ACTIONS.get(xid, "degraded")
