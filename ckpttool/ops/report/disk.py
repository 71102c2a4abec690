"""What a run's bytes are spent on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from ckpttool.model.errors import CheckpointError
from ckpttool.model.resources import Resources
from ckpttool.model.run import Entry
from ckpttool.model.tensor import ROLES
from ckpttool.ops.inspect import inspect

_REST = "not tensors"
_UNREADABLE = "unreadable"


def disk_use(entries: Iterable[Entry], resources: Resources) -> dict[str, int]:
    """Bytes by role. They add up to the size of the files, with linked ones counted once."""
    totals: Counter[str] = Counter()
    seen: set[tuple[int, int]] = set()
    for entry in sorted(entries, key=lambda each: each.copy_of is not None):
        sizes = {stamp.inode: stamp.size for stamp in entry.stamps if stamp.inode not in seen}
        seen.update(sizes)
        size = sum(sizes.values())
        try:
            roles = inspect(entry.path, resources=resources).bytes_by_role
        except CheckpointError:
            totals[_UNREADABLE] += size
            continue
        # A compressed file or a link is smaller than its tensors, which then share it in proportion.
        whole = max(sum(roles.values()), size, 1)
        shares = {str(role): count * size // whole for role, count in roles.items()}
        totals.update(shares)
        totals[_UNREADABLE if entry.error else _REST] += size - sum(shares.values())
    return {name: totals[name] for name in (*ROLES, _REST, _UNREADABLE) if totals[name]}
