"""Decides how many workers a model has, and which GPUs, MIG slices and CPU cores each one gets.

This takes two steps, because a scan does not know the machine's devices:

1. During the scan, `requests` reads each `instance_group` into a `PlacementRequest`, and
   `instances` lists the instances that the groups ask for, still without devices.
2. Before the model loads, the scheduler calls `assign.place` with the devices that exist and the
   other models' placements. That gives the final instances.
"""
