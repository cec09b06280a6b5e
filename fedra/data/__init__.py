"""Clients' data and state: where rows come from, and the views that select and prepare them.

The driver describes a view, and the machine that has the rows applies it. That is the driver itself
for `ClientData`, and each worker for held data.
"""
