"""Executors inside Ray actors. These modules need the `ray` extra."""
