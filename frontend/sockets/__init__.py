"""The server's ports, and helpers for sockets that HTTP and gRPC share.

At start-up, before any frontend exists, `listeners` gets a socket for each service: from systemd
(`activation`), or by binding it. gRPC binds its own sockets later, so `grpc_port` only reserves its
port. Under systemd, `handover` also carries idle connections across a restart.

While serving, `descriptors` sets each protocol's limit on connections. `backlog` and `tcp` help to
choose which connection to close at a limit.
"""
