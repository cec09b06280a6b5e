"""Site functions: the built-in requests that a driver makes of a worker's data and state.

The driver builds one, and the worker runs it. `base` has the class that they all derive from.
"""
