"""Inference, from a request's body to the scheduler, and from the reply back to a body.

Every protocol calls `Inference.begin` in `service`, passing a function that decodes its request and
one that makes the receiver of its replies. `begin` chooses the model's version, decodes, has
`inputs` place the tensors in shared memory, and submits the request.

For HTTP's `/infer`, both functions are methods of the call in `http_call`, and the wire format is
in `codec/`. `uploads` comes before all this: it holds a body while it is still arriving.
`streams` has what `/generate` and OpenAI's routes need to encode their responses, and `bodies` what
they need to read a compressed request.

`costs` estimates whether a request or a reply is too costly to handle at once on the event loop. If
it is, the protocol describes its decoding or encoding as one of the `codec_jobs`, and the
`offloader` runs that in a helper process or in slices. A request then still goes through `begin`.
"""
