"""The TensorFlow leaf format: how a graph is extracted, checked, repaired and edited.

Only the driver extracts graphs. The rest runs wherever a leaf does.
"""
