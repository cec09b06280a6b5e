"""Finds how much memory this process may use, on a driver or a worker."""

import functools
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")


@functools.cache
def memory_limit() -> int:
    """The machine's memory in bytes, or less if a container or `ulimit` allows less."""
    limits = [psutil.virtual_memory().total, *_cgroup_limits()]
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(address_space)
    return min(limits)


def _cgroup_limits() -> Iterator[int]:
    """The limits of this process's control group and of those above it, in version 1 or 2."""
    memberships = Path("/proc/self/cgroup")
    if not memberships.exists():
        return
    for line in memberships.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            file = _CGROUPS / controllers / folder / name
            if file.is_file() and (limit := file.read_text().strip()).isdecimal():
                yield int(limit)
