"""Among names that differ only in their numbers: which numbers count saves, and which tell series apart."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import Literal

from ckpttool.adapters.common.filenames import (
    Meaning,
    may_precede_a_score,
    names_length,
    numbers_in,
    with_numbers,
    without_temporary_ending,
)
from ckpttool.adapters.common.vocabulary import words
from ckpttool.model.run import Naming
from ckpttool.runs.examine import Candidate

_Unit = Literal["step", "epoch", "count"]
_UNITS: tuple[_Unit, ...] = ("step", "epoch", "count")
_AXES: tuple[_Unit, ...] = ("step", "epoch")


def alike_names(candidates: Sequence[Candidate]) -> list[Alike]:
    groups: dict[str, list[Candidate]] = {}
    for each in candidates:
        name = without_temporary_ending(each.name)
        shape = with_numbers(name, {number: f"\0{number.meaning}" for number in numbers_in(name)})
        groups.setdefault(shape, []).append(each)
    return [Alike(members) for members in groups.values()]


def _name(candidate: Candidate) -> str:
    return without_temporary_ending(candidate.name)


class Alike:
    """Candidates whose names have numbers in the same places. A place is the index of a number in each name."""

    def __init__(self, members: Sequence[Candidate]) -> None:
        self.members = members
        self._example = _name(members[0])
        self._meanings: list[Meaning] = [number.meaning for number in numbers_in(self._example)]
        self._rows = {each.entry.path: [number.value for number in numbers_in(_name(each))] for each in members}

    def naming_of(self, member: Candidate) -> Naming | None:
        """None if no number counts saves."""
        if not self._counters:
            return None
        row = self._rows[member.entry.path]
        step, epoch, count = (row[self._counters[unit]] if unit in self._counters else None for unit in _UNITS)
        texts = dict.fromkeys(self._free, "*") | {place: f"{{{unit}}}" for unit, place in self._counters.items()}
        if (place := self._counters.get("count")) is not None:
            texts[place] = "*" if len(self._counters) > 1 else "{date}" if self._meanings[place] == "date" else "{step}"
        return Naming(self._basis, step, epoch, count, self._written(_name(member), texts))

    def series_of(self, member: Candidate) -> str:
        return self._written(_name(member), dict.fromkeys([*self._counters.values(), *self._free], "N"))

    @property
    def title(self) -> str:
        return self._written(self._example, dict.fromkeys(self._varying, "N"))

    @property
    def is_labelled(self) -> bool:
        return any(self._meanings[place] == "label" for place in self._varying)

    @property
    def guessed_pattern(self) -> str:
        """What would make them one series. Of `name_3_1500.pth`, the larger number is taken for the step."""
        varying = self._varying
        texts = dict.fromkeys(varying, "*")
        said = [place for place in varying if self._meanings[place] in _AXES]
        if said:
            return self._written(self._example, texts | {place: f"{{{self._meanings[place]}}}" for place in said})
        if dates := [place for place in varying if self._meanings[place] == "date"]:
            return self._written(self._example, texts | {dates[0]: "{date}"})
        whole = [place for place in varying if all(float(number).is_integer() for number in self._column(place))]
        if not whole:  # Decimals are scores or settings, and put nothing in order.
            return ""
        largest_first = sorted(whole, key=lambda place: -max(self._column(place)))
        return self._written(self._example, texts | dict(zip(largest_first, ("{step}", "{epoch}"), strict=False)))

    def _written(self, name: str, texts: dict[int, str]) -> str:
        numbers = numbers_in(name)
        return with_numbers(name, {numbers[place]: text for place, text in texts.items()})

    def _column(self, place: int) -> list[float]:
        return [row[place] for row in self._rows.values()]

    def _places(self, *meanings: Meaning) -> list[int]:
        return [place for place, meaning in enumerate(self._meanings) if meaning in meanings]

    @cached_property
    def _basis(self) -> Literal["unit", "hint", "none"]:
        said = {self._meanings[place] for place in self._counters.values()}
        is_customary = any(self._is_customary(place, unit) for unit, place in self._counters.items())
        return "unit" if said & {*_AXES} else "hint" if "count" in said or is_customary else "none"

    @cached_property
    def _varying(self) -> list[int]:
        return [place for place in range(len(self._meanings)) if len(set(self._column(place))) > 1]

    @cached_property
    def _counters(self) -> dict[_Unit, int]:
        """The name's own word says which number counts, or else the contents do."""
        is_a_shard = "-of-" in self._example and not any(each.entry.companions for each in self.members)
        if is_a_shard or names_length(self._example, self.members[0].entry.is_folder):
            return {}
        found = self._steps_and_epochs()
        counts = [place for place in self._places("count") if place not in found.values() and self._counts(place)]
        if not found:
            counts += [p for p in self._places("integer", "date")[::-1] if p in self._varying and self._rises(p)]
            # A dated folder that can be resumed from is a save. A dated file is as often a release.
            counts += self._places("date") * all(
                each.entry.is_folder and each.entry.was_resumable for each in self.members
            )
        else:  # The 2 of `checkpoint_2_900.pt` is an epoch if it follows a recorded step, and else may be a fold.
            is_recorded = "step" in found and self._is_recorded(found["step"], "step")
            counts = [place for place in counts if is_recorded and self._never_falls(place, found["step"])]
        return {**found, "count": counts[0]} if counts else found

    def _steps_and_epochs(self) -> dict[_Unit, int]:
        found = {axis: place for axis in _AXES for place in self._places(axis) if self._counts(place, axis)}
        for axis in _AXES:
            for place in self._places("count", "integer")[::-1]:
                if axis not in found and place not in found.values() and self._shows(place, axis, is_only=not found):
                    found[axis] = place
        return found

    def _recorded(self, place: int, axis: str) -> list[tuple[float, float | None]]:
        whole = [each.entry for each in self.members if each.summary is not None and each.entry.status == "complete"]
        # The counter may be in a companion, which an unfinished save lacks.
        readable = [entry for entry in whole if entry.companions] or whole
        return [(self._rows[entry.path][place], getattr(entry.contents, axis)) for entry in readable]

    def _is_recorded(self, place: int, axis: _Unit, offset: int = 0) -> bool:
        pairs = self._recorded(place, axis)
        return bool(pairs) and all(inside == number + offset for number, inside in pairs)

    def _shows(self, place: int, axis: _Unit, is_only: bool) -> bool:
        """Scripts often name a save one above or below the counter that they put in it."""
        may_be_off = is_only and place in self._varying and len(self._recorded(place, axis)) > 1
        is_recorded = any(self._is_recorded(place, axis, offset) for offset in ((0, 1, -1) if may_be_off else (0,)))
        return is_recorded or self._is_customary(place, axis)

    def _is_customary(self, place: int, axis: _Unit) -> bool:
        """Whether the adapter of the framework that wrote them takes this bare number for the counter."""
        readable = [each for each in self.members if each.summary is not None]
        is_bare = bool(readable) and self._meanings[place] == "integer"
        return is_bare and all(
            each.summary
            and axis in each.summary.named_counters
            and getattr(each.entry, axis) == self._rows[each.entry.path][place]
            for each in readable
        )

    def _counts(self, place: int, axis: _Unit = "epoch") -> bool:
        """The 0.91 of `checkpoint_0.91.pt` is likelier a loss than a count."""
        return not any(number * 4 % 1 for number in self._column(place)) or self._is_recorded(place, axis)

    def _rises(self, place: int) -> bool:
        """Whether a recorded counter rises whenever this number does."""
        for axis in (*_AXES, "updates"):
            pairs = self._recorded(place, axis)
            known = sorted((number, inside) for number, inside in pairs if inside is not None)
            if len(known) == len(pairs) > 1 and all(a < c and b < d for (a, b), (c, d) in pairwise(known)):
                return True
        return False

    def _never_falls(self, place: int, along: int) -> bool:
        pairs = sorted(zip(self._column(along), self._column(place), strict=True))
        return all(a < c and b <= d for (a, b), (c, d) in pairwise(pairs))

    @cached_property
    def _free(self) -> list[int]:
        """Scores. An unnamed decimal is one too, unless it tells two saves of one count apart, as a setting would."""
        scores, first = self._places("score"), min(self._counters.values())
        numbers = numbers_in(self._example)
        labels = {
            p: words(self._example[numbers[p - 1].span[1] : numbers[p].span[0]])
            for p in self._places("decimal")
            if p > first
        }
        unnamed = [place for place, label in labels.items() if may_precede_a_score(label)]
        fixed = [place for place in range(len(numbers)) if place not in (*scores, *unnamed)]
        clashes = Counter(tuple(row[place] for place in fixed) for row in self._rows.values())
        if max(clashes.values()) == 1:
            return [*scores, *unnamed]
        return scores
