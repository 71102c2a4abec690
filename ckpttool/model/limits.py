"""Bounds on what a file may make us do. Each is far above real use; docs/guarantees.md lists them."""

from __future__ import annotations

from pathlib import Path

from ckpttool.model.errors import UnreadableError

MIB = 1 << 20
GIB = 1 << 30

MAX_NESTING = 200
MAX_HEADER_BYTES = 100_000_000
MAX_TENSORS = 2_000_000
MAX_DIMENSIONS = 64
MAX_KEY_PARTS = 1_000
# Deflate cannot do better than 1032 to 1, so a larger declared size is false.
MAX_DEFLATE_RATIO = 1_100
# A broadcast or sparse tensor is read while it expands to no more than the larger of these.
MAX_EXPANDED_BYTES = GIB
MAX_EXPANSION_RATIO = 1_000
DEFAULT_MAX_MEMORY = 4 * GIB


def over_limit(path: Path | None, what: str, limit: int) -> UnreadableError:
    remedy = "No real checkpoint is known to come near this limit: check where the file came from"
    return UnreadableError(path, "limit_exceeded", f"{what} is over the limit of {limit:,}", remedy)


def require_memory(path: Path, what: str, size: int, max_memory: int) -> None:
    """Guard the encodings that have no ranged reads and must be held whole."""
    if size > max_memory:
        detail = (
            f"{what} must be read whole, which needs at least {size:,} bytes of memory; the limit is {max_memory:,}"
        )
        raise UnreadableError(path, "memory_limit", detail, "Raise --max-memory if this machine has that much")
