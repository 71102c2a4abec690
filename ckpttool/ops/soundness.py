"""The one definition of a sound save, for `validate`, `prune`, `latest --valid`, `best`, `average` and `Checkpointer`.

A save is sound if its files are whole, its checksums hold, it has all the weights of the save before it, and its
weights and optimizer state have no NaN, Inf, hole of zeros or zeroed matrix that is new in its training. So a
constant mask of Inf is no damage, and neither is a layer that starts at zero.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from ckpttool.adapters.common.companions import with_companions
from ckpttool.adapters.common.optimizer_names import described
from ckpttool.adapters.common.role_hints import is_parameter_name
from ckpttool.adapters.probe import Probe
from ckpttool.adapters.registry import read_checkpoint
from ckpttool.compute.checksums import Ledger
from ckpttool.compute.scan import NonFinite, Scan, scan, scan_values
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import CheckpointError, DamagedError, RefusedError
from ckpttool.model.notes import code_of
from ckpttool.model.phrases import plural
from ckpttool.model.resources import Resources
from ckpttool.model.tensor import ROLES, Role, Tensor
from ckpttool.model.tree import lookup
from ckpttool.ops.digests import mismatches, recorded_digests
from ckpttool.ops.zeros import holes_in, zeroed_blocks

if TYPE_CHECKING:
    from ckpttool.model.run import Entry, Stamp

_JUDGED: tuple[Role, ...] = ("model", "ema", "optimizer")
_WEIGHTS: tuple[Role, ...] = ("model", "ema")
_BOUND = re.compile(r"(^|_)(min|max|minimum|maximum|lower|upper|bounds?|limits?|clip|clamp|threshold|best)(_|$)")
_MASK = re.compile(r"mask|(^|[._])(attn|attention|causal)[._]bias$")
_SCRATCH = re.compile(r"(^|_)(buf(fers?)?|states?|hidden|cache[ds]?|acc(um\w*)?|grad(ient)?s?|memory|queue)(_|$)")
_MOMENT = re.compile(r"moment|avg|delta")
_Kind = Literal["NaN", "Inf", "a hole of zeros", "only zeros"]


@dataclass(frozen=True)
class Flaw:
    """Why a save is not sound."""

    cause: str  # A stable code.
    detail: str  # Such as "NaN in fc.weight".
    error: CheckpointError | None = (
        None  # Where its bytes are damaged or cannot be read, and not merely its values bad.
    )
    has_weights: bool = True  # The bytes of its weights are whole, or may be.


@dataclass(frozen=True)
class _Blemish:
    tensor: Tensor = field(compare=False)
    key: tuple[Role, str]
    kind: _Kind
    count: int


def is_within_weights(tensor: Tensor) -> bool:
    """A piece of a nested tensor, or of a weight that is stored as a tuple or an object. Its role is `other`."""
    if tensor.role != "other":
        return False
    holders = (key for key in tensor.where[:-1] if isinstance(key, str) and "." in key)
    return "nested" in (tensor.attributes or {}) or any(map(is_parameter_name, holders))


def _is_judged(tensor: Tensor, roles: Collection[Role]) -> bool:
    return tensor.role in roles or ("model" in roles and is_within_weights(tensor))


def is_by_design(found: NonFinite) -> bool:
    """Whether its Inf is the way in which a buffer says "no bound" or "do not attend". NaN never is."""
    tensor = found.tensor
    if found.nan or not (tensor.role in _WEIGHTS or is_within_weights(tensor)):
        return False
    if _MASK.search(tensor.name) and len(tensor.shape) > 1 and not tensor.name.endswith(("weight", "kernel")):
        return not is_parameter_name(tensor.name) or tensor.name.endswith("bias")
    return len(tensor.shape) < 2 and _BOUND.search(_leaf(tensor)) is not None


def _blemishes(found: Scan, roles: Collection[Role]) -> list[_Blemish]:
    """The model's first, in its own order."""
    listed = [_Blemish(each, _key(each), "only zeros", each.numel) for each in found.zeroed if _is_lasting(each)]
    for tensor, nan, inf in found.nonfinite:
        listed.append(_Blemish(tensor, _key(tensor), "NaN" if nan else "Inf", nan + inf))
    listed += [_Blemish(hole.tensor, _key(hole.tensor), "a hole of zeros", hole.length) for hole in holes_in(found)]
    judged = (each for each in listed if _is_judged(each.tensor, roles))
    return sorted(judged, key=lambda each: (ROLES.index(each.tensor.role), each.kind == "only zeros"))


def _is_lasting(tensor: Tensor) -> bool:
    """Whether it is a matrix that training builds up. A cache or a sum of gradients is set to zero now and then."""
    leaf = _leaf(tensor)
    is_learned = is_parameter_name(tensor.name) or _MOMENT.search(leaf) is not None
    return len(tensor.shape) > 1 and (is_learned or not _SCRATCH.search(leaf))


def _leaf(tensor: Tensor) -> str:
    """The last part of its name that is no position in a list."""
    return next((part for part in reversed(re.split(r"[./]", tensor.name.lower())) if not part.isdigit()), "")


def _key(tensor: Tensor) -> tuple[Role, str]:
    """The same in every save, though a companion's file name, which has its step, leads the names of its tensors."""
    head, slash, rest = tensor.name.partition("/")
    return tensor.role, rest if slash and "." in head else tensor.name


def flaw_in_values(
    checkpoint: Checkpoint,
    found: Scan,
    earlier: Sequence[Checkpoint],
    resources: Resources,
    roles: Collection[Role] = _JUDGED,
) -> Flaw | None:
    """Judge what a scan found. Of `earlier`, saves of the same training, only the tensors in question are read."""
    blemishes = _blemishes(found, roles)
    if not blemishes:
        return None
    damage = _never_meant(checkpoint, found, blemishes)
    if not damage:
        new, seen = _compared(blemishes, earlier, resources)
        in_blocks = {tensor for block in zeroed_blocks(checkpoint, found) for tensor in block.matrices}
        damage = [b for b in blemishes if b in new or (b.key not in seen and _is_damage_alone(b, in_blocks))]
    if not damage:
        return None
    first = damage[0]
    more = f" and {plural(len(damage) - 1, 'other tensor')}" if damage[1:] else ""
    cause = "nonfinite" if first.kind in ("NaN", "Inf") else "zeroed"
    return Flaw(cause, f"{first.kind} in {described(checkpoint, first.tensor)}{more}")


def _never_meant(checkpoint: Checkpoint, found: Scan, blemishes: Sequence[_Blemish]) -> list[_Blemish]:
    """The NaN and Inf that are damage even if every save has them."""
    meant = {each.tensor for each in found.nonfinite if is_by_design(each)}
    floats = [t for t in checkpoint.logical_tensors if t.role == "model" and t.dtype.category == "float"]
    suspects = [each for each in blemishes if each.kind in ("NaN", "Inf") and each.tensor not in meant]
    is_overrun = 2 * sum(each.tensor.role == "model" for each in suspects) > len(floats)
    return [each for each in suspects if is_overrun or _is_learned(each)]


def _is_damage_alone(blemish: _Blemish, in_zeroed_blocks: Collection[Tensor]) -> bool:
    """With no earlier save to compare with, a zeroed matrix or an Inf may be there by design."""
    tensor = blemish.tensor
    if blemish.kind == "NaN":
        return len(tensor.shape) > 1 or is_within_weights(tensor)
    return blemish.kind == "a hole of zeros" or tensor in in_zeroed_blocks


def _is_learned(blemish: _Blemish) -> bool:
    """Training never leaves these infinite on purpose. A `bias` can be a mask, of attention or of some classes."""
    tensor = blemish.tensor
    if tensor.role == "optimizer":
        return tensor.numel > 1 or blemish.kind == "NaN"
    may_be_a_mask = blemish.kind == "Inf" and tensor.name.endswith("bias") and blemish.count < tensor.numel
    return is_parameter_name(tensor.name) and not may_be_a_mask


def _compared(
    blemishes: Sequence[_Blemish], earlier: Sequence[Checkpoint], resources: Resources
) -> tuple[set[_Blemish], set[tuple[Role, str]]]:
    """The blemishes that an earlier save does not have, and the tensors that could be looked up in one."""
    keys = {each.key for each in blemishes}
    new: set[_Blemish] = set()
    seen: set[tuple[Role, str]] = set()
    for checkpoint in earlier:
        with suppress(DamagedError):
            theirs = {_key(t): t for t in checkpoint.logical_tensors if _key(t) in keys and t.has_data}
            old = set(_blemishes(scan_values(list(theirs.values()), resources), _JUDGED))
            new |= {each for each in blemishes if each.key in theirs and each not in old}
            seen |= theirs.keys()
    return new, seen


def flaw_in_names(checkpoint: Checkpoint, previous: Checkpoint, roles: Sequence[Role]) -> Flaw | None:
    """A save that has only some of the weights of the one before it, and no others, was cut short."""
    for role in () if leaves_out_frozen(checkpoint) else roles:
        ours, theirs = ({_key(t): t for t in each.tensors if t.role == role} for each in (checkpoint, previous))
        if ours.keys() < theirs.keys() and all(tensor.shape == theirs[key].shape for key, tensor in ours.items()):
            lacking = [tensor.name for key, tensor in theirs.items() if key not in ours]
            count = plural(len(lacking), "weight" if role == "model" else "EMA weight")
            return Flaw("missing_tensors", f"no {lacking[0]}, one of {count} that it lacks")
    return None


def leaves_out_frozen(checkpoint: Checkpoint) -> bool:
    """Whether it says that it holds only the weights that are trained."""
    return "frozen_left_out" in map(code_of, checkpoint.notes)


@dataclass
class Soundness:
    """Reads each save in full once, for as long as its files are unchanged."""

    resources: Resources
    verdicts: dict[tuple[Stamp, ...], Flaw | None] = field(default_factory=dict)

    def flaw_of(self, save: Entry) -> Flaw | None:
        if save.stamps in self.verdicts:
            return self.verdicts[save.stamps]
        flaw = self.read(save)
        if save.stamps and (flaw is None or flaw.error is None):  # A read that failed may succeed the next time.
            self.verdicts[save.stamps] = flaw
        return flaw

    def read(self, save: Entry, roles: Collection[Role] = _JUDGED) -> Flaw | None:
        try:
            flaws = (self._flaw_in_part(save, part, index, roles) for index, part in self.parts_of(save))
            return next(filter(None, flaws), None)
        except RefusedError:  # Such as a cluster that failed, which says nothing about the checkpoint.
            raise
        except CheckpointError as error:
            return Flaw(error.cause, error.detail, error)

    def parts_of(self, save: Entry) -> Iterator[tuple[int, Checkpoint]]:
        """The leader, with the state that lies beside it; then each companion that is read by itself, from 1 on."""
        leader = self._open(save, 0)
        yield 0, leader
        for index, companion in enumerate(save.companions, start=1):
            if lookup(leader.state, companion.path.name) is None:
                try:
                    part = self._open(save, index)
                except CheckpointError as error:
                    if error.cause not in ("not_a_checkpoint", "limit_exceeded"):  # A replay buffer may be either.
                        raise
                else:
                    yield from [(index, part)] * bool(part.tensors)

    def _flaw_in_part(self, save: Entry, checkpoint: Checkpoint, index: int, roles: Collection[Role]) -> Flaw | None:
        checkpoint.require_whole(roles if roles is _WEIGHTS else (*roles, "scheduler", "rng", "other"))
        tensors = [tensor for tensor in checkpoint.logical_tensors if _is_judged(tensor, roles)]
        found = scan(checkpoint, [tensor for tensor in tensors if tensor.has_data], self.resources)
        if found.crc_errors:
            weights = [tensor for tensor in checkpoint.tensors if tensor.role == "model" and index == 0]
            error, is_whole = found.crc_errors[0], not Ledger().mismatches(weights, self.resources)
            if not (is_whole and roles is _WEIGHTS):
                return Flaw(error.cause, error.detail, error, has_weights=is_whole)
        digests = recorded_digests(checkpoint) if roles is not _WEIGHTS else []
        for changed in mismatches(digests, self.resources) if digests else ():
            return Flaw(changed.cause, changed.detail, changed)
        flaw = self.judge(save, checkpoint, found, roles, index)
        return flaw if flaw is None or index == 0 else Flaw(flaw.cause, f"{flaw.detail} of {checkpoint.path.name}")

    def judge(
        self, save: Entry, checkpoint: Checkpoint, found: Scan, roles: Collection[Role] = _JUDGED, index: int = 0
    ) -> Flaw | None:
        """The verdict on one part of a save, whose values have been scanned already."""
        if hollow := [t.name for t in checkpoint.tensors if t.role == "model" and t.layout == "meta"]:
            return Flaw("no_data", f"no data in {hollow[0]}")
        if flaw := self._flaw_beside_previous(save, checkpoint, index):
            return flaw
        if not found.nonfinite and not found.zeroed and not holes_in(found):
            return None
        alike = [each for each in save.earlier if each.contents.structure == save.contents.structure]
        return flaw_in_values(checkpoint, found, list(self._opened(alike, index)), self.resources, roles)

    def _flaw_beside_previous(self, save: Entry, checkpoint: Checkpoint, index: int) -> Flaw | None:
        if not save.earlier or checkpoint.problems:
            return None
        previous, held = save.earlier[-1], {tensor.role for tensor in checkpoint.tensors}
        # The listing has counted the leader's weights, which mostly spares opening the save before it.
        has_fewer = "model" in held if index else previous.contents.weight_count > save.contents.weight_count
        roles = [role for role in _WEIGHTS if (has_fewer if role == "model" else role in held)]
        others = self._opened([previous], index) if roles else ()
        return next((flaw_in_names(checkpoint, other, roles) for other in others), None)

    def _opened(self, saves: Sequence[Entry], index: int) -> Iterator[Checkpoint]:
        for save in (each for each in saves if index <= len(each.companions)):
            with suppress(CheckpointError):  # Rotated away, or damaged itself.
                yield self._open(save, index)

    def _open(self, save: Entry, index: int) -> Checkpoint:
        probe = Probe(save.companions[index - 1].path if index else save.path, self.resources.max_memory)
        checkpoint = read_checkpoint(probe)
        return with_companions(checkpoint, probe) if save.companions and not index else checkpoint


def require_sound_save(save: Entry, resources: Resources) -> None:
    """Refuse to hand on a run's save whose weights are not sound. Its optimizer state does not matter."""
    flaw = Soundness(resources).read(replace(save, companions=()), _WEIGHTS)
    if flaw is not None:
        raise flaw.error or _unsound(
            save.path, flaw, "Choose another checkpoint, or run `ckpttool convert` on this path to export it anyway"
        )


def require_sound_weights(
    checkpoints: Sequence[Checkpoint], tensors: Sequence[Sequence[Tensor]], resources: Resources
) -> None:
    """Refuse to combine checkpoints if the chosen tensors of one are not sound. The others stand for its training."""
    for checkpoint, chosen in zip(checkpoints, tensors, strict=True):
        found = scan_values([tensor for tensor in chosen if tensor.has_data], resources)
        others = [each for each in checkpoints if each is not checkpoint]
        # A layer that is zero only in the first has not begun to train; anywhere else, it has been lost.
        found = replace(found, zeroed=()) if checkpoint is checkpoints[0] else found
        if flaw := flaw_in_values(checkpoint, found, others[:1], resources):
            raise _unsound(
                checkpoint.path, flaw, "Leave this checkpoint out, or leave those tensors out with --exclude"
            )


def _unsound(path: Path, flaw: Flaw, remedy: str) -> RefusedError:
    return RefusedError(path, "unsound", f"its weights are not sound: it has {flaw.detail}", remedy)
