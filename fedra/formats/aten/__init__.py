"""The format of PyTorch leaves, which a driver writes and a worker checks without PyTorch."""
