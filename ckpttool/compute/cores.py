"""How many cores this process may really use."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath


def usable_cores() -> int:
    """A container often sees every core of its host, and is given the time of a few."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(visible, quota_cores() or visible)


@cache
def quota_cores(root: Path = Path("/")) -> int | None:
    """The tightest limit of Linux's control groups, in either version, rounded up to whole cores."""
    limits = []
    for group in _own_groups(root):
        for names in (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")):
            with suppress(OSError, ValueError):  # No such controller, or "max".
                quota, period = (int(word) for name in names for word in (group / name).read_bytes().split())
                if quota > 0 and period > 0:
                    limits.append(math.ceil(quota / period))
    return min(limits, default=None)


def _own_groups(root: Path) -> Iterator[Path]:
    """With those above them: inside a container, only the top of the path is there."""
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                group = PurePosixPath(path.lstrip("/"))
                yield from (root / "sys/fs/cgroup" / controllers / each for each in (group, *group.parents))
