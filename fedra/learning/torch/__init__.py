"""Adapts PyTorch modules and optimizers for the algorithms, on the driver."""
