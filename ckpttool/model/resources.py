"""What an operation may use."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ckpttool.model.limits import DEFAULT_MAX_MEMORY

Progress = Callable[[str, int, int], None]


@dataclass(frozen=True, kw_only=True)
class Resources:
    """Threads and memory for an operation, and where to report how far it is."""

    jobs: int | None = None  # Default: the cores that this process may use.
    max_memory: int = DEFAULT_MAX_MEMORY  # Caps the encodings that cannot be streamed.
    progress: Progress | None = None  # Called with what is being done, the bytes done and the bytes in all.
    cluster: str | None = None  # The address of a Dask scheduler, whose workers then take the place of the threads.


DEFAULT_RESOURCES = Resources()
