"""Telling the loop of what is no error."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable

from ckpttool.model.notes import Note


def warn(notes: Iterable[Note]) -> None:
    """The warnings are shown at the line of the user's loop. Each has its note, with the code, as `args[0]`."""
    for note in notes:
        frame, level = sys._getframe(), 1
        while frame.f_back is not None and str(frame.f_globals.get("__name__")).startswith("ckpttool."):
            frame, level = frame.f_back, level + 1
        warnings.warn(note, stacklevel=level)
