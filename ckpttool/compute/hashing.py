"""SHA-256 of tensors, and the fingerprint of a model. docs/stored-formats.md defines both."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import replace

from ckpttool.compute.spans import Row, Span, map_spans
from ckpttool.model.limits import MIB
from ckpttool.model.resources import Resources
from ckpttool.model.tensor import Tensor, untied
from ckpttool.sources.blocks import as_elements
from ckpttool.sources.strided import Strided

_LARGEST_CHUNK_BYTES = 100 * MIB


def _digest(span: Span) -> str:
    digest = hashlib.sha256()
    for _, (chunk,) in span.chunks():
        digest.update(chunk)
    return digest.hexdigest()


def _in_large_chunks(tensor: Tensor) -> Tensor:
    """A hash needs its bytes in order, so a wide transposed tensor cannot be cut into bands: it gets the memory."""
    if not isinstance(tensor.source, Strided):
        return tensor
    return replace(tensor, source=replace(tensor.source, largest_chunk=_LARGEST_CHUNK_BYTES))


def hash_tensors(tensors: Sequence[Tensor], resources: Resources) -> list[str | None]:
    """Each tensor's SHA-256, or None where it has no data. Tied tensors are read once."""
    distinct = untied(tensor for tensor in tensors if tensor.has_data)
    results = map_spans(
        _digest, [Row((_in_large_chunks(as_elements(t)),)) for t in distinct], resources, "hashing", whole=True
    )
    digests = {distinct[index].memory or distinct[index]: digest for index, digest in results}
    return [digests.get(tensor.memory or tensor) for tensor in tensors]


def fingerprint(tensors: Sequence[Tensor], digests: Sequence[str | None], resources: Resources) -> str | None:
    """One hash of the model-role tensors among these, given `hash_tensors` of them. None without all their values."""
    model = {t.name: (t, digest) for t, digest in zip(tensors, digests, strict=True) if t.role == "model"}
    if not model or any(digest is None for _, digest in model.values()):
        return None
    # A quantized tensor's integers say nothing without their scales, so the values that they stand for count too.
    quantized = [tensor for tensor, _ in model.values() if tensor.layout == "quantized" and tensor.dtype.block == 1]
    values = dict(zip(quantized, hash_tensors([t.dequantized() for t in quantized], resources), strict=True))
    total = hashlib.sha256()
    for name in sorted(model):  # By code point, which is also the order of the UTF-8 bytes.
        tensor, digest = model[name]
        encoded = name.encode("utf-8", "surrogatepass")
        fields = [str(tensor.dtype), ",".join(map(str, tensor.shape)), f"{digest}{values.get(tensor, '')}"]
        total.update(b"%d:%b %b\n" % (len(encoded), encoded, " ".join(fields).encode()))
    return f"v1:{total.hexdigest()}"
