"""The HTTP wire format of inference: the KServe protocol, with Triton's extensions.

`request` decodes the body of `/infer` into a `DecodedRequest`, using `document` to parse the JSON
and `values` to turn JSON arrays into tensor bytes. `reply` encodes the outputs, using `values` in
the other direction, and `classification` if the client asked for top classes. `generate` does both
jobs for the flat JSON of `/generate`. `compression` applies to whole bodies.

gRPC and OpenAI's API reuse `DecodedRequest`, `ReplyPlan` and the checks on tensors.
"""
