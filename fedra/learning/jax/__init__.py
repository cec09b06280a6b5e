"""Adapts JAX functions and Optax optimizers for the algorithms, on the driver."""
