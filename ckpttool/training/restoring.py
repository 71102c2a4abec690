"""Checking a checkpoint against the loop's objects, and only then loading it into them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ckpttool.model.blob import Blob
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import RefusedError
from ckpttool.model.notes import Note
from ckpttool.model.phrases import some
from ckpttool.model.tensor import Tensor
from ckpttool.model.tree import children
from ckpttool.ops.validate.given_config import check_given_config
from ckpttool.training import fitting, parts, stored
from ckpttool.training.parts import Key, Parts
from ckpttool.training.plain_parts import PlainValue
from ckpttool.training.randomness import set_random_state
from ckpttool.training.tiles import Spread, may_be_sharded, read_sharded
from ckpttool.training.values import from_tree

_REBUILD = "Build it as before, leave it out with only=, or load what fits with strict=False"


class Restoration:
    """What one rank is to load. Nothing changes before `apply`. Unless it is `strict`, a misfit is only a note."""

    def __init__(self, checkpoint: Checkpoint, wanted: Parts, *, strict: bool, rank: int) -> None:
        self._checkpoint, self._path, self._own = checkpoint, checkpoint.path, stored.own_state(checkpoint)
        self._wanted, self._strict, self._rank = wanted, strict, rank
        self._dicts: dict[str, Any] = {}
        self._rng: Mapping[str, Any] | None = None
        self._verified: set[Blob] = set()
        self.step = int(checkpoint.step or 0)
        self.frozen: Mapping[str, Mapping[str, str]] = self._own.get("frozen", {}) if self._own else {}
        self.history: Mapping[str, Any] | None = None
        self.notes: list[Note] = []

    def check_config(self, config: Mapping[str, Any], required: Sequence[str]) -> None:
        """The fields that shape a model or are required must be the same. Others that have changed get a note."""
        if not config or not (self._checkpoint.config or required):
            return
        check = check_given_config(self._checkpoint, config, required)

        def listed(verdict: str) -> str:
            fields = (each for each in check.fields if each.verdict == verdict)
            return ", ".join(f"{each.key} was saved as {each.saved!r} and is now {each.given!r}" for each in fields)

        if check.status == "fail" and (check.cause == "config_mismatch" or required):
            detail = f"the config does not match: {listed('differs')}" if listed("differs") else check.message
            remedy = "Go back to the saved settings, or train in another folder"
            error = RefusedError(self._path, "config_mismatch", detail.rstrip("."), remedy)
            differing = [each.key for each in check.fields if each.verdict == "differs"]
            if check.cause != "config_mismatch" or self._is_any_required(differing, config, required):
                raise error
            self._object(error, "it is loaded all the same")
        if listed("note"):
            self.notes.append(Note("config_changed", f"the config has changed since {self._path}: {listed('note')}"))

    def _is_any_required(self, differing: Sequence[str], config: Mapping[str, Any], required: Sequence[str]) -> bool:
        """A required field is one that differs only because it is required, or that `required` spells out."""
        unasked = check_given_config(self._checkpoint, config, ()).fields
        shaping = {each.key for each in unasked if each.verdict == "differs"}
        return any(key not in shaping or any(f".{each}." in f".{key}." for each in required) for key in differing)

    def check_frozen(self, unlike: Sequence[Key]) -> None:
        """`unlike` are the live weights that differ from those which the checkpoint left out."""
        if unlike:
            names = some(["/".join(key) for key in unlike], fitting.NAMED_AT_MOST)
            detail = f"it holds only what trained, and was saved with other frozen weights than these: {names}"
            remedy = "Load the same base weights, in the same dtype, before resume()"
            self._object(RefusedError(self._path, "frozen_mismatch", detail, remedy), "they stay as they are")

    def read_parts(self) -> None:
        trees, absence = stored.stored_parts(self._checkpoint, self._wanted, self._rank)
        if absence is not None:
            self._object(absence, "the other parts are loaded")
        # Models first: their names say best what has changed, and an optimizer would only echo it.
        for name in sorted(trees, key=lambda each: not parts.is_network(each, self._wanted[each])):
            part = self._wanted[name]
            if parts.is_network(name, part) and isinstance(trees[name], Mapping):
                self._read_network(name, part, trees[name])
            elif fitting.has_slots(part, trees[name]):
                self._read_optimizer(name, part, trees[name])
            else:
                self._read_other(name, part, trees[name])
        if self._own is not None:
            self.history = from_tree(self._own["history"], self._path)

    def read_random_state(self, ranks: int) -> None:
        if self._own is not None:
            saved = self._own["rng"]
            self._rng = from_tree(saved[self._rank], self._path) if self._rank < len(saved) else None
            if len(saved) != ranks:
                text = (
                    f"{self._path} was saved by {len(saved)} ranks and there are now {ranks}, so training will not "
                    "repeat exactly; a rank that is new keeps its own random state"
                )
                self.notes.append(Note("ranks_changed", text))

    def apply(self) -> None:
        names = [name for name in self._wanted if name in self._dicts]
        for done, name in enumerate(names):
            try:
                self._wanted[name].load_state_dict(self._dicts.pop(name))
            except Exception as error:
                detail = f"{name}.load_state_dict() failed with {type(error).__name__}: {error}"
                detail += f"; {', '.join(names[:done])} had been restored by then" if done else ""
                raise RefusedError(self._path, "cannot_restore", detail, "Leave that part out with only=") from error
        if self._rng is not None:  # Last, as loading may draw random numbers.
            set_random_state(self._rng)

    def _object(self, error: RefusedError, consequence: str) -> None:
        if self._strict:
            raise error
        self.notes.append(Note(error.cause, f"{self._path}: {error.detail}; {consequence}"))

    def _misfit(self, cause: str, name: str, misfits: Sequence[str], consequence: str) -> None:
        detail = f"the saved {name} does not fit: {some(misfits, fitting.NAMED_AT_MOST)}"
        self._object(RefusedError(self._path, cause, detail, _REBUILD), consequence)

    def _read(self, tree: Any, spreads: Mapping[Tensor, Spread]) -> Any:
        sharded = {tensor: read_sharded(tensor, spread, self._verified) for tensor, spread in spreads.items()}
        return from_tree(tree, self._path, sharded)

    def _read_network(self, name: str, part: Any, tree: Any) -> None:
        unread = {each: each for _, each in children(tree) if isinstance(each, Tensor)}
        fit = fitting.WeightsFit(self._path, name, part, from_tree(tree, self._path, unread), self.frozen.get(name, ()))
        if error := fit.misfit():
            self._object(error, "its other weights are loaded" if fit.fitting() else "none of it is loaded")
        values = fit.fitting()
        values |= self._read({key: each for key, each in values.items() if isinstance(each, Tensor)}, fit.spreads())
        self._dicts[name] = fit.state_dict(values)

    def _read_optimizer(self, name: str, part: Any, tree: Any) -> None:
        is_checked = fitting.loads_as_torch_does(part)
        if is_checked and (misfits := fitting.group_misfits(part, tree, self._saved_kind(name))):
            self._misfit("optimizer_mismatch", name, misfits, "none of it is loaded")
            return
        saved = self._read(tree, dict(fitting.optimizer_spreads(part, tree)))
        if is_checked and (slots := fitting.slot_misfits(part, saved)):
            self._misfit("optimizer_mismatch", name, [text for _, text in slots], "those parameters start afresh")
            for key, _ in slots:
                saved["state"].pop(key, None)
        self._dicts[name] = saved

    def _saved_kind(self, name: str) -> str | None:
        return self._own["classes"].get(name) if self._own else None

    def _read_other(self, name: str, part: Any, tree: Any) -> None:
        has_fixed_shapes = part.is_learned if isinstance(part, PlainValue) else parts.is_average(name, part)
        # Not asked without need: a data loader's state_dict() may start its workers.
        live = part.state_dict() if has_fixed_shapes or (may_be_sharded() and stored.has_floats(tree)) else None
        saved = self._read(tree, dict(fitting.spreads_in(tree, live)))
        if has_fixed_shapes and (misfits := fitting.shape_misfits(saved, live, name)):
            self._misfit("key_mismatch", name, misfits, "none of it is loaded")
        else:
            self._dicts[name] = saved
