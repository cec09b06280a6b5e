"""Rewrites a client stage into a quicker one with the same results, on a driver or a worker.

In the new stage, a group of clients takes each step together, large matrices are kept as factors,
or both. It is never stored or sent. These modules know no framework:

- `opened` is the form in which a backend shows the ops inside a leaf.
- `factors` is the algebra of matrices that are kept as factors.
- `tracing` turns steps into one graph, and uses that algebra where it can.
- `weights` follows one matrix around a loop, and `sums` into the aggregates.
- `planning` makes one of the `plans`, with a `machine` that traces the whole stage. `looping` cuts
  the graph at its loops, or `unrolling` writes them out. `rewriting` makes a stage of the pieces.
- `schedule` chooses which clients go together.
"""
