"""Ensembles: requests that flow through a graph of other models, by reference."""
