"""Completes and checks a model's configuration against what the model's file says.

A backend describes the file's inputs and outputs as a `model_signature.ModelSignature`. Its
`complete` passes that to `completion.complete_config`, which fills in what config.pbtxt leaves out.
Its `verify` passes it to `verification.verify_spec`, which raises an error with a hint for whatever
config.pbtxt gets wrong. So the rules and the messages are the same for every library.

Both use `supplied` for the tensors that come from the server and not from a client. Where a file
does not give a tensor's rank, the backend gets the rank from `configured_shapes`.
"""
