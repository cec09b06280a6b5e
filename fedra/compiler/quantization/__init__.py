"""Rounds a model's weights and activations to integers. It runs on the driver."""
