"""Triton's gRPC API, served by grpcio on the same event loop as HTTP.

`server` starts and stops grpcio. `services` finds the handler for each method of the schemas, and
`calls` wraps every handler in the access check, the `read_timeout`, the access log (`call_log`) and
the mapping of errors (`statuses`).

An inference call then goes through these steps:

1. `framing` parses the message, without copying its large tensors.
2. `inference` handles a single call, and `stream` a stream. Both call `Inference.begin`, as HTTP
   does, with `request` and `contents` to decode and check the tensors.
3. `response` encodes each reply, and copies its outputs out of shared memory.

`management`, `shared_memory` and `health` only convert between protobuf and the functions of
`shoal.frontend.management`. `connections`, `heap` and `threads` make up for controls that grpcio
lacks: closing a connection, returning freed memory, and scheduling its threads.

Only this package imports grpcio and the protobuf schemas, and it is imported only if gRPC is on.
"""
