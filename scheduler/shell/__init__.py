"""The scheduler's sockets, signals, processes and files: all that the core is kept free of."""
