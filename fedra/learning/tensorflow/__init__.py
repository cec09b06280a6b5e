"""Adapts Keras models and TensorFlow functions for the algorithms, on the driver."""
