"""A `models--org--name` folder of the Hub's cache, which stands for the snapshot that a loader would take."""

from __future__ import annotations

from ckpttool.adapters.probe import Probe
from ckpttool.containers.text.files import read_text


def current_snapshot(folder: Probe) -> Probe | None:
    """The one that `main` points to, or else the only one."""
    if not folder.name.startswith("models--") or "snapshots" not in folder.listing.folders:
        return None
    snapshots, refs = folder / "snapshots", folder / "refs"
    names = list(snapshots.listing.folders)
    if len(names) > 1 and "refs" in folder.listing.folders and "main" in refs.files:
        main = read_text(refs.path / "main").strip()
        names = [name for name in names if name == main]
    return snapshots / names[0] if len(names) == 1 else None
