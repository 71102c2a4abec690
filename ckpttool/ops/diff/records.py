"""The result of a diff."""

from __future__ import annotations

import struct
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, make_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, cast

from ckpttool.compute.compare.records import Comparison, Distance
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.lazy import Mapped, made_whole
from ckpttool.model.tensor import Role, Tensor

if TYPE_CHECKING:
    from ckpttool.compute.rearranging import Arrangement, Kind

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


SAME_BYTES = Distance()
_PACKED = struct.Struct("=I5d")  # The figures, and the two sums that the distance of several tensors together needs.


def packed(distance: Distance) -> bytes | Distance:
    """In a fifth of the room, unless it is out of the ordinary."""
    if not distance.is_ordinary or distance.changed >> 32:
        return distance
    return _PACKED.pack(distance.changed, *distance.statistics(), distance.aa, distance.gaps)


@dataclass(frozen=True, slots=True, repr=False)
class TensorDiff:
    """One tensor of A beside its counterpart in B. The statistics are None where values were not measured."""

    name: str  # In A, or in B if A has none.
    status: Status
    a: Tensor | None
    b: Tensor | None
    # With the match, where values were searched.
    paired: MatchedBy | tuple[MatchedBy, Match] | None = field(default=None, hash=False)
    measured: bytes | Distance | None = field(default=None, hash=False)

    def __repr__(self) -> str:
        shown = "role", "name", "name_b", "status", "changed", "max_abs", "rel_l2", "cosine"
        return f"TensorDiff({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return TensorDiff, (self.name, self.status, self.a, self.b, self.paired, self.measured)

    @property
    def role(self) -> Role:
        tensor = self.a or self.b
        assert tensor is not None
        return tensor.role

    @property
    def matched_by(self) -> MatchedBy | None:
        """With "tie", one side keeps this tensor only under another name."""
        return self.paired[0] if isinstance(self.paired, tuple) else self.paired

    @property
    def match(self) -> Match | None:
        return self.paired[1] if isinstance(self.paired, tuple) else None

    @property
    def name_b(self) -> str | None:
        return None if self.b is None else self.b.name

    @property
    def compared(self) -> int:
        """Elements."""
        return min(self.a.numel, self.b.numel) if self.measured and self.a and self.b else 0

    @property
    def figures(self) -> tuple[Any, ...]:
        """Begins with `changed`, `max_abs`, `rel_l2` and `cosine`."""
        measured = self.measured
        if isinstance(measured, bytes):
            return _PACKED.unpack(measured)
        if measured is None:
            return None, None, None, None
        if measured.changed and self.a and self.a.dtype.category == "bits":
            return measured.changed, None, None, None
        return measured.changed, *measured.statistics()

    @property
    def changed(self) -> int | None:
        return cast("int | None", self.figures[0])

    @property
    def max_abs(self) -> int | float | None:
        return cast("float | None", self.figures[1])

    @property
    def rel_l2(self) -> float | None:
        return cast("float | None", self.figures[2])

    @property
    def cosine(self) -> float | None:
        return cast("float | None", self.figures[3])

    @property
    def new_nan(self) -> int:
        """Elements that are NaN in B and not in A."""
        return self.measured.new_nan if isinstance(self.measured, Distance) else 0

    @property
    def new_inf(self) -> int:
        return self.measured.new_inf if isinstance(self.measured, Distance) else 0

    @property
    def arrangement(self) -> Arrangement | None:
        """What makes B's tensor of A's, if it was transposed, permuted or reshaped."""
        return self.match.arrangement if self.match and self.a and self.match.arrangement.kind(self.a.shape) else None

    @property
    def ambiguous(self) -> bool:
        """Whether another partner, or another arrangement, would fit its values as well."""
        return self.match is not None and self.match.ambiguous

    @property
    def rearranged(self) -> Kind | None:
        return self.arrangement.kind(self.a.shape) if self.arrangement and self.a else None

    def to_json(self) -> dict[str, Any]:
        a, b, (changed, max_abs, rel_l2, cosine, *_) = self.a, self.b, self.figures
        return {
            "role": self.role, "name": self.name, "name_b": self.name_b, "status": self.status,
            "max_abs": max_abs, "rel_l2": rel_l2, "cosine": cosine, "changed": changed,
            "compared": self.compared, "new_nan": self.new_nan, "new_inf": self.new_inf, "matched_by": self.matched_by,
            "dtype": a and a.dtype, "dtype_b": b and b.dtype, "shape": a and a.shape, "shape_b": b and b.shape,
            "scheme": a and a.scheme, "scheme_b": b and b.scheme, "rearranged": self.rearranged,
            "arrangement": self.arrangement and asdict(self.arrangement), "ambiguous": self.ambiguous,
        }  # fmt: skip


# `dataclasses.asdict` gives what an entry says, and not how it is kept.
_SAID = (
    "role", "name", "name_b", "status", "a", "b", "matched_by", "compared", "changed", "max_abs", "rel_l2", "cosine",
    "new_nan", "new_inf", "arrangement", "ambiguous",
)  # fmt: skip
TensorDiff.__dataclass_fields__ = vars(make_dataclass("Said", _SAID, init=False, repr=False, eq=False))[
    "__dataclass_fields__"
]


def joint_rel_l2(entries: Iterable[TensorDiff]) -> float:
    """The relative L2 distance of these tensors together."""
    total, squares, gaps = Distance(), 0.0, 0.0
    for entry in entries:
        if isinstance(entry.measured, bytes):
            figures = _PACKED.unpack(entry.measured)
            squares, gaps = squares + figures[4], gaps + figures[5]
        elif entry.measured is not None and entry.measured is not SAME_BYTES:
            total.add(entry.measured)
    total.add(Distance(changed=int(gaps > 0), aa=squares, gaps=gaps))
    return total.statistics()[1]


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
        return made_whole(self.lazy_json())

    def lazy_json(self) -> dict[str, Any]:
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
            "tensors": Mapped(TensorDiff.to_json, self.tensors),
        }
