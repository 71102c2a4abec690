"""Orbax's checkpoints, and the runs of its `CheckpointManager`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from ckpttool.adapters.base import Adapter, Save
from ckpttool.adapters.draft import Draft
from ckpttool.adapters.frameworks.orbax import layout
from ckpttool.adapters.frameworks.orbax.layout import CHECKPOINT_METADATA, COMMITTED
from ckpttool.adapters.probe import Probe
from ckpttool.model.checkpoint import Checkpoint, Finding
from ckpttool.model.errors import CheckpointError


class Orbax(Adapter):
    name = "orbax"
    priority = 4  # Before those that take a folder for its numbered name.
    markers = (COMMITTED, CHECKPOINT_METADATA, layout.TREE_METADATA, layout.MANIFEST)

    def claims(self, probe: Probe) -> bool:
        return probe.is_folder and layout.is_checkpoint(probe)

    def read(self, probe: Probe) -> Checkpoint:
        from ckpttool.adapters.frameworks.orbax.items import read_folder

        draft = Draft(probe, self.name)
        read_folder(draft)
        checkpoint = draft.finish()
        if checkpoint.step is not None or (numbered := layout.numbered(probe)) is None:
            return checkpoint
        return replace(checkpoint, step=numbered[1], named_counters=checkpoint.named_counters | {"step"})

    def saves(self, folder: Probe) -> Iterable[Save]:
        found = list(_numbered_saves(folder))
        last_commit = max((save.step or 0 for save, probe in found if COMMITTED in probe.files), default=None)
        for save, probe in found:
            is_later = last_commit is not None and (save.step or 0) > last_commit
            if layout.TEMPORARY.search(probe.name):
                yield replace(save, unfinished="it still has the temporary name that Orbax uses while saving")
            elif is_later and not {COMMITTED, CHECKPOINT_METADATA} & probe.files:
                yield replace(save, unfinished=f"it has no {COMMITTED}, which is written last")
            else:
                yield save

    def checks(self, checkpoint: Checkpoint) -> Iterable[Finding]:
        if not checkpoint.problems:
            message = "every chunk is accounted for, and lies inside its file; most values have no checksum"
            yield Finding("chunk_coverage", "pass", message)


def _numbered_saves(folder: Probe) -> Iterator[tuple[Save, Probe]]:
    for name in folder.listing.folders:
        is_temporary = layout.TEMPORARY.search(name) is not None
        if is_temporary or name[-1].isdigit():
            with suppress(CheckpointError):  # The walk says why it cannot be listed.
                probe = folder / name
                numbered = layout.numbered(probe) if is_temporary or layout.is_checkpoint(probe) else None
                if numbered is not None:
                    yield Save(probe.path, numbered[0], step=numbered[1]), probe
                elif is_temporary:
                    yield Save(probe.path, name), probe


ADAPTER = Orbax()
