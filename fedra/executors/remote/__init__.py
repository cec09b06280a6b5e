"""Executors across a network: the driver's end, the worker's end, and the stream between."""
