"""Inference requests and replies in the HTTP form of the KServe protocol."""
