"""What is inside a leaf: its op graph, and the effects that follow from it."""
