"""SHA-256 of tensors, and the fingerprint of a model. docs/stored-formats.md defines both."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import replace

from ckpttool.compute.batches import Batch, in_batches, map_batches
from ckpttool.compute.checksums import Ledger
from ckpttool.compute.spans import Row, Span, map_spans
from ckpttool.model.limits import MIB
from ckpttool.model.resources import Resources
from ckpttool.model.tensor import Tensor
from ckpttool.model.ties import first_of_ties, untied
from ckpttool.sources.blocks import as_elements
from ckpttool.sources.strided import Strided

_LARGEST_CHUNK_BYTES = 100 * MIB


def _digest(span: Span) -> str:
    digest = hashlib.sha256()
    for _, (chunk,) in span.chunks():
        digest.update(chunk)
    return digest.hexdigest()


def _digests(batch: Batch, data: list[memoryview]) -> list[str]:
    size = batch.forms[0].nbytes
    return [hashlib.sha256(data[0][start : start + size]).hexdigest() for start in range(0, len(data[0]), size)]


def _in_large_chunks(tensor: Tensor) -> Tensor:
    """A hash needs its bytes in order, so a wide transposed tensor cannot be cut into bands: it gets the memory."""
    if not isinstance(tensor.source, Strided):
        return tensor
    return replace(tensor, source=replace(tensor.source, largest_chunk=_LARGEST_CHUNK_BYTES))


def hash_tensors(tensors: Sequence[Tensor], resources: Resources) -> list[str | None]:
    """Each tensor's SHA-256, or None where it has no data. Tied tensors are read once."""
    with_data, ledger = [tensor for tensor in tensors if tensor.has_data], Ledger()
    first = first_of_ties(with_data)
    distinct = untied(with_data) if first else with_data
    digests: dict[Tensor, str] = {}
    batches, rest = in_batches([distinct], resources)
    for batch, found in map_batches(_digests, batches, resources, "hashing", ledger):
        digests.update(zip(map(distinct.__getitem__, batch.indices), found, strict=True))
    rows = [Row((_in_large_chunks(as_elements(distinct[index])),)) for index in rest]
    for index, digest in map_spans(_digest, rows, resources, "hashing", whole=True, ledger=ledger):
        digests[distinct[rest[index]]] = digest
    ledger.require_sound(distinct, resources)
    return [digests.get(first.get(tensor, tensor)) for tensor in tensors]


def fingerprint(tensors: Sequence[Tensor], digests: Sequence[str | None], resources: Resources) -> str | None:
    """One hash of the model-role tensors among these, given `hash_tensors` of them. None without all their values."""
    model = {tensor.name: index for index, tensor in enumerate(tensors) if tensor.role == "model"}
    if not model or any(digests[index] is None for index in model.values()):
        return None
    # A quantized tensor's integers say nothing without their scales, so the values that they stand for count too.
    quantized = [t for t in tensors if t.role == "model" and t.layout == "quantized" and t.dtype.block == 1]
    values = dict(zip(quantized, hash_tensors([t.dequantized() for t in quantized], resources), strict=True))
    total = hashlib.sha256()
    for name in sorted(model):  # By code point, which is also the order of the UTF-8 bytes.
        tensor, digest = tensors[model[name]], digests[model[name]]
        encoded = name.encode("utf-8", "surrogatepass")
        fields = [str(tensor.dtype), ",".join(map(str, tensor.shape)), f"{digest}{values.get(tensor, '')}"]
        total.update(b"%d:%b %b\n" % (len(encoded), encoded, " ".join(fields).encode()))
    return f"v1:{total.hexdigest()}"
