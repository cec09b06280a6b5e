"""Buffered asynchronous training, which `fit` runs on the driver in place of its rounds."""
