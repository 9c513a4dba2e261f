"""The log that all of the server's processes write to.

Code logs through Python's `logging` as usual. Each process calls `logs.start_logging` once, which
installs one handler. A record then passes through these modules:

1. `flood_limits` drops it if the same source or traceback has been logged too often.
2. `logs` checks that its level is switched on, and adds the model and request that it is about.
3. `records` encodes it as text or JSON, escaped so that no client can forge a record.
4. `sink` writes it to the file, pipe or journal, and drops it if the destination is stuck.

`settings` holds the switches that the logging API can change while the server runs.
"""
