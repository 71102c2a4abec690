"""`--save-mapping`: writing a diff's pairs down, for `convert --mapping`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ckpttool.compute.rearranging import Arrangement
from ckpttool.model.errors import RefusedError
from ckpttool.model.resources import Resources
from ckpttool.ops.convert.paths import protect_sources
from ckpttool.ops.diff.pairing import Pair
from ckpttool.ops.diff.sides import Side
from ckpttool.ops.mapping import MappedPair, NameMapping
from ckpttool.storage.files import require_writable
from ckpttool.storage.staging import recover
from ckpttool.writers.emit import emit, require_room
from ckpttool.writers.plan import Plan, copied_file


def require_can_save(path: Path, sides: Sequence[Side], force: bool) -> None:
    """Before the values are read, which may take long."""
    require_writable(path)
    plan = _plan(path, b"")
    protect_sources(plan, (file for side in sides for file in side.checkpoint.files), "is only a mapping")
    require_room(plan, force=force)
    for side in sides:
        if side.aliases:
            detail = "its converter renamed tensors and reordered their rows, which a mapping cannot record"
            remedy = "Convert it with `--to hf --dequantize` first"
            raise RefusedError(side.checkpoint.path, "cannot_hold", detail, remedy)


def save_pairs(path: Path, pairs: Sequence[Pair], sides: Sequence[Side], force: bool, resources: Resources) -> None:
    """Of the model's tensors, under the names that they had before any renaming flag."""
    ours, theirs = (
        {t: side.former_names.get(t.name, t.name) for t in side.tensors if t.role == "model"} for side in sides
    )
    mapped = []
    for pair in pairs:
        a, b, match = pair.a, pair.b, pair.match
        if a and b and a in ours and (match or a.shape == b.shape):
            arrangement = match.arrangement if match else Arrangement.reshaping(a.shape, b.shape)
            mapped.append(MappedPair(ours[a], theirs[b], a.shape, arrangement, bool(match and match.ambiguous)))
    if not mapped:
        detail = f"none of its weights is in {sides[1].checkpoint.path}, so there is no mapping to save"
        raise RefusedError(sides[0].checkpoint.path, "no_match", detail, "Give two files that hold the same weights")
    sources, targets = {pair.source for pair in mapped}, {pair.target for pair in mapped}
    mapping = NameMapping(
        path,
        tuple(mapped),
        tuple(name for name in ours.values() if name not in sources),
        tuple(name for name in theirs.values() if name not in targets),
    )
    recover(path.parent)
    emit(_plan(path, mapping.encoded()), resources, force=force)


def _plan(path: Path, data: bytes) -> Plan:
    return Plan(path=path, folder=path.parent, files=[copied_file(path.name, data)])
