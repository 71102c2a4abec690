"""The `shards/` of a sharded save, which is a torch.distributed.checkpoint folder."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ckpttool.adapters.draft import Draft, missing_file
from ckpttool.adapters.frameworks.checkpointer import layout
from ckpttool.containers.document import Document
from ckpttool.model.errors import corrupt
from ckpttool.model.tensor import Tensor
from ckpttool.model.tree import lookup

Where = tuple[Any, ...]


class Shards:
    """Puts their tensors in their places in a draft's state. Call `finish` once the tensors have their roles."""

    def __init__(self, draft: Draft) -> None:
        from ckpttool.adapters.frameworks.dcp.state import StateReader

        folder = draft.probe / layout.SHARDS
        if layout.SHARDS not in draft.probe.listing.folders or layout.METADATA_FILE not in folder.files:
            raise missing_file(draft.probe.path / layout.SHARDS_METADATA, "the checkpoint")
        self._draft, self._inner = draft, Draft(folder, draft.format)
        self._reader = StateReader(self._inner, [layout.METADATA_FILE])
        self._ways: dict[Where, Where] = {}  # From a tensor's place in the checkpoint to its place in the shards.

    def weights(self, ties: Sequence[Sequence[str]]) -> dict[str, Tensor]:
        weights = dict(lookup(self._inner.state, layout.WEIGHTS_KEY) or {})
        self._ways |= {("model", name): (layout.WEIGHTS_KEY, name) for name in weights}
        for first, *others in ties:
            for name in others:
                if weights[first].has_data and weights[name].has_data:
                    self._keep_checksums(weights[name])
                    weights[name] = replace(weights[first])
        return weights

    def filled(self, node: Any, where: Where, seen: dict[int, Any] | None = None) -> Any:
        """A tree of the state file, with the tensor in place of each reference to one."""
        seen = {} if seen is None else seen
        if not isinstance(node, (dict, list, tuple)):
            return node
        if isinstance(node, dict) and node.get(layout.TAG) == layout.SHARDS_TAG:
            return self._referenced(tuple(node["value"]), where)
        if id(node) not in seen:
            items = node.items() if isinstance(node, dict) else enumerate(node)
            values = {key: self.filled(each, (*where, key), seen) for key, each in items}
            if isinstance(node, dict):
                node.update(values)
            seen[id(node)] = node, node if isinstance(node, dict) else type(node)(values.values())
        return seen[id(node)][1]

    def finish(self) -> None:
        """Record the damage by role, and take out the tensors that cannot be read."""
        draft, inner, ways = self._draft, self._inner, self._ways
        inner.tensors = [replace(each, where=ways[each.where]) for each in draft.tensors if each.where in ways]
        self._reader.report_damage()
        readable = {each.where for each in inner.tensors}
        draft.tensors = [each for each in draft.tensors if each.where not in ways or ways[each.where] in readable]
        draft.files += inner.files
        draft.documents += inner.documents
        draft.problems += inner.problems

    def _referenced(self, way: Where, where: Where) -> Tensor:
        if not isinstance(tensor := lookup(self._inner.state, *way), Tensor):
            detail = f"it lacks {'/'.join(map(str, way))}, which {layout.STATE_FILE} refers to"
            raise corrupt(self._draft.probe.path / layout.SHARDS_METADATA, detail)
        self._ways[where] = way
        return tensor

    def _keep_checksums(self, tensor: Tensor) -> None:
        """A tied weight's second copy is read only by other loaders, and is checked for them."""
        records = tuple(blob.enclosing()[0] for blob in tensor.source.blobs()) if tensor.source else ()
        self._inner.documents.append(Document(self._inner.probe.path, "torch", None, checksummed=records))
