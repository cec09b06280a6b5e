"""Ways to bring along what was written for, or saved by, TensorFlow Federated."""
