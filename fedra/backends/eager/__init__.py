"""Runs whole stages with a library that executes one op at a time, on a driver or a worker.

NumPy and PyTorch are such libraries. Each has an `engine.Engine`. The `machine` writes a stage's
steps onto a `tape` of that engine's ops, and `fusion` plays the tape for each client, or for each
group of them.
"""
