"""Cuts a program at its communication points, into server stages and client stages.

The driver and each worker plan for themselves, and refer to a stage by its index. So the stages of
a stored program are part of the protocol, and must not change.

`lowering` turns a program into a flat list of nodes, which `steps` and `exchanges` define. `plans`
schedules the nodes into the stages that `stages` defines.
"""
