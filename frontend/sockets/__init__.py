"""The server's ports, and helpers for sockets that HTTP and gRPC share.

At start-up, before any frontend exists, `listeners` gets a socket for each of the `services`: from
systemd (`activation`), or by binding it. The frontends inherit them all. Under systemd, `handover`
also carries idle HTTP connections across a restart.

While serving, `descriptors` sets each protocol's limit on connections. `backlog` and `tcp` help to
choose which connection to close at a limit, and `transports` resets one or charges its
unsent bytes.
"""
