"""Lightning's `.ckpt` files, whose logs lie one folder above them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ckpttool.adapters.base import Adapter, Save
from ckpttool.adapters.common.filenames import parse_name
from ckpttool.adapters.draft import Draft
from ckpttool.adapters.probe import Probe
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import CheckpointError
from ckpttool.model.history import Goal, History, Mode
from ckpttool.model.notes import Note
from ckpttool.model.plain_values import number_in, to_plain
from ckpttool.model.tree import children, key_text, lookup
from ckpttool.storage.files import files_under

_COUNTERS = ("step", "epoch", "global_step")
_CUT_AT_SLASH = re.compile(r"(.*[-_])?(epoch|step)=\d+([-_].*)?[-_][A-Za-z]\w*")
_REST_OF_NAME = re.compile(r"(?!epoch=|step=)[\w/]+=.*\.ckpt")
_NUMBER = re.compile(r"=(-?\d+(\.\d+)?|nan)(-v\d+)?")
_ANY_NUMBER = re.compile(r"-v\d+|-?\d+(\.\d+)?")


class Lightning(Adapter):
    name = "lightning"
    suffixes = (".ckpt",)

    def claims(self, probe: Probe) -> bool:
        document = probe.document_or_none()
        tree = document.tree if document else None
        return isinstance(tree, dict) and "pytorch-lightning_version" in tree and "state_dict" in tree

    def read(self, probe: Probe) -> Checkpoint:
        draft = Draft.of_file(probe, self.name)
        state = draft.state
        draft.place({("state_dict",): ""})
        draft.step, draft.epoch = number_in(state.get("global_step")), number_in(state.get("epoch"))
        config = to_plain(state.get("hyper_parameters"))
        draft.config = config if isinstance(config, dict) else None
        for _, callback in _checkpoint_callbacks(state):
            monitor, score = lookup(callback, "monitor"), number_in(lookup(callback, "current_score"))
            if (
                isinstance(monitor, str)
                and score is not None
                and _is_ranked(callback, probe.name)
                and monitor not in _COUNTERS
            ):
                draft.metrics[monitor] = float(score)
        if "current_model_state" in state:
            text = "the model is the averaged weights; the trained ones are current_model_state, role other"
            draft.notes.append(Note("averaged_weights", text))
        return replace(draft.finish(), log_step=_batches_logged(state))

    def saves(self, folder: Probe) -> Iterable[Save]:
        """A metric such as `val/loss` in the name template puts each file in a folder: `epoch=1-val/loss=0.5.ckpt`."""
        for name in filter(_CUT_AT_SLASH.fullmatch, folder.listing.folders):
            path = folder.path / name
            with suppress(CheckpointError):
                files = [] if path.is_symlink() else [file for file in files_under(path) if file.name[0] != "."]
                if all(_REST_OF_NAME.fullmatch(file.relative_to(path).as_posix()) for file in files):
                    for file in files:
                        whole_name = file.relative_to(folder.path).as_posix()
                        facts, series = parse_name(whole_name), _NUMBER.sub("=N", whole_name)
                        yield Save(file, series, (file,), facts.step, facts.epoch)

    def history(self, folder: Probe, checkpoints: Sequence[Checkpoint]) -> History:
        from ckpttool.adapters.frameworks.lightning.logs import history_of

        history = history_of(folder, checkpoints)
        goals = []
        newest = [each for each in checkpoints if each.step == checkpoints[-1].step]
        for key, callback in (entry for each in reversed(newest) for entry in _checkpoint_callbacks(each.state)):
            monitor, best = lookup(callback, "monitor"), lookup(callback, "best_model_path")
            if isinstance(monitor, str):  # Watching the step is a way to keep the newest, and ranks nothing.
                metric = None if monitor in _COUNTERS else monitor
                goals.append(Goal(metric, _mode(key), best if isinstance(best, str) and best else None))
        return replace(history, goals=tuple(dict.fromkeys(goals)))


def _checkpoint_callbacks(state: Any) -> Iterator[tuple[str, Any]]:
    for key, callback in children(lookup(state, "callbacks")):
        if isinstance(callback, dict) and "best_model_path" in callback:
            yield key_text(key), callback


def _is_ranked(callback: Any, name: str) -> bool:
    """Whether this callback saved the file for its score. Others, such as last.ckpt, carry an earlier file's."""
    if "best_k_models" in callback:
        return any(
            isinstance(path, str) and _base_name(path) == name for path, _ in children(callback["best_k_models"])
        )
    # Older releases keep only the best path. The rest of the top few are named by the same template.
    best = callback["best_model_path"]
    return isinstance(best, str) and _ANY_NUMBER.sub("", _base_name(best)) == _ANY_NUMBER.sub("", name)


def _base_name(path: str) -> str:
    return re.split(r"[/\\]", path)[-1]


def _batches_logged(state: Any) -> int | float | None:
    """`global_step` counts every optimizer's steps, and the logger only batches. With one optimizer they agree."""
    loop = lookup(state, "loops", "fit_loop")
    stepped = number_in(lookup(loop, "epoch_loop.state_dict", "_batches_that_stepped"))
    optimizers = sum(1 for _ in children(lookup(state, "optimizer_states")))
    if stepped is None or (optimizers < 2 and number_in(state.get("global_step")) in (stepped, stepped + 1)):
        return None
    # Optimization is manual here, so nothing accumulates; `stepped` lags by one if the save came in mid-batch.
    return number_in(lookup(loop, "epoch_loop.batch_progress", "total", "processed"))


def _mode(key: str) -> Mode | None:
    """The callback's key is the only place where its direction is recorded."""
    return "min" if "'mode': 'min'" in key else "max" if "'mode': 'max'" in key else None


ADAPTER = Lightning()
