"""Gunicorn, as `shoal serve` starts it."""

from shoal.ipc.lifeline import inherit

if __name__ == "__main__":
    inheritance = inherit()

    from shoal.frontend.server import run_frontends  # Slow, so only once the lifeline is armed.

    run_frontends(inheritance.settings, inheritance.sockets.values())
