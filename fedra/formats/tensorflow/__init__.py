"""The TensorFlow leaf format: how a graph is extracted, checked, repaired and edited."""
