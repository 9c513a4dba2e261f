"""The part of the soak that checks which release made each answer.

Every file of a *marked* model holds the number of its release, and the model answers with the
numbers that it reads. The soak chooses these numbers, and never asks the server what is serving.

- `marked` lists the models and makes their files. `onnx_file` encodes the ONNX one.
- `repository` writes those files, damages them, and swaps the link that the server was given.
- `deployer` decides what happens next, and has `commands` reload, roll back or roll out.
- `oracle` hears from the deployer when each command begins and returns, and checks every answer.
- `store` checks that the server's release store keeps nothing that it no longer needs.
"""
