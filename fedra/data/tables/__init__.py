"""Tables of clients' rows, and the reading of them from files.

A table stays on the machine that read it: a worker for held data, and the driver for `ClientData`.
"""
