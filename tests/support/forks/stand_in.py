"""`stand_in.py SOCKET ARGUMENTS` has the server fork `python ARGUMENTS`, and ends as that does.

It passes on SIGHUP, SIGINT and SIGTERM. If it is killed, so is the fork.
"""

import contextlib
import json
import os
import signal
import socket
import sys


def inherited_descriptors():
    for number in map(int, os.listdir("/dev/fd")):  # noqa: PTH208 - pathlib is slow to import
        with contextlib.suppress(OSError):  # The listing's own one is closed by now.
            if os.get_inheritable(number):
                yield number


def main(address, *arguments):
    descriptors = list(inherited_descriptors())
    request = [arguments, os.getcwd(), dict(os.environ), descriptors]  # noqa: PTH109
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"\0"], descriptors)
        server.sendall(json.dumps(request).encode() + b"\n")
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: server.sendall(b"%d\n" % number))
        status = int(server.recv(16))
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
