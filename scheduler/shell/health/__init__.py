"""Tells the outside world how the scheduler is doing, and checks what it depends on.

The core decides what the state is. `systemd_reporter` sends it to systemd, and `agent_port` gives
it to HAProxy's agent check. In the other direction, `periodic_check` tells the core once a second
whether /dev/shm is usable, which the core's readiness takes into account.

All three run on the reactor's loop and not on threads, so a scheduler that hangs also stops looking
healthy.
"""
