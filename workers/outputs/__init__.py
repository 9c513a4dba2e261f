"""Turns a backend's responses into replies whose tensors are in shared memory.

`writer.OutputWriter` handles each response. It asks `checks` which outputs to send and whether they
match the configuration, and then copies them into one block of the worker's arena. `shoal.testing`
uses the same checks.

A Python model's large outputs skip that copy: `staging` puts them in blocks of their own as soon as
the model makes its response, and the writer only names those blocks.
"""
