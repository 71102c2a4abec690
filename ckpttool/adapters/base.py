"""The protocol that each framework implements."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ckpttool.adapters.probe import Probe
from ckpttool.model.checkpoint import Checkpoint, Finding
from ckpttool.model.history import History


@dataclass(frozen=True)
class Save:
    """One save in a framework's own layout, as told from the names in a folder. It may be unfinished or damaged."""

    path: Path  # Its folder or leading file, which an unfinished save may lack.
    series: str  # Its name with the number left out, such as "checkpoint_N.json".
    # The files of a set that lies beside others, in the order to delete them: what marks it complete goes first.
    # Empty for a folder, which is all one checkpoint.
    files: tuple[Path, ...] = ()
    step: int | float | None = None
    epoch: int | float | None = None
    unfinished: str | None = None  # Why, when the names alone show it.
    is_assumed: bool = False  # The name does not say that its number is an epoch, so the contents must show it.


@dataclass(frozen=True)
class Pointer:
    """A small text file beside a run's saves that names one of them. `prune` keeps what it names."""

    file: str  # Such as "last_checkpoint".
    # From the file's text to the names or paths of the saves. Only their last parts are compared.
    names: Callable[[str], Iterable[str]] = str.splitlines
    is_commit: bool = False  # It is written last, so a save after the one that it names has not finished.


class Adapter(Protocol):
    """One framework's conventions. Subclass it to get the defaults; only `claims` and `read` must be written."""

    name: str
    priority: int = 0  # Adapters are asked highest first. Those for general encodings are below zero.
    # The endings of its checkpoint files, such as ".onnx". Runs are searched for them, and names are read without them.
    suffixes: tuple[str, ...] = ()
    # Globs for the files whose presence tells the framework that a folder is whole. They are deleted first, in order.
    markers: tuple[str, ...] = ()
    # Globs for what else it writes into a save's folder, beyond what `read` lists. Any other file keeps the folder.
    own_files: tuple[str, ...] = ()
    pointers: tuple[Pointer, ...] = ()
    # What the names of a save's other files add to its leading file's, as "buffer" does in `agent_buffer_900.pkl`.
    companions: tuple[str, ...] = ()
    # Its files are usually exports. Beside another framework's checkpoints, they are not listed and never pruned.
    is_export: bool = False
    implied_suffix: str = ""  # An ending that users leave out when they name its checkpoints.
    states_for_history: int = 3  # So many of the newest saves are read again for `history`, with state and config.

    def claims(self, probe: Probe) -> bool:
        """Whether this file or folder is one of the framework's checkpoints, even a damaged one."""

    def read(self, probe: Probe) -> Checkpoint:
        """Read a claimed path. Raise if nothing can be read; record a `Problem` if only a part cannot."""

    def saves(self, folder: Probe) -> Iterable[Save]:
        """The saves directly in a folder, where the framework has a layout of its own.

        Files and folders that no adapter returns here are grouped by the general rules for names.
        """
        return ()

    def history(self, folder: Probe, checkpoints: Sequence[Checkpoint]) -> History | None:
        """The logs and goals of the run whose checkpoints, oldest first, this adapter read from `folder`.

        None leaves them to `general_history`.
        """
        return None

    def checks(self, checkpoint: Checkpoint) -> Iterable[Finding]:
        """The framework's own checks, for `validate`."""
        return ()
