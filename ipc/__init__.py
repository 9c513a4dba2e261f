"""How Shoal's processes talk to each other, and how they share tensors. Internal.

Every conversation has the scheduler at one end. The process at the other end is a *peer*: a
frontend, a worker, the GPU monitor, or a command such as `shoal status`.

1. A child of the scheduler starts with its settings and its socket (`lifeline`). Any other peer
   finds the scheduler's socket in the runtime folder (`runtime`).
2. On that Unix socket (`memory_socket`) the scheduler sends the protocol's version and a pair of
   pipes. After that the socket carries only calls for segments of shared memory.
3. The pipes (`channel`) carry everything else, as frames of `messages`. The status and the counters
   inside some of those messages are defined in `reports`.
4. Tensors never go through the pipes. Their writer puts them in shared memory (`shm`), and
   messages carry references to them. `credit` keeps a stream's writer from outrunning its reader.

Two modules are agreements about files, which the scheduler and its workers must both follow:
`environment_folder` and `sibling_links`.
"""
