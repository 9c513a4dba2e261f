"""The scheduler process, which queues and batches requests and supervises the workers. Internal.

It has three parts:

- `core/` makes every decision. It is given events and the time, and returns effects. It does no I/O
  and has no clock, so tests can replay any run of it.
- `shell/` does the I/O. It turns messages, signals and process exits into events for the core, and
  performs the effects: sending a message, starting a worker, scanning the repository.
- `store/` keeps the private copies of models' files that workers run from. Its calls block on the
  disk, so the shell makes them on threads, and gives the results to the core as events.

`shell.shell.run_scheduler` is the entry point.
"""
