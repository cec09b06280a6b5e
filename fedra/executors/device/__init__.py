"""Runs stages on the backends of this machine, whether it is a driver or a worker.

`executor` is the entry point. `cohorts` cuts the clients into shards, `routing` chooses backends,
`compilation` keeps what they compile, and `stage_runs` runs one shard or one server stage.
"""
