"""The scheduler's decisions.

Nothing here has a clock, a descriptor, a pid, a file or a random number. Events and the time go
in and effects come out, so a run can be replayed exactly.
"""
