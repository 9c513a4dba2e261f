"""The scheduler's I/O: the sockets, signals, processes and files that the core never touches.

`shell.run_scheduler` builds the core's limits from the settings (`core_config`), locks the
`runtime_folder`, opens the release store, and then repeats two steps on one thread:

1. The `reactor` waits for a descriptor, a timer or a signal, and calls its handler. Most handlers
   are in `peers`, which reads messages from frontends, workers and operators' commands, and gives
   each to the core as an event.
2. The core returns the effects that it has decided on, and `shell` performs them.

So a request takes two turns of the loop. In the first, a frontend's message arrives and the core
has a batch sent to a worker. In the second, the worker's reply arrives and is sent to the frontend.

Every effect other than sending goes to one of the subpackages:

- `processes/` starts and reaps workers and Gunicorn, and copies their output to the log.
- `releases/` scans the repository and drives the release store, on threads.
- `health/` reports to systemd and HAProxy, and checks what the scheduler depends on.

At the end of start-up, `collector` tunes Python's garbage collector.

Nothing on the loop may block. An effect never calls back into the core directly: its result is
posted to the reactor, and becomes an event in a later turn.
"""
