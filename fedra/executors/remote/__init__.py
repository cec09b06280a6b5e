"""The driver's end of its sessions with workers, and the transport code that both ends share.

Start at `executor`, which passes requests to one worker over a `session`. A `link` carries the
session's messages. The worker's end is in `fedra.worker.service`.
"""
