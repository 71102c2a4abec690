"""The weights against a reference: another checkpoint, or a fingerprint."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ckpttool.compute import hashing
from ckpttool.model.phrases import plural, some
from ckpttool.model.resources import Resources
from ckpttool.model.tensor import Tensor
from ckpttool.model.ties import tied_groups
from ckpttool.ops.validate.renames import Shapes, suggest_renaming
from ckpttool.ops.validate.results import Check, Outcomes


def check_against(outcomes: Outcomes, tensors: Sequence[Tensor], reference: Sequence[Tensor], label: str) -> Check:
    if not reference:
        return outcomes.not_run(f"{label} has no weights to compare with")
    have, want = _by_name(tensors), _by_name(reference)
    left_out = _tied_and_left_out(have, want), _tied_and_left_out(want, have)
    have = {name: tensor for name, tensor in have.items() if name not in left_out[0]}
    want = {name: tensor for name, tensor in want.items() if name not in left_out[1]}
    shared = [(name, tensor, want[name]) for name, tensor in have.items() if name in want]
    faults = {
        "missing": [name for name in want if name not in have],
        "unexpected": [name for name in have if name not in want],
        "wrong shape": [
            f"{name} is {list(a.shape)}, not {list(b.shape)}" for name, a, b in shared if a.shape != b.shape
        ],
        "wrong dtype": [f"{name} is {a.dtype}, not {b.dtype}" for name, a, b in shared if a.dtype != b.dtype],
    }
    if any(faults.values()):
        shapes = [{name: tensor.shape for name, tensor in side.items()} for side in (have, want)]
        return key_mismatch(outcomes, f"the tensors do not match {label}", faults, *shapes)
    tied = sorted(left_out[0] | left_out[1])
    aside = f" ({some(tied)}: tied, and stored on one side only)" if tied else ""
    return outcomes.passed(f"the names, shapes and dtypes of {plural(len(shared), 'tensor')} match {label}{aside}")


def key_mismatch(outcomes: Outcomes, lead: str, faults: Mapping[str, list[str]], have: Shapes, want: Shapes) -> Check:
    """The failure for lists of faults by kind, with the renaming that would mend them if there is one."""
    summary = "; ".join(_in_words(kind, found) for kind, found in faults.items() if found)
    fix = suggest_renaming(have, want)
    details = [f"{kind}: {each}" for kind, found in faults.items() for each in found]
    return outcomes.failed("key_mismatch", f"{lead}: {summary}" + (f". {fix}." if fix else ""), details)


def _in_words(kind: str, found: Sequence[str]) -> str:
    """As in "26 keys have the wrong dtype (for example, a.weight is bfloat16, not float32)"."""
    one, many = ("has the", "have the") if kind.startswith("wrong ") else ("is", "are")
    verb, example = (many, "for example, ") if found[1:] else (one, "")
    return f"{plural(len(found), 'key')} {verb} {kind} ({example}{found[0]})"


def _by_name(tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return {tensor.name if tensor.role == "model" else f"{tensor.role}:{tensor.name}": tensor for tensor in tensors}


def _tied_and_left_out(side: Mapping[str, Tensor], other: Mapping[str, Tensor]) -> set[str]:
    """The names that the other side lacks, where it has the same tensor under a name that is tied to them."""
    names = {tensor: name for name, tensor in side.items()}
    groups = ({names[tensor] for tensor in group} for group in tied_groups(side.values()))
    return {name for group in groups if group & other.keys() for name in group - other.keys()}


def check_fingerprint(outcomes: Outcomes, tensors: Sequence[Tensor], expected: str, resources: Resources) -> Check:
    weights = [tensor for tensor in tensors if tensor.role == "model"]
    found = hashing.fingerprint(weights, hashing.hash_tensors(weights, resources), resources)
    if found is None:
        return outcomes.not_run("some weights have no values to hash" if weights else "there are no weights")
    if expected.strip().lower() in (found, found.partition(":")[2]):
        return outcomes.passed(f"the fingerprint is {found}")
    return outcomes.failed("fingerprint_mismatch", f"the fingerprint is {found}, not {expected}")
