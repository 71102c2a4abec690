"""One process at a time in a folder, on however many nodes.

A process makes a claim in the folder and then looks for others' claims. If there is one, it withdraws and tries again.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ckpttool.model.errors import RefusedError
from ckpttool.storage.failures import os_errors
from ckpttool.storage.local import claims
from ckpttool.storage.local.steps import erase, is_real_folder

LOCK_PREFIX = ".ckpttool-lock-"
_PATIENCE_SECONDS = 2 * claims.SILENCE_SECONDS  # Long enough to outwait a dead node.
_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 2.0


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    with ExitStack() as held:
        with os_errors(folder):
            if sys.platform != "win32":  # Those of one node queue here, with those of releases that make no claim.
                descriptor = os.open(folder, os.O_RDONLY)
                held.callback(claims.unlock_and_close, descriptor)
                claims.take_lock(descriptor, wait=True)
            held.enter_context(_only_claim(folder))
        yield


def _only_claim(folder: Path) -> ExitStack:
    deadline, pause = time.monotonic() + _PATIENCE_SECONDS, _FIRST_PAUSE_SECONDS
    while True:
        with ExitStack() as attempt:
            ours = claims.Claim(folder, LOCK_PREFIX)
            with suppress(OSError):  # A full disk must still be pruned, and it still waits for the others.
                attempt.enter_context(ours)
            rivals = _live_claims(folder, but=ours.path)
            if not rivals:
                return attempt.pop_all()
        if time.monotonic() > deadline:
            remedy = "Wait for the other prune; if none is running on any machine, delete this folder"
            raise RefusedError(rivals[0], "locked", "another process holds the run's lock", remedy)
        time.sleep(pause * (1 - os.urandom(1)[0] / 512))  # At random, so that two who met do not meet again.
        pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)


def _live_claims(folder: Path, but: Path) -> list[Path]:
    """Those of the dead are cleared on the way."""
    live = []
    for claim in (folder / name for name in os.listdir(folder) if name.startswith(LOCK_PREFIX)):
        if claim != but and is_real_folder(claim):
            with claims.taking_over(claim) as is_dead:
                if not is_dead:
                    live.append(claim)
            if is_dead:
                with suppress(OSError):
                    erase(claim)
    return live
