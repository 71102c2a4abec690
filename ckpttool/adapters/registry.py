"""Finding the adapters, and the one that reads a path."""

from __future__ import annotations

import importlib
import os
import pkgutil
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from ckpttool.adapters import frameworks
from ckpttool.adapters.base import Adapter, Pointer
from ckpttool.adapters.common.quantized import find_quantized
from ckpttool.adapters.common.strip_marks import with_mark
from ckpttool.adapters.probe import Probe
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import UnreadableError, not_a_checkpoint
from ckpttool.storage.outages import stops_at_outage
from ckpttool.storage.store import store_of

ENTRY_POINT_GROUP = "ckpttool.adapters"
_suffixes: dict[int, tuple[tuple[Adapter, ...], tuple[str, ...]]] = {}


@cache
def all_adapters() -> tuple[Adapter, ...]:
    """Ours and those of other packages, highest priority first."""
    modules = pkgutil.iter_modules(frameworks.__path__)
    names = (f"{module.name}.adapter" if module.ispkg else module.name for module in modules)
    ours = [importlib.import_module(f"{frameworks.__name__}.{name}").ADAPTER for name in names]
    return tuple(sorted([*_plugins(), *ours], key=lambda adapter: -adapter.priority))


def _may_have_plugins() -> bool:
    """A glance at the installed packages, since importing importlib.metadata would be a quarter of `inspect`."""
    for place in sys.path:
        if os.path.isfile(place):  # A zip, which only importlib.metadata can look into.
            return True
        with suppress(OSError):
            for name in os.listdir(place or "."):
                if name.lower().endswith((".dist-info", "egg-info")):
                    with suppress(OSError), open(os.path.join(place, name, "entry_points.txt"), "rb") as file:
                        if ENTRY_POINT_GROUP.encode() in file.read():
                            return True
    return False


def _plugins() -> list[Adapter]:
    if not _may_have_plugins():
        return []
    from importlib.metadata import entry_points

    found = []
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            loaded = entry.load()
        except Exception as error:  # Going on without it would read its checkpoints by the wrong rules.
            detail = f"the adapter {entry.name} ({entry.value}) fails to load: {error!r}"
            raise UnreadableError(None, "plugin_failed", detail, "Repair or uninstall its package") from error
        found.append(loaded() if isinstance(loaded, type) else loaded)
    return found


def adapter_for(probe: Probe) -> Adapter | None:
    """The adapter that claims a path. Every file has one, which says what is wrong if it cannot be read."""
    return next((adapter for adapter in all_adapters() if adapter.claims(probe)), None)


@stops_at_outage
def read_checkpoint(probe: Probe) -> Checkpoint:
    """Read all that can be read. Damage to only a part is left in `Checkpoint.problems`."""
    if probe.checkpoint is None:
        adapter = adapter_for(probe)
        if adapter is None:
            raise not_a_checkpoint(probe.path, "no weights in a known format were found in this folder")
        checkpoint = adapter.read(probe)
        # On a store, looking for a hidden file costs a request, so it is done only where something is amiss.
        is_worth_a_look = store_of(probe.path).can_rename or bool(checkpoint.problems or checkpoint.unfinished)
        checkpoint = with_mark(checkpoint, probe, look_beside=is_worth_a_look)
        probe.checkpoint = replace(checkpoint, adapter=adapter.name, grouping=checkpoint.grouping or find_quantized)
    return probe.checkpoint


def adapter_of(checkpoint: Checkpoint) -> Adapter:
    return next(adapter for adapter in all_adapters() if adapter.name == checkpoint.adapter)


def declared_suffixes() -> tuple[str, ...]:
    """Asked for at every look at a name. A plug-in's adapter need not be hashable, so they are kept by identity."""
    adapters = all_adapters()
    if id(adapters) not in _suffixes:
        _suffixes[id(adapters)] = adapters, tuple(suffix for adapter in adapters for suffix in adapter.suffixes)
    return _suffixes[id(adapters)][1]


def declared_pointers() -> list[Pointer]:
    return list({pointer.file: pointer for adapter in all_adapters() for pointer in adapter.pointers}.values())


def markers_first(files: Iterable[Path]) -> list[Path]:
    """The order in which to delete a folder's files where the folder cannot first be renamed."""
    markers = [marker for adapter in all_adapters() for marker in adapter.markers]

    def rank(file: Path) -> tuple[int, int]:
        ranks = (rank for rank, marker in enumerate(markers) if fnmatchcase(file.name, marker))
        return len(file.parts), next(ranks, len(markers))

    return sorted(files, key=rank)
