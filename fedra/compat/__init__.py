"""Support for code and files from TensorFlow Federated (TFF). All of it runs on the driver.

`tff` offers TFF's own names, and `saved` reads the computations that TFF saved.
"""
