"""One module for each system, which runs in that system's own environment.

Each has `train(workload, stopwatch)`, which gives the final weights. Some also have
`small_calls()`, which gives a scalar call and a clipped mean, as functions to time.
"""
