"""Array code that belongs to no framework, and that every fusing backend can run.

The driver runs a function that is written against the Python array API standard on `array.Array`
placeholders, with the functions in `namespace`. That records a `graph.Graph` of a few `primitives`.
A backend, on a driver or a worker, needs only a table from those primitives to its own ops.
"""
