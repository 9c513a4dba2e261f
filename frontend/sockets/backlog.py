"""Which requests make way when a frontend has no connection left for a new client."""

from collections import Counter
from collections.abc import Iterable


def most_backlogged(models: Iterable[str]) -> tuple[str, int] | None:
    """Of the models that connections wait for, the most frequent and its count.

    None unless some model has several, since one request alone is no backlog.
    """
    for model, count in Counter(models).most_common(1):
        if count > 1:
            return model, count
    return None
