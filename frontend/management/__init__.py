"""Everything in Triton's API apart from inference, written once for both HTTP and gRPC.

An HTTP route or a gRPC handler decodes its request, calls a function here, and encodes the result.
Results are plain dictionaries in the shape of the HTTP API's JSON. Triton's protobuf messages have
the same field names, so gRPC builds its responses from them too.

`metadata`, and most of `health`, answer from this frontend's copy of the catalog. `repository`,
`statistics`, `log_settings`, `trace_settings` and `shared_memory` send the scheduler a command,
because only the scheduler can answer for all frontends. The route or handler wraps each call that
changes something in `audit`, which logs it, and decides who may change settings.

`load_bodies` reads the JSON of a load over HTTP, in a codec helper if it uploads large files.
"""
