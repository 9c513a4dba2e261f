"""Runs an engine as a child process of the worker.

At load, `program` finds the engine's executable and builds its environment, and `scratch` makes a
private folder for its socket. `supervisor` starts it, waits until it is healthy, and from then on
has the worker replaced if the engine exits or stops answering. `log` passes its output on to the
server's log. Health checks and requests both reach it through `connection`.
"""
