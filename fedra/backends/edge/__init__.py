"""The backends for phones and other small devices, which run on a driver or a worker.

`capabilities` has the tables of the ops that each engine supports, and `isolated` runs an engine in
a child process.
"""
