"""The HTTP wire format of inference: the KServe protocol, with Triton's extensions.

A body is JSON, which may be followed by a *binary tail* of tensors. Each tensor there is in its
*binary form*, the layout that it also has in shared memory (`shoal.ipc.shm.tensors`).

`request` decodes the body of `/infer` into a `DecodedRequest`, using `document` to parse the JSON
and `values` to turn JSON arrays into tensor bytes. `reply` encodes the outputs, using `values` in
the other direction, and `classification` if the client asked for top classes. `generate` does both
jobs for the flat JSON of `/generate`. `compression` applies to whole bodies.

gRPC and OpenAI's API reuse `DecodedRequest`, `ReplyPlan` and the checks on tensors.
"""
