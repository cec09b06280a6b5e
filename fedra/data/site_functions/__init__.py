"""The built-in functions that a driver asks a worker to run on its own data and state."""
