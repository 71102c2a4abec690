"""SpeechBrain's `CKPT+<date>/` folders, with a `.ckpt` file for each object. Counters are saved as text."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from ckpttool.adapters.base import Adapter, Save
from ckpttool.adapters.common.progress import scores_in
from ckpttool.adapters.common.role_hints import role_named
from ckpttool.adapters.draft import Draft
from ckpttool.adapters.probe import Probe
from ckpttool.containers.text.files import read_text
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import CheckpointError
from ckpttool.model.plain_values import number_in
from ckpttool.model.tensor import ROLES
from ckpttool.model.tree import lookup

_META = "CKPT.yaml"
_DATED = re.compile(r"CKPT\+\d{4}-\d\d-\d\d\+\d\d-\d\d-\d\d\+\d\d")
_BOOKKEEPING = ("unixtime", "end-of-epoch", "brain_intra_epoch_ckpt")


class SpeechBrain(Adapter):
    name = "speechbrain"
    markers = (_META,)

    def claims(self, probe: Probe) -> bool:
        return _META in probe.files

    def read(self, probe: Probe) -> Checkpoint:
        draft = Draft(probe, self.name, files=[probe.path / _META])
        for file in (probe / name for name in probe.listing.files if name.endswith(".ckpt")):
            key = file.name.removesuffix(".ckpt")
            with draft.part(*((role,) if (role := role_named(key)) else ROLES)):
                draft.state[key] = _read_object(draft, file)
        draft.place()
        if not any(tensor.role == "model" for tensor in draft.tensors) and not draft.problems:
            draft.unfinished = f"it has no weights, which are written after {_META}"
        counters = (draft.state[key] for key in ("counter", "epoch_counter") if key in draft.state)
        draft.epoch = number_in(next(counters, None))
        draft.step = number_in(lookup(draft.state, "brain", "optimizer_step"))
        with draft.part("other"):
            meta = draft.state["CKPT"] = _read_yaml(probe / _META)
            draft.metrics = scores_in({key: value for key, value in meta.items() if key not in _BOOKKEEPING})
        return draft.finish()

    def saves(self, folder: Probe) -> Iterable[Save]:
        return (Save(folder.path / name, "CKPT+DATE") for name in folder.listing.folders if _DATED.fullmatch(name))


def _read_object(draft: Draft, file: Probe) -> Any:
    try:
        return draft.read(file).tree
    except CheckpointError as error:
        if error.cause != "not_a_checkpoint" or b"\0" in file.head:
            raise
    if file.name == "brain.ckpt":
        return _read_yaml(file)
    text = read_text(file.path).strip()
    return int(text) if re.fullmatch(r"\d{1,18}", text) else text


def _read_yaml(file: Probe) -> dict[Any, Any]:
    from ckpttool.containers.text.settings import read_mapping

    return read_mapping(file.path)


ADAPTER = SpeechBrain()
