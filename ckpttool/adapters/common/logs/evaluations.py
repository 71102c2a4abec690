"""`evaluations.npz`, from reinforcement learning: the rewards of some episodes at each of some steps."""

from __future__ import annotations

from pathlib import Path

from ckpttool.adapters.common.logs.reader import LogReader
from ckpttool.adapters.probe import Probe
from ckpttool.containers.document import parsing
from ckpttool.model.errors import UnreadableError
from ckpttool.model.history import Log
from ckpttool.model.limits import MAX_HEADER_BYTES, over_limit
from ckpttool.storage.files import open_file

MEAN_REWARD = "eval/mean_reward"
_STEPS = "timesteps.npy"
_MEANS = {"results.npy": MEAN_REWARD, "ep_lengths.npy": "eval/mean_ep_length", "successes.npy": "eval/success_rate"}


def is_evaluations_file(name: str) -> bool:
    return name.endswith(".npz") and "evaluations" in name


def add_evaluations(reader: LogReader, folder: Probe) -> None:
    for name in filter(is_evaluations_file, folder.listing.files):
        reader.add(folder, name, evaluations_log)


def evaluations_log(path: Path) -> Log:
    import io

    import numpy as np

    from ckpttool.containers.zip import read_directory, read_small

    members = read_directory(open_file(path))
    if _STEPS not in members or members.keys().isdisjoint(_MEANS):
        detail = "it lacks the arrays timesteps and results"
        raise UnreadableError(path, "no_step_column", detail, "Give the evaluations.npz that the training wrote")
    rows: dict[float, dict[str, float]] = {}
    with parsing(path, "an array"):
        try:
            wanted = (name for name in (_STEPS, *_MEANS) if name in members)
            arrays = {name: np.lib.format.read_array(io.BytesIO(read_small(members[name]))) for name in wanted}
        except MemoryError:
            raise over_limit(path, "the declared size of an array", MAX_HEADER_BYTES) from None
        steps = arrays.pop(_STEPS)
        for name, array in arrays.items():
            for step, episodes in zip(steps, array, strict=False):
                if np.size(episodes):
                    rows.setdefault(int(step), {})[_MEANS[name]] = float(np.mean(episodes))
    return Log(path, "step", rows, "aligned", "likely")
