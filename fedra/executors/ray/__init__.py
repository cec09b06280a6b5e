"""Runs workers as Ray actors. These modules need the `ray` extra.

Start at `fleet`, with which the driver starts its actors. The code that runs inside an actor is in
`fedra.worker.actor`.
"""
