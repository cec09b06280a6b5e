"""Reads the computations that TensorFlow Federated (TFF) saved, on the driver and without TFF.

`loading` is the entry point. `evaluation` walks TFF's expression tree and records a program. On
the way, `intrinsics` translates the operators, and `graphs` and `hlo_modules` the leaves.
"""
