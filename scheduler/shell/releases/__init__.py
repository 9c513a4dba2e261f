"""Performs the core's effects on the repository and the release store, which all block on a disk.

A load takes two round trips. For a `Scan` effect, `scanner` reads the repository on a thread, and
the core gets a `Scanned` event. Each model that has changed comes as a *draft*: a `ModelSource`
whose paths still lead into the repository. For a `TakeSnapshot` effect, `store_runner` has the
store (`shoal.scheduler.store`) copy a draft's files, and the core gets `SnapshotReady` with a
source that workers can run.

`store_runner` also opens stored releases for rollbacks, saves the history, removes what the core no
longer retains, and runs the periodic write-back. Every result returns to the loop through it, so
that it knows which working folders the core has been told of.
"""
