"""Rounds a model's weights and tensors to integers."""
