"""Unmodified tritonclient against Shoal, or against Triton for comparison.

This folder is a package so that its modules share one server, which stops after the last of them.
"""
