"""Reads and rewrites a TensorFlow model for the compiler. It runs on the driver."""
