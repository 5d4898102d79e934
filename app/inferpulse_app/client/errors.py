"""Why a node gave no answer."""

from inferpulse_app.client.address import Address
from inferpulse_app.exits import CommandError, Exit


class NodeError(CommandError):
    # True if nothing listens on the port; false for an unhealthy or unrelated server.
    connection_refused = False

    def __init__(self, code: Exit, address: Address, why: str) -> None:
        super().__init__(code, f"{address.label} {why}")
        self.why = why


class NodeUnreachable(NodeError):
    def __init__(self, address: Address, why: str, *, connection_refused: bool = False) -> None:
        super().__init__(Exit.NO_NODE, address, why)
        self.connection_refused = connection_refused


class OtherNodeAnswered(NodeError):
    def __init__(self, address: Address) -> None:
        why = "now answers as another node: it has restarted, or it is a load balancer."
        super().__init__(Exit.NO_NODE, address, why)
