"""Measures a model's tensors on the clients' data, and chooses their ranges on the driver."""
