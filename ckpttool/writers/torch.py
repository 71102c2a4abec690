"""Writing the zip that `torch.save` does, without torch: stored, aligned for mmap, with CRCs and ZIP64."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ckpttool.containers import manifest
from ckpttool.containers.detect import read_document
from ckpttool.containers.tree_json import Encoder, tensor_leaves
from ckpttool.model.dtypes import DType
from ckpttool.model.errors import corrupt
from ckpttool.model.lazy import Joined, Mapped
from ckpttool.model.limits import DEFAULT_MAX_MEMORY
from ckpttool.model.tensor import Tensor
from ckpttool.storage.files import open_file
from ckpttool.writers.bundle import Bundle, ForeignObject, Packaging, cannot_hold, has_frozen
from ckpttool.writers.plain_data import foreign_objects, plain_data
from ckpttool.writers.plan import FilePlan, Pairs, Plan
from ckpttool.writers.torch_pickle import Pickler
from ckpttool.writers.zip_archive import Contents, Segment, stored_zip


def plan(bundle: Bundle, destination: Path, packaging: Packaging) -> Plan:
    file, objects = torch_file(destination.name, bundle.state, bundle.path, packaging.keep_objects, bundle)
    return Plan(path=destination, folder=destination.parent, files=[file], objects=objects)


def torch_file(
    name: str, tree: Any, source: Path, keep_objects: bool, described: Bundle | None = None
) -> tuple[FilePlan, list[ForeignObject]]:
    """`described` is the bundle to write a manifest for, if it holds more than the tree itself can show."""
    tree, objects = (tree, foreign_objects(tree, "kept")) if keep_objects else plain_data(tree)
    leaves = [tensor for _, tensor in tensor_leaves(tree)]
    if unfit := [tensor for tensor in leaves if tensor.layout == "opaque"]:
        raise cannot_hold(source, unfit, "opaque tensors have no values to write", "Leave them out with --exclude")
    if unfit := [tensor for tensor in leaves if tensor.dtype.startswith("float6_")]:
        raise cannot_hold(source, unfit, f"torch has no {unfit[0].dtype}", "Use --to safetensors")
    if unfit := [tensor for tensor in leaves if tensor.dtype is DType.FLOAT4_E2M1FN]:
        raise cannot_hold(source, unfit, f"torch has no {unfit[0].dtype}", "Add --dequantize")
    pickler = Pickler(keep_objects, leaves)
    pickler.dump(tree)
    # There is no .format_version: it would let torch assume its own writer's exact layout.
    first: Contents = [("archive/data.pkl", pickler.segments), ("archive/byteorder", [b"little"])]
    storages = pickler.storages
    data: Contents = Mapped(lambda key: (f"archive/data/{key}", [storages[key]]), range(len(storages)))
    last: list[tuple[str, Sequence[Segment]]] = [("archive/version", [b"3\n"])]
    if described is not None and (text := _manifest(described, leaves)):
        last.append((f"archive/{manifest.RECORD_NAME}", [text.encode()]))
    contents = Joined(first, data, last)
    return stored_zip(name, contents, partial(_read_back, leaves)), objects


def _manifest(bundle: Bundle, leaves: Sequence[Tensor]) -> str | None:
    metadata = {key: value for key, value in bundle.metadata.items() if key not in ("format", manifest.METADATA_KEY)}
    if not bundle.whole and not metadata and not has_frozen(bundle.tensors):
        return None
    numbers: dict[Any, int] = {}
    for number, leaf in enumerate(leaves):
        numbers.setdefault(leaf, number)
    if not all(map(numbers.__contains__, bundle.tensors)):
        numbers |= {leaf.memory: number for number, leaf in reversed(list(enumerate(leaves))) if leaf.memory}
    encoder, entries = Encoder(numbers.__getitem__), []
    for tensor in bundle.tensors:
        entry = {
            "role": tensor.role,
            "name": tensor.name,
            "leaf": numbers.get(tensor if tensor in numbers else tensor.memory),
        }
        if entry["leaf"] is None:
            raise cannot_hold(bundle.path, [tensor], "plain data has no place for", "Add --keep-objects")
        if own := {key: value for key, value in (tensor.attributes or {}).items() if key in ("need_grad", "index")}:
            entry["attributes"] = encoder.encode(own)
        entries.append(entry)
    facts = {"facts": encoder.encode(dict(bundle.facts))} if bundle.whole else {}
    return manifest.dumps({"leaves": len(leaves), "tensors": entries, "metadata": metadata, **facts})


def _read_back(meant: Sequence[Tensor], path: Path) -> Pairs:
    found = [tensor for _, tensor in tensor_leaves(read_document(open_file(path), DEFAULT_MAX_MEMORY).tree)]
    if len(found) != len(meant):
        raise corrupt(path, "it holds another number of tensors than was written")
    return list(zip(meant, found, strict=True))
