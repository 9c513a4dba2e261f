"""Shared memory, and the messages that refer to it. Internal."""
