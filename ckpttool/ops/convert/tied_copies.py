"""`--tied once` for a source that holds a copy of each weight that its config ties."""

from __future__ import annotations

from dataclasses import replace

from ckpttool.compute.compare.pairs import comparable, compare
from ckpttool.model.errors import RefusedError
from ckpttool.model.notes import Note
from ckpttool.model.resources import Resources
from ckpttool.model.tensor import Tensor
from ckpttool.model.ties import tied_groups
from ckpttool.writers.bundle import Bundle, Packaging
from ckpttool.writers.hf_side_files import chosen_config
from ckpttool.writers.hf_ties import possible_origins, ties_embeddings


def with_copies_tied(bundle: Bundle, packaging: Packaging, resources: Resources) -> tuple[Bundle, list[Note]]:
    """The copies are compared first, so a head that has values of its own is never dropped."""
    weights, ties = bundle.weights, {}
    if ties_embeddings(chosen_config(bundle, packaging)[0].config):
        for head in weights:
            origins = possible_origins(head, weights)
            if origins and all(origin.memory != head.memory for origin in origins):
                ties[head] = replace(head, source=_equal_origin(head, origins, bundle, resources).source)
    if not ties and not tied_groups(bundle.tensors):
        text = (
            "--tied once changes nothing: no tensors share memory, "
            "and the config ties no stored output head to the embedding"
        )
        return bundle, [Note("nothing_tied", text)]
    tensors = (*(t for t in bundle.tensors if t not in ties), *ties.values())  # Of tied names, the first is stored.
    return replace(bundle, tensors=tensors, state=_with(bundle.state, ties)), []


def _equal_origin(head: Tensor, origins: list[Tensor], bundle: Bundle, resources: Resources) -> Tensor:
    alike = [origin for origin in origins if origin.dtype is head.dtype and comparable(head, origin)]
    for origin, result in zip(alike, compare([(head, each) for each in alike], resources), strict=True):
        if result is not None and result.distance is None:
            return origin
    detail = f"the config ties {head.name} to {origins[0].name}, and they differ, so storing one would lose the other"
    remedy = "Leave out --tied once; if the head was trained by itself, set tie_word_embeddings to false"
    raise RefusedError(bundle.path, "tied_values_differ", detail, remedy)


def _with(node: object, ties: dict[Tensor, Tensor], above: tuple[int, ...] = ()) -> object:
    """The tree with these tensors exchanged. Its dicts are the conversion's own copies, and are changed in place."""
    if isinstance(node, Tensor):
        return ties.get(node, node)
    if ties and isinstance(node, dict) and id(node) not in above:
        for key, child in node.items():
            node[key] = _with(child, ties, (*above, id(node)))
    return node
