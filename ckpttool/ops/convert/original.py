"""Writing a converted model, such as a GGUF file, under the names and in the row order that it came from."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from ckpttool.adapters.common.translation import Translation
from ckpttool.compute.selection import Selected
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.notes import Note
from ckpttool.model.phrases import some


def as_original(
    checkpoint: Checkpoint, selected: Selected, translation: Translation, *, builds_config: bool
) -> tuple[Checkpoint, Selected, list[Note]]:
    """It comes after the selection, whose globs are of the names that `inspect` shows."""
    originals = {tensor: translation.originals(tensor) for tensor in selected.tensors}
    tensors = tuple(t.placed(t.role, t.name, ("model", t.name)) for each in originals.values() for t in each)
    computed = [tensor for tensor, each in originals.items() if not each]
    notes, config = [], None
    if computed:
        text = f"{some([t.name for t in computed])} is left out: the {translation.convention} converter computes it"
        notes.append(Note("computed_tensor", text))
    if builds_config:
        dtypes = Counter(str(tensor.dtype) for tensor in tensors if len(tensor.shape) > 1)
        config = {**translation.config(), "torch_dtype": max(dtypes, key=dtypes.__getitem__, default="float32")}
        text = (
            "config.json is built from the file's metadata, and there is no tokenizer; "
            "to take both from the original model, add --config FOLDER"
        )
        notes.append(Note("built_config", text))
    return (
        replace(checkpoint, tensors=tensors, config=config, state={"model": {t.name: t for t in tensors}}),
        replace(selected, tensors=tensors, omitted=(*selected.omitted, *((tensor, "target") for tensor in computed))),
        notes,
    )
