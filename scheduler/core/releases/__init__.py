"""Decides which release of each model serves, and moves from one release to the next."""
