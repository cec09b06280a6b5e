"""Runs engines in child processes of a driver or a worker, so that a crash ends only the child.

`engines` and `children` run in the parent. `server` and the `*_engine` files run in the child.
"""
