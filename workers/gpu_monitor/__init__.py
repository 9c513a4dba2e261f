"""The GPU monitor: a process that reads NVML, whose calls may hang, so that no other has to."""
