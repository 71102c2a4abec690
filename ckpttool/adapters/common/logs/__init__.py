"""The logs that many frameworks share: a module for each kind, and the search for them around a run.

Every command imports every adapter, and they import this. So the search is imported only when logs are wanted.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ckpttool.adapters.common.logs.reader import LogKind, LogReader
from ckpttool.adapters.probe import Probe
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.history import History

__all__ = ["LogReader", "general_history"]


def general_history(
    folder: Probe,
    checkpoints: Sequence[Checkpoint],
    own_kind: LogKind | None = None,
    skips: Callable[[str], bool] = lambda name: False,
) -> History:
    """The logs in and around a run's folder. Runs check them against the checkpoints before they use a score.

    `own_kind` reads a framework's own logs in each place. `skips` is given the name of each subfolder.
    """
    from ckpttool.adapters.common.logs.finding import search

    return search(folder, checkpoints, own_kind, skips)
