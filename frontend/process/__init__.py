"""Starts the frontend processes, and replaces any that die or stall.

`server.run_frontends` configures Gunicorn and becomes its arbiter, the parent process that forks
the frontends. `arbiter` makes it kill a frontend whose heartbeat has stopped.

The arbiter has a heartbeat too. Under `shoal serve`, the scheduler watches it. Under
`shoal frontend`, systemd's watchdog does, or `supervisor` if there is no systemd.
"""
