"""Saves that keep some of their state a level down: which adapters take part, and how the subfolders are read."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from ckpttool.adapters.base import Adapter
from ckpttool.adapters.common.combining import Part, combine
from ckpttool.adapters.common.role_hints import role_named
from ckpttool.adapters.probe import Probe
from ckpttool.adapters.registry import all_adapters
from ckpttool.model.checkpoint import Checkpoint, Finding, Problem
from ckpttool.model.errors import CheckpointError
from ckpttool.model.history import History
from ckpttool.model.tensor import ROLES

MAX_SUBFOLDERS = 16  # A folder with more is a collection of something.


class ShardedFormat(Adapter):
    """A format that trainers save through. Its folder may be a whole save, or a subfolder of one."""

    holds_whole_saves = False  # Each folder has all of the state, so two of them are two saves.

    def history(self, folder: Probe, checkpoints: Sequence[Checkpoint]) -> History | None:
        return host_history(folder, checkpoints)

    def checks_within(self, checkpoint: Checkpoint) -> Iterable[Finding]:
        """The format's checks on a checkpoint that may have it in a subfolder."""
        return ()


class Host(Adapter):
    """A trainer that saves through other formats."""

    def subfolders(self, folder: Probe) -> Mapping[str, Adapter]:
        """The subfolders that hold this folder's own state, each with its adapter. Empty for another's folder."""
        return {}

    def wrote(self, checkpoint: Checkpoint) -> bool:
        """Whether the state that a sharded format read has this trainer's mark."""
        return False

    def with_own_facts(self, checkpoint: Checkpoint) -> Checkpoint:
        """For a checkpoint that it `wrote`: the step, scores and config by its rules."""
        return checkpoint

    def checks(self, checkpoint: Checkpoint) -> Iterable[Finding]:
        for each in _sharded_formats():
            yield from each.checks_within(checkpoint)


def _sharded_formats() -> list[ShardedFormat]:
    return [adapter for adapter in all_adapters() if isinstance(adapter, ShardedFormat)]


def _hosts() -> list[Host]:
    return [adapter for adapter in all_adapters() if isinstance(adapter, Host)]


def _host_of(checkpoint: Checkpoint) -> Host | None:
    return next((host for host in _hosts() if host.wrote(checkpoint)), None)


def with_host_facts(checkpoint: Checkpoint) -> Checkpoint:
    host = _host_of(checkpoint)
    return checkpoint if host is None else host.with_own_facts(checkpoint)


def host_history(folder: Probe, checkpoints: Sequence[Checkpoint]) -> History | None:
    """The logs of the trainer that made the run, if it left its mark."""
    host = next(filter(None, map(_host_of, checkpoints)), None)
    return None if host is None else host.history(folder, checkpoints)


def has_sharded_subfolders(folder: Probe) -> bool:
    """Whether the sharded folders in it are parts of one save, and not the saves of a run."""
    return any(host.subfolders(folder) for host in _hosts())


def sharded_among(folder: Probe, names: Iterable[str]) -> dict[str, Adapter]:
    """Those of these subfolders that are in a sharded format."""
    found: dict[str, Adapter] = {}
    for name in names:
        inner = folder / name
        try:
            adapter = next((each for each in _sharded_formats() if each.claims(inner)), None)
        except CheckpointError:
            adapter = None
        if adapter is not None:
            found[name] = adapter
    return found


def sharded_parts(folder: Probe) -> dict[str, Adapter]:
    """The sharded subfolders, whatever they are called, unless they look like the saves of a run."""
    if len(folder.listing.folders) > MAX_SUBFOLDERS:
        return {}
    found = sharded_among(folder, folder.listing.folders)
    is_whole = {name for name, each in found.items() if isinstance(each, ShardedFormat) and each.holds_whole_saves}
    saves = [name for name in found if name in is_whole or any(map(str.isdigit, name))]
    return {} if len(saves) > 1 else found


def with_subfolders(outer: Checkpoint, folder: Probe, subfolders: Mapping[str, Adapter]) -> Checkpoint:
    """One checkpoint of a folder's own files, which `outer` has, and of these subfolders or files."""
    if not subfolders:
        return outer
    parts, failures = [], []
    for name, adapter in subfolders.items():
        try:
            inner = adapter.read(folder / name)
            parts.append(Part(name, inner, isinstance(adapter, ShardedFormat), _host_of(inner) is not None))
        except CheckpointError as error:
            failures.append(Problem(error, (role,) if (role := role_named(name)) else ROLES))
    return with_host_facts(combine(outer, parts, failures))
