"""The result of a diff."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ckpttool.compute.compare.records import Comparison
from ckpttool.compute.rearranging import Arrangement, Kind
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.tensor import Role, Tensor

Verdict = Literal["identical", "close", "equivalent", "different"]
Status = Literal["same", "close", "changed", "added", "removed", "reshaped", "renamed", "cast", "unchecked"]
Allowance = Literal["rename", "cast"]
MatchedBy = Literal["name", "prefix", "value", "tie", "convention"]
Matching = Literal["names", "values"]
Section = Literal["progress", "metrics", "config", "state"]


class Match(NamedTuple):
    """How a tensor of A was found in B by its values."""

    arrangement: Arrangement
    result: Comparison
    ambiguous: bool


@dataclass(frozen=True, slots=True)
class TensorDiff:
    """One tensor of A beside its counterpart in B. The statistics are None where values were not measured."""

    role: Role
    name: str  # In A, or in B if A has none.
    name_b: str | None
    status: Status
    a: Tensor | None
    b: Tensor | None
    matched_by: MatchedBy | None = None  # With "tie", one side keeps this tensor only under another name.
    compared: int = 0  # Elements.
    changed: int | None = None
    max_abs: int | float | None = None
    rel_l2: float | None = None
    cosine: float | None = None
    new_nan: int = 0  # Elements that are NaN in B and not in A.
    new_inf: int = 0
    arrangement: Arrangement | None = None  # What makes B's tensor of A's, if it was transposed, permuted or reshaped.
    ambiguous: bool = False  # Another partner, or another arrangement, would fit its values as well.

    @property
    def rearranged(self) -> Kind | None:
        return self.arrangement.kind(self.a.shape) if self.arrangement and self.a else None

    def to_json(self) -> dict[str, Any]:
        a, b = self.a, self.b
        return {
            "role": self.role, "name": self.name, "name_b": self.name_b, "status": self.status,
            "max_abs": self.max_abs, "rel_l2": self.rel_l2, "cosine": self.cosine, "changed": self.changed,
            "compared": self.compared, "new_nan": self.new_nan, "new_inf": self.new_inf, "matched_by": self.matched_by,
            "dtype": a and a.dtype, "dtype_b": b and b.dtype, "shape": a and a.shape, "shape_b": b and b.shape,
            "scheme": a and a.scheme, "scheme_b": b and b.scheme, "rearranged": self.rearranged,
            "arrangement": self.arrangement and asdict(self.arrangement), "ambiguous": self.ambiguous,
        }  # fmt: skip


@dataclass(frozen=True)
class FieldDiff:
    """A change in something other than a tensor. A side that lacks the field has None."""

    section: Section
    key: str  # Dotted. Empty where one side lacks the whole section.
    status: Literal["changed", "added", "removed"]
    a: Any
    b: Any

    def to_json(self) -> dict[str, Any]:
        return {"section": self.section, "key": self.key, "status": self.status, "a": self.a, "b": self.b}


@dataclass(frozen=True, repr=False)
class Diff:
    a: Checkpoint
    b: Checkpoint
    verdict: Verdict
    ok: bool  # Identical, close, or equivalent in ways that were allowed.
    summary: str  # The answer in words.
    tensors: tuple[TensorDiff, ...]
    fields: tuple[FieldDiff, ...]
    needs: tuple[Allowance, ...]  # What must be allowed for it to pass, where nothing else differs.
    compared: tuple[int, int]  # The elements of A and of B that were compared, tied ones counted once.
    elements: tuple[int, int]  # Out of these: all in the roles used, whatever the globs leave out.
    complete: bool = True  # False if it stopped at the first difference; `tensors` then lists what it had seen.
    notes: tuple[str, ...] = ()
    mapping: Path | None = None  # Where the pairs were saved.

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return f"<Diff {self.verdict}: {self.summary}>"

    def to_json(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "ok": self.ok,
            "summary": self.summary,
            "needs": self.needs,
            "complete": self.complete,
            **{
                key: {"path": side.path, "format": side.format, "elements": elements, "compared": compared}
                for key, side, elements, compared in zip(
                    "ab", (self.a, self.b), self.elements, self.compared, strict=True
                )
            },
            "fields": [each.to_json() for each in self.fields],
            "notes": self.notes,
            "mapping": self.mapping,
            "tensors": [each.to_json() for each in self.tensors],
        }
