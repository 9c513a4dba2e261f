"""The `shoal` command. Internal."""
