"""The scheduler process: a core that decides, inside a shell that does. Internal."""
