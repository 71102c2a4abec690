"""Noticing that the steps which are saved never have a metric of `best`."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping

from ckpttool.model.notes import Note
from ckpttool.training.rules import Rules

_STEPS_TO_A_PATTERN = 3


class BestWatch:
    """It speaks once for each metric, as soon as the steps show it or else when the training ends."""

    def __init__(self, rules: Rules, history: Mapping[int, Mapping[str, float]]) -> None:
        self._rules = rules
        met = {name for step, metrics in history.items() if rules.is_due(step) for name in metrics}
        self._missed = {name: deque[int](maxlen=_STEPS_TO_A_PATTERN) for name in rules.best if name not in met}
        self._has_been_due = False

    def observe(self, step: int, metrics: Mapping[str, float], *, is_saved: bool) -> list[Note]:
        is_due = is_saved or self._rules.is_due(step)
        self._has_been_due |= is_due
        notes = []
        for name in [name for name in self._missed if name in metrics]:
            if is_due:
                del self._missed[name]
            elif step in self._missed[name]:
                continue
            elif self._never_meets(name, step):
                notes.append(self._note(name))
            else:
                self._missed[name].append(step)
        return notes

    def finish(self) -> list[Note]:
        return [self._note(name) for name, steps in list(self._missed.items()) if steps and self._has_been_due]

    def _never_meets(self, name: str, step: int) -> bool:
        """Whether steps that go on at the interval of those before can never be a multiple of `every`.

        Only earlier steps count, as the loop may still force a save of this one.
        """
        if len(self._missed[name]) < _STEPS_TO_A_PATTERN:
            return False
        first, second, third = self._missed[name]
        is_regular = second - first == third - second == step - third
        return is_regular and third % math.gcd(third - second, self._rules.every) != 0

    def _note(self, name: str) -> Note:
        steps = ", ".join(map(str, self._missed.pop(name)))
        text = (
            f"no best by {name} is kept: it is given at steps such as {steps}, and every={self._rules.every} saves "
            "none of those. Measure it at steps that are saved, or save with force=True when you do"
        )
        return Note("best_never_saved", text)
