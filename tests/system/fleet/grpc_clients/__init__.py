"""Calls from two gRPC implementations that share no code with grpcio: Go's and Node's.

`clients.py` runs `grpcurl` and `@grpc/grpc-js` behind one interface, so that `test_calls.py` and
`test_security.py` put the same questions to both. `test_grpcurl.py` and `test_node.py` hold what
only one of them can do. grpcurl learns the messages by reflection. Node's programs, in `node/`, are
given the descriptors of the installed tritonclient. `make test-fleet` installs both clients.
"""
