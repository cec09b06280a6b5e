"""Runs stages on the backends of this machine, whether it is a driver or a worker."""
