"""Finds the model with the longest backlog, whose requests are evicted at the connection limit."""

from collections import Counter
from collections.abc import Iterable
from typing import Final

TOO_MANY_CONNECTIONS: Final = "too many connections (--http-max-connections)"


def most_backlogged(models: Iterable[str]) -> tuple[str, int] | None:
    """Given the model that each request waits for, return the most frequent and its count.

    Returns None unless some model has several requests, since one alone is no backlog.
    """
    for model, count in Counter(models).most_common(1):
        if count > 1:
            return model, count
    return None
