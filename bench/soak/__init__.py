"""Ten minutes of checksummed traffic, kills and reloads. Run it with `make soak`."""
