"""Runs IREE modules, in a child process that shares its parent's modules."""

from fedra.backends.edge.iree.runner import Runner

load = Runner
