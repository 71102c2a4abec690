"""The symbolic links under a folder and beside it, which protect what they point to."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ckpttool.runs.walk import INSTALLED_CODE
from ckpttool.storage.removal import TRASH_MARK
from ckpttool.storage.store import store_of

_MAX_HOPS = 40
_NEVER_LINKS = {".git", ".cache", ".conda", ".local", ".npm", ".pyenv", ".tox", ".vscode-server"}


class Link(NamedTuple):
    path: Path
    target: Path  # Its target, or a link on the way there.


def links_around(root: Path) -> list[Link]:
    """As real paths. Hidden folders and experiment trackers' are searched too, though they hold no runs."""
    if not store_of(root).has_links:
        return []
    beside = _entries(root / "..")
    found = [*_links_under(root), *(Path(each) for each in beside if each.is_symlink())]
    found += [link for each in beside if _may_link_to_saves(each) for link in _links_under(Path(each))]
    return [hop for link in dict.fromkeys(map(_real_place, found)) for hop in _hops(link)]


def _may_link_to_saves(entry: os.DirEntry[str]) -> bool:
    """A tracker's folder or a hidden one, but not those that are large and only hold code or downloads."""
    is_named = entry.name == "wandb" or (entry.name.startswith(".") and entry.name not in _NEVER_LINKS)
    return is_named and entry.is_dir(follow_symlinks=False) and not os.path.exists(Path(entry, "pyvenv.cfg"))


def links_into(runs: Sequence[Path], links: Sequence[Link]) -> dict[Path, list[Link]]:
    """By run, with the paths that lie in it spelt as its entries' are."""
    into: dict[Path, list[Link]] = {}
    for link in links:
        for place in (link.target, *link.target.parents):
            into.setdefault(place, []).append(link)
    return {run: _as_listed(run, into.get(run.resolve(), [])) if links else [] for run in runs}


def _as_listed(run: Path, links: Sequence[Link]) -> list[Link]:
    real = run.resolve()
    return [Link(*(run / p.relative_to(real) if p.is_relative_to(real) else p for p in link)) for link in links]


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    """Without plain files, of which a data set has millions, but for the mark of a trash."""
    with suppress(OSError), os.scandir(folder) as entries:
        return [each for each in entries if each.name == TRASH_MARK or not each.is_file(follow_symlinks=False)]
    return []


def _links_under(root: Path) -> Iterator[Path]:
    pending = [root]
    while pending:
        entries = _entries(pending.pop())
        if all(each.name != TRASH_MARK for each in entries):
            yield from (Path(each) for each in entries if each.is_symlink())
            pending += [Path(e) for e in entries if e.is_dir(follow_symlinks=False) and e.name not in INSTALLED_CODE]


def _hops(link: Path) -> Iterator[Link]:
    place = link
    for _ in range(_MAX_HOPS):
        try:
            place = _real_place(place.parent / os.readlink(place))
        except OSError:  # It is no link, and so the end.
            return
        yield Link(link, place)


def _real_place(path: Path) -> Path:
    """Where a name lies, without following it if it is itself a link."""
    return path.resolve() if path.name in ("", "..") else Path(os.path.realpath(path.parent), path.name)
