"""The store's own folder: where it is, how it is laid out, and what is kept in it.

At start, `location` chooses a folder and locks it as a `layout.StoreFolder`. `objects` then indexes
the stored files and enforces the budget, and `history` reads the record of what has served. In the
background, `stale` removes the stores that other servers have long stopped using.

Nothing here reads the repository.
"""
