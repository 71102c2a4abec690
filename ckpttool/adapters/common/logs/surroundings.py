"""The places for logs in the folder above a run, sorted by whose they may be. Only names are looked at."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from ckpttool.adapters.common.logs.folder_names import is_generated, label_of, says_checkpoints
from ckpttool.adapters.common.logs.places import Place, Search, holds_saves
from ckpttool.adapters.common.vocabulary import without_digits
from ckpttool.adapters.probe import Probe
from ckpttool.model.errors import CheckpointError

Label = tuple[str, ...]
_LARGE_SWEEP = 32


class Surroundings:
    def __init__(self, search: Search, places: Sequence[Place], is_shared: bool) -> None:
        self.is_shared = is_shared  # Other runs lie here too.
        self.labelled = [place for place in places if _is_labelled(place)]
        self.unlabelled = [place for place in places if not _is_labelled(place)]
        self._search, self._named, self._unvisited = search, _by_label(places), _by_label(search.unvisited)

    def named(self, label: Label) -> list[Place]:
        """Those that are named after a run, also where the search had to stop before it came to them."""
        beyond = (each for place in self._unvisited.get(label, ()) for each in self._search.afresh_from(place))
        return [*self._named.get(label, ()), *beyond]


def surroundings_of(run: Probe, home: Probe, way: Sequence[str], skips: Callable[[str], bool]) -> Surroundings:
    """`way` leads from `home` to the run. The runs of a large sweep would all find the same, so only one searches."""
    search = Search({home.path / "/".join(way)}, skips, enters_any=says_checkpoints(way[0]))
    of_sweeps, key = run.parent.once(_of_sweeps), (home.path, search.enters_any, skips)
    if key in of_sweeps:
        return of_sweeps[key]
    places = search.places(home)
    is_shared = not places or bool(search.other_runs) or search.is_cut_short or _has_neighbours(run, home, search)
    found = Surroundings(search, places, is_shared)
    with suppress(CheckpointError):
        if is_shared and len(run.parent.listing.folders) > _LARGE_SWEEP:
            of_sweeps[key] = found
    return found


def _of_sweeps(parent: Probe) -> dict[object, Surroundings]:
    """Filled in by the first of a folder's runs that searches."""
    return {}


def _has_neighbours(run: Probe, home: Probe, search: Search) -> bool:
    """Whether the folder above has saves of its own, or experiments beside what may itself be one."""
    if holds_saves(home, at_least=2 if search.enters_any else 1):  # One may be a copy, as `last.pt` is.
        return True
    if search.enters_any:  # The search passes over a folder with many subfolders, as `checkpoints/` of a sweep has.
        return home is not run.parent and _has_a_sibling_run(run, search.skips)
    shape = without_digits(run.name)
    is_one_of_many = sum(without_digits(name) == shape for name in home.listing.folders) > 1
    return is_one_of_many or Search(search.own, search.skips).meets_a_run(home)


def _has_a_sibling_run(run: Probe, skips: Callable[[str], bool]) -> bool:
    search = Search({run.parent.path / run.name}, skips)
    search.places(run.parent)
    return bool(search.other_runs)


def labels_in(name: str) -> set[Label]:
    """Those of the runs that a log of this name is named after. A comment may follow a date."""
    label = label_of(name)
    comments = (label[at:] for at, word in enumerate(label) if not word[0].isdigit()) if is_generated(name) else ()
    return {label, *comments} - {()}


def _by_label(places: Iterable[Place]) -> dict[Label, list[Place]]:
    found: dict[Label, list[Place]] = {}
    for place in places:
        for label in {label for part in place.parts for label in labels_in(part)}:
            found.setdefault(label, []).append(place)
    return found


def _is_labelled(place: Place) -> bool:
    """Whether it is in a folder that a person named after some experiment, as `logs_gpt2/` is and `logs/` is not."""
    return any(label_of(name) and not is_generated(name) for name in place.parts[:1])
