"""Typed values in memory, on a driver and on a worker.

`value` has the class that executors exchange, `conversion` makes one from a Python value, and
`reading` does the reverse. `columns` is how many values of one type are held, and `packing` is the
flat form in which they are hashed, sent and stored.
"""
