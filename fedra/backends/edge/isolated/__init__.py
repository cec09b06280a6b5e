"""Runs engines in child processes, so that one that aborts takes nothing else down."""
