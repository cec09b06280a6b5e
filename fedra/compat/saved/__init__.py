"""Reads the computations that TensorFlow Federated (TFF) saved, without TFF."""
