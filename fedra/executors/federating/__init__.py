"""Runs a plan across the server and the workers. All of this runs on the driver.

Start at `executor`. `fleet` is the list of workers, `placement` assigns clients to them, and
`plan_run` runs a plan's stages in order.
"""
