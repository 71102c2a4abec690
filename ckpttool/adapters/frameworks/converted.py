"""The safetensors and torch files in which `convert` has recorded the roles, the ties and the state tree."""

from __future__ import annotations

from ckpttool.adapters.base import Adapter
from ckpttool.adapters.common.progress import scores_in
from ckpttool.adapters.draft import Draft
from ckpttool.adapters.probe import Probe
from ckpttool.containers import manifest
from ckpttool.containers.detect import ZIP_MAGIC
from ckpttool.containers.document import parsing
from ckpttool.containers.safetensors import is_safetensors
from ckpttool.model.checkpoint import Checkpoint, OptimizerInfo
from ckpttool.model.notes import Note
from ckpttool.model.plain_values import number_in, to_plain


class Converted(Adapter):
    name = "converted"
    priority = 20  # The tree may still look like its framework's, whose rules lean on file names that have changed.

    def claims(self, probe: Probe) -> bool:
        is_candidate = probe.head.startswith(ZIP_MAGIC) or is_safetensors(probe.head)
        document = probe.document_or_none() if is_candidate else None
        return document is not None and manifest.has_manifest(document)

    def read(self, probe: Probe) -> Checkpoint:
        draft = Draft.of_file(probe, probe.document().encoding)
        restored = manifest.restore(probe.document())
        if restored is None:
            text = "its ckpttool manifest lists other tensors than the file holds, and is ignored"
            draft.notes.append(Note("manifest_ignored", text))
            draft.place()
            return draft.finish()
        draft.tensors, draft.state, draft.metadata = restored.tensors, restored.state, restored.metadata
        facts = restored.facts
        with parsing(probe.path, "the ckpttool manifest"):
            draft.step, draft.epoch = number_in(facts.get("step")), number_in(facts.get("epoch"))
            draft.metrics = scores_in(facts.get("metrics"))
            draft.config = dict(to_plain(facts["config"])) if facts.get("config") else None
            draft.parts = tuple(map(str, facts.get("parts", ())))
            for name, kind, rates in facts.get("optimizers", ()):
                draft.optimizers.append(OptimizerInfo(str(name), kind and str(kind), tuple(map(float, rates))))
        return draft.finish()


ADAPTER = Converted()
