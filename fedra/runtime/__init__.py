"""Runtimes, with which the driver runs calls: in its own process, on workers or on Ray.

`runtime` has the `Runtime` class, and `stacks` and `cluster` build the stack of executors for each
kind of runtime. `background` is the event loop on which they all work.
"""
