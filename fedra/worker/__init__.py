"""The code that runs on a worker: it serves drivers, under the site's policy.

Start at `worker`. `serving` connects it to drivers, and `service` answers one driver's session.
`guard` enforces the `policy`, and `audit` records what it lets out or refuses. `site_device` runs
stages on the site's data, and `state_store` keeps its clients' state.
"""
