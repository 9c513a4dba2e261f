"""Triton's gRPC API, served on the same event loop as HTTP.

`transport/` speaks the wire protocol, and makes a `GrpcCall` of each HTTP/2 stream. `server` picks
the class of that call from its method, and checks the client's access. `statuses` turns errors into
gRPC's, and `call_log` writes the access log.

An inference call is a `UnaryInferCall` (`inference`) or an `InferStream` (`stream`). Neither has a
task. Each of their requests is a `Submission` (`submission`), which goes through these steps:

1. `framing` parses the message, without copying its large tensors. `layouts` spares a
   message that and the next step, if it differs from an earlier one only in its tensors' bytes.
2. `request` and `contents` decode and check the tensors, for `Inference.begin`.
3. `response` encodes each reply, and copies its outputs out of shared memory.

If a step is costly, it is done as one of the `jobs`, in a codec helper (`shoal.frontend.offload`).

Every other method has a handler, which a `HandlerCall` (`calls`) runs in a task. `management`,
`shared_memory` and `health` only convert between protobuf and the functions of
`shoal.frontend.management`. `reflection` describes the `schemas`.

Only this package imports protobuf, and it is imported only if gRPC is on.
"""
