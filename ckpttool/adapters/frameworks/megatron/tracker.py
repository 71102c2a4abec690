"""The file that holds the step of the last finished save. verl writes it too."""

from __future__ import annotations

from contextlib import suppress

from ckpttool.adapters.base import Pointer
from ckpttool.adapters.common.filenames import parse_name
from ckpttool.adapters.probe import Probe
from ckpttool.containers.text.files import read_text
from ckpttool.model.errors import CheckpointError

TRACKER = Pointer(
    "latest_checkpointed_iteration.txt",
    lambda text: [f"iter_{text.strip():0>7}", f"global_step_{text.strip()}"],
    is_commit=True,
)


def why_unfinished(save: Probe) -> str | None:
    own = parse_name(save.name).step
    with suppress(CheckpointError, ValueError):
        if own is not None and own > int(read_text(save.parent.path / TRACKER.file)):
            return f"{TRACKER.file}, which is written last, names an older save"
    return None
