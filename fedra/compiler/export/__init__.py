"""Compiles a model to a file for a target, and checks that file. It runs on the driver."""
