"""What this node is called."""

import socket


class NodeIdentity:
    def __init__(self, name: str | None, node_id: str) -> None:
        self.name = name or socket.gethostname()
        # Unlike the name, any client may see it. It is new at each start of the server.
        self.id = node_id

    def join(self, node_id: str) -> None:
        """All the workers of a server have one id."""
        self.id = node_id
