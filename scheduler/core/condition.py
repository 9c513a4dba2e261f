"""A summary of the models and devices, for systemd's line of status."""

from msgspec import Struct


class Condition(Struct):
    """Each list has names of models, except the last."""

    draining: bool = False
    ready: list[str] = []
    loading: list[str] = []
    failed: list[str] = []  # Its last load did, though an earlier one may serve on.
    troubled: list[str] = []
    quarantined: list[str] = []
