"""What users write computations with: the decorators, the operators, and saving and loading.

A decorator traces its Python function once, on the driver, and records a typed program. Workers
only ever receive that program, never the Python code.
"""
