"""Reads and rewrites a PyTorch module for the compiler. It runs on the driver."""
