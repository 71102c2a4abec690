"""What R's `torch_save` and `luz_save` write, in each version, as a tree of values and lazy tensors."""

from __future__ import annotations

import binascii
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ckpttool.containers import safetensors as safetensors_file
from ckpttool.containers import zip as zip_archive
from ckpttool.containers.compressed import unpacked
from ckpttool.containers.cursor import Budget
from ckpttool.containers.detect import HEAD_BYTES
from ckpttool.containers.document import Document, parsing
from ckpttool.containers.r import stream as r_stream
from ckpttool.containers.r.stream import Node
from ckpttool.containers.r.values import Values
from ckpttool.containers.torch import file as torch_file
from ckpttool.model.blob import Blob
from ckpttool.model.dtypes import DType
from ckpttool.model.errors import UnreadableError, corrupt, not_a_checkpoint, unsupported
from ckpttool.model.notes import Note
from ckpttool.model.tensor import Tensor
from ckpttool.model.tree import lookup
from ckpttool.sources.dense import Contiguous, checked_sizes
from ckpttool.storage.blobs import MemoryBlob

_OBJECT_KEY = "__robj__"
_NEWEST_VERSION = 3
_COMPLEX = {"chalf": DType.COMPLEX32, "cfloat": DType.COMPLEX64, "cdouble": DType.COMPLEX128}
_ONLY_POINTERS = {"nn_module", "torch_tensor", "torch_optimizer", "luz_module_fitted"}


def read(file: Blob, max_memory: int) -> Document:
    """The metadata's `type` is `module`, `state_dict`, `list`, `tensor` or `luz_save`.

    The tree of a module is its state dict, and that of `luz_save` has it under `model`.
    """
    reader = _Reader(file.path, max_memory)
    with parsing(file.path, "the R object"):
        metadata, tree = reader.saved(unpacked(file, max_memory), outermost=True)
    notes = [
        Note("tensors_not_saved", f"its list holds an object of class {kind}, whose tensors torch_save left out")
        for kind in sorted(reader.lost)
    ]
    return Document(file.path, "r", tree, metadata, checksummed=tuple(reader.checksummed), notes=tuple(notes))


@dataclass(frozen=True, slots=True)
class _Base64(Blob):
    path: Path
    size: int
    text: Blob

    def read_into(self, offset: int, out: memoryview) -> None:
        first, last = offset // 3, -(-(offset + len(out)) // 3)
        with parsing(self.path, "a tensor's base64 text"):
            data = binascii.a2b_base64(self.text.read(4 * first, 4 * (last - first)))
            out[:] = memoryview(data)[offset % 3 : offset % 3 + len(out)]


class _Reader:
    def __init__(self, path: Path, max_memory: int) -> None:
        self._path, self._budget = path, Budget(path, max_memory)
        self._values = Values(self._budget)
        self.checksummed: list[Blob] = []
        self.lost: set[str] = set()

    def saved(self, blob: Blob, *, outermost: bool = False) -> tuple[dict[str, str], Any]:
        if safetensors_file.is_safetensors(blob.read(0, HEAD_BYTES)):
            return self._version_3(safetensors_file.read(blob))
        values, root = self._values, r_stream.read(blob, self._budget)
        if outermost and (model := values.field(root, "ctx", ".serialized_model")) is not None:
            return self._fitted(root, self._raw(model))
        fields = values.fields(root)
        kind = values.plain(fields.get("type"))
        if kind == "module" and "state_dict" in fields:
            weights = values.fields(fields["state_dict"])
            tree: Any = {name: self._serialized_tensor(node) for name, node in weights.items()}
        elif kind == "list" and "values" in fields:
            tree = values.plain(fields["values"], self._in_old_list)
        elif kind == "tensor" and "values" in fields:
            tree = self._zipped_tensor(fields["values"])
        elif _ONLY_POINTERS.intersection(values.attribute(root, "class")):
            detail = "it was written with saveRDS, which keeps pointers to tensors and none of their values"
            raise UnreadableError(self._path, "no_data", detail, "Save the model with torch_save or luz_save")
        else:
            raise not_a_checkpoint(self._path, "it is R data that neither torch_save nor luz_save wrote")
        return self._metadata(kind, values.plain(fields.get("version")) or 0), tree

    def _metadata(self, kind: str, version: float) -> dict[str, str]:
        if version > _NEWEST_VERSION:
            raise unsupported(self._path, f"it is in version {version:g} of torch_save's format, which is not known")
        return {"type": kind, "version": f"{version:g}"}

    def _fitted(self, root: Node | None, model: Blob) -> tuple[dict[str, str], Any]:
        values = self._values
        metadata, weights = self.saved(model)
        if metadata["type"] != "module":
            raise corrupt(self._path, f"its model is a {metadata['type']}, not a module")
        context = values.field(root, "ctx")
        private = values.field(context, ".__enclos_env__", "private")  # In luz 0.1 the context is an R6 object.
        tree = {"model": weights}
        for name in ("records", "hparams", "opt_hparams"):
            places = (values.field(root, name), values.field(context, name), values.field(private, f"{name}_"))
            tree[name] = next((each for each in map(values.plain, places) if isinstance(each, dict)), {})
        return {**metadata, "type": "luz_save"}, tree

    def _version_3(self, document: Document) -> tuple[dict[str, str], Any]:
        about, tensors = json.loads(document.metadata["__r__"]), dict(document.tree)
        metadata = self._metadata(about["type"], about["version"])
        for key, special in dict(about.get("special_dtype") or {}).items():
            tensors[key] = self._complex(key, tensors[key], special)
        held = tensors.pop(_OBJECT_KEY, None)
        if about["type"] in ("module", "state_dict"):
            return metadata, tensors
        if about["type"] == "tensor":
            (only,) = tensors.values()
            return metadata, only
        if about["type"] != "list":
            raise unsupported(self._path, f"torch_save wrote it from a {about['type']}, which is not known")
        return metadata, self._list(r_stream.read(held.source.blobs()[0], self._budget), tensors)

    def _list(self, root: Node | None, tensors: Mapping[str, Tensor]) -> Any:
        """The keys are memory addresses, and only the R list says what each one is."""
        unnamed = set(tensors)

        def by_address(node: Node, classes: list[Any]) -> Tensor | None:
            self.lost.update(_ONLY_POINTERS.intersection(classes))
            if "torch_tensor_address" not in classes:
                return None
            (address,) = self._values.elements(node) or []
            if address not in tensors:
                raise corrupt(self._path, f"its list refers to the tensor {address}, which it does not hold")
            unnamed.discard(address)
            return tensors[address]

        tree = self._values.plain(root, by_address)
        if unnamed:
            raise corrupt(self._path, f"its list gives no name to the tensor {min(unnamed)}")
        return tree

    def _complex(self, key: str, stored: Tensor, special: Mapping[str, Any]) -> Tensor:
        sizes = special["shape"]
        dtype, shape = _COMPLEX[special["dtype"]], checked_sizes(self._path, [sizes] if type(sizes) is int else sizes)
        if stored.source is None or stored.nbytes != math.prod(shape) * dtype.itemsize:
            raise corrupt(self._path, f"{key} is {dtype} {list(shape)} but has {stored.nbytes:,} bytes")
        return replace(stored, dtype=dtype, shape=shape, source=Contiguous(stored.source.blobs()[0], 0, dtype.itemsize))

    def _in_old_list(self, node: Node, classes: list[Any]) -> Tensor | None:
        self.lost.update(_ONLY_POINTERS.intersection(classes))
        return self._serialized_tensor(node) if "torch_serialized_tensor" in classes else None

    def _raw(self, node: Node | None) -> Blob:
        node = self._values.unwrapped(node)
        if node is None or node.type != r_stream.RAW:
            raise ValueError("saved tensors are not in a raw vector")
        blob: Blob = node.parts[0]
        return blob

    def _serialized_tensor(self, node: Node | None) -> Tensor:
        """Up to version 2, each tensor is a whole saved file of its own."""
        return self._zipped_tensor(self._values.field(r_stream.read(self._raw(node), self._budget), "values"))

    def _zipped_tensor(self, node: Node | None) -> Tensor:
        """A libtorch archive of a module whose only field is the tensor; as base64 text before version 2."""
        if (strings := self._values.elements(node)) is None:
            archive = self._raw(node)
        else:
            (text,) = strings
            text = text if isinstance(text, Blob) else MemoryBlob(self._path, text.encode("ascii"))
            archive = _Base64(self._path, text.size // 4 * 3 - text.read(max(text.size - 2, 0)).count(b"="), text)
        members = zip_archive.read_directory(archive)
        if (root := torch_file.zip_root(members)) is None:
            raise corrupt(self._path, "a tensor's archive has no data.pkl")
        document = torch_file.read_zip(archive, members, root, self._budget.max_memory)
        self.checksummed += document.checksummed
        found = (lookup(document.tree, *keys) for keys in (("_parameters", "0"), ("_buffers", "0"), ("0",)))
        if (tensor := next((each for each in found if isinstance(each, Tensor)), None)) is None:
            raise corrupt(self._path, "a tensor's archive holds no tensor")
        return tensor
