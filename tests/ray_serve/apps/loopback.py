"""A replica's own gRPC port is on every interface, with no setting. Importing this narrows it."""

from ray.serve._private import replica

_add_port = replica.add_port_to_grpc_server
replica.add_port_to_grpc_server = lambda server, address: _add_port(
    server, address.replace("[::]", "127.0.0.1")
)
