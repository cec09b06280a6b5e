"""Aggregators: ways to combine the clients' values, which nest."""
