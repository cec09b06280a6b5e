"""Runs IREE modules, in a child process that shares its parent's modules."""

from fedra.backends.iree.runner import Runner

load = Runner
