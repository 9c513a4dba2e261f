"""A summary of the models and devices, for systemd's line of status."""

from msgspec import Struct


class Condition(Struct):
    """The names of the models in each state. `StatusReporter.condition` fills it in."""

    draining: bool = False  # Whether the server is shutting down, and serves on for `--drain-secs`.
    ready: list[str] = []
    loading: list[str] = []
    failed: list[str] = []  # The model's latest load failed. An earlier release may still serve.
    # The model is loaded, but one of its versions cannot serve at present.
    unavailable: list[str] = []
    quarantined: list[str] = []  # These are the UUIDs of devices, not names of models.
