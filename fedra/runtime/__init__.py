"""Runtimes, which stack executors and run calls on them, and the worker at the other end."""
