"""`shoal status` and `shoal top`, which show what a running server is doing.

The scheduler's status reply has only counters, so a rate needs two replies. `command` asks twice, a
moment apart, and `top` keeps asking and remembers the last ten seconds. Both give a pair of replies
to `figures`, which computes a `ServerStatus`. That is printed as JSON, or laid out by `view`.
"""
