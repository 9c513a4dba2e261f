"""Moves a worker into its model's own Python environment, which `EXECUTION_ENV_PATH` names.

A worker always starts in the server's Python, and `entering` then does the move:

1. If the environment is an archive, `store` unpacks it, once for all the workers that use it.
   `archive` and `headers` do the extraction, with limits that make an untrusted archive safe.
2. `interpreter` activates the environment, and checks that its Python can run a worker.
3. The worker execs that Python on `bootstrap`, which lets it import Shoal from the server's
   installation, and starts the worker again.

The backends for language models use `store` and `interpreter` for an engine's environment too.
"""
