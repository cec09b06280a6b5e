"""Runs a plan across the server and the workers. All of this runs at the driver."""
