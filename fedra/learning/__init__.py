"""Federated learning and analytics, built from the public operators."""
