"""`convert`: one checkpoint, streamed into another format."""

from __future__ import annotations

import importlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckpttool.compute.cast import Overflowed
from ckpttool.compute.renaming import NO_RENAMING, Renaming, rename_tensors, unused_rules
from ckpttool.compute.selection import DEFAULT_SELECTION, Selected, Selection, select_tensors, with_packed_weights
from ckpttool.compute.transforms import NO_TRANSFORM, Transform, cast_tensors, overflow_error, shape_tensors
from ckpttool.containers.tree_json import unwritable
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.dtypes import BY_NAME
from ckpttool.model.errors import RefusedError, usage
from ckpttool.model.notes import Note
from ckpttool.model.resources import DEFAULT_RESOURCES, Resources
from ckpttool.model.tensor import Role, Tensor
from ckpttool.ops.convert import paths as convert_paths
from ckpttool.ops.convert import quantized
from ckpttool.ops.convert.records import Conversion as Conversion
from ckpttool.ops.convert.records import FitChange
from ckpttool.ops.convert.state import Shaper
from ckpttool.ops.logical import Base, Merge, merge_adapter, schemes_of, translation_of
from ckpttool.ops.opening import load_checkpoint
from ckpttool.storage.files import PathLike, as_path, require_writable
from ckpttool.storage.outages import stops_at_outage
from ckpttool.writers.bundle import DEFAULT_PACKAGING, Bundle, Omission, Packaging, Target
from ckpttool.writers.emit import emit, require_room
from ckpttool.writers.plan import Plan

if TYPE_CHECKING:
    from ckpttool.ops.mapping import NameMapping


@stops_at_outage
def convert(
    source: PathLike | Checkpoint = ".",
    destination: PathLike | None = None,
    *,
    to: Target | None = None,
    base: Base = None,
    merge_lora: bool = False,
    mapping: PathLike | None = None,
    fit_to: PathLike | Checkpoint | None = None,
    selection: Selection = DEFAULT_SELECTION,
    renaming: Renaming = NO_RENAMING,
    transform: Transform = NO_TRANSFORM,
    packaging: Packaging = DEFAULT_PACKAGING,
    force: bool = False,
    verify: bool = False,
    dry_run: bool = False,
    resources: Resources = DEFAULT_RESOURCES,
) -> Conversion:
    """Write a checkpoint's model, or the roles that `selection` includes, in the format `to`.

    `destination` defaults to a name beside the source, and `to` to what the destination's extension says. Nothing is
    replaced without `force`. `verify` reads the output back and compares every value before it is put in place.
    However the call ends, the destination is as it was or complete.

    A LoRA adapter is merged into `base`, or with `merge_lora` into the base that it names. `mapping` is a file that
    `diff` saved, whose names and arrangements are applied. `fit_to` is a checkpoint of the model that the output must
    load into: what is missing or misshapen is taken from it, and what it lacks is dropped.
    """
    path = None if destination is None else as_path(destination)
    target = convert_paths.choose_target(to, path)
    convert_paths.require_file_name(destination or "", target)
    # Before the source is opened: it may be the very folder whose resharding was cut short.
    notes = convert_paths.recover_around(path) if path is not None and not dry_run else []
    checkpoint = source if isinstance(source, Checkpoint) else load_checkpoint(source, resources)
    if path is None:
        path = convert_paths.default_destination(checkpoint.path, target, _is_whole(selection))
        notes = [] if dry_run else convert_paths.recover_around(path)
    job = Job(path, target, selection, renaming, transform, packaging, force, verify, dry_run, resources)
    merge = merge_adapter(checkpoint, base, merge_lora, resources, may_dequantize=transform.decodes)
    if merge is not None and (_is_whole(selection) or selection.ema):
        raise usage(
            "merging a LoRA adapter gives only model weights, with no EMA or training state",
            "Leave out --include and --ema",
            checkpoint.path,
        )
    return job.aimed_at(mapping, fit_to).run(merge.checkpoint if merge else checkpoint, merge=merge, notes=notes)


def _is_whole(selection: Selection) -> bool:
    """Whether more than the model is asked for, so that the source's own tree is written."""
    return set(selection.roles(("model",))) != {"model"}


@dataclass
class _Weights:
    """The tensors as they will be written, and what became of them on the way."""

    tensors: list[Tensor] = field(default_factory=list)
    cast: int = 0
    omitted: list[Omission] = field(default_factory=list)
    fitted: tuple[FitChange, ...] = ()
    found_renaming: Renaming = NO_RENAMING
    notes: list[Note] = field(default_factory=list)


@dataclass(frozen=True)
class Job:
    """The arguments that `convert` and `average` share."""

    destination: Path
    target: Target
    selection: Selection
    renaming: Renaming
    transform: Transform
    packaging: Packaging
    force: bool
    verify: bool
    dry_run: bool
    resources: Resources
    mapping: NameMapping | None = None
    reference: Checkpoint | None = None
    approve: Callable[[], None] = field(default=lambda: None, kw_only=True)  # A check that may wait for the writing.

    def aimed_at(self, mapping: PathLike | None, fit_to: PathLike | Checkpoint | None) -> Job:
        """With the mapping read, and the checkpoint to fit opened."""
        job = self
        if (mapping is not None or fit_to is not None) and _is_whole(self.selection):
            raise usage("--mapping and --fit-to write only a model's weights", "Leave out --include")
        if mapping is not None:
            from ckpttool.ops.mapping import read_mapping

            job = replace(job, mapping=read_mapping(as_path(mapping)))
        if fit_to is not None:
            reference = fit_to if isinstance(fit_to, Checkpoint) else load_checkpoint(fit_to, self.resources)
            job = replace(job, reference=reference)
        if job.reference is not None and self.target == "hf" and self.packaging.config is None:
            from ckpttool.ops.convert import fitting

            job = replace(job, packaging=replace(self.packaging, config=fitting.config_of(job.reference)))
        return job

    def run(
        self,
        stored: Checkpoint,
        *,
        made_from: Sequence[Checkpoint] = (),
        merge: Merge | None = None,
        notes: Sequence[str],
    ) -> Conversion:
        """`made_from` lists the sources of a checkpoint that was computed from several."""
        require_writable(self.destination)
        convert_paths.require_applicable(self.packaging, self.target)
        stored = self.selection.view_of(stored)
        sources = made_from or [stored]
        checkpoint, selected, remarks = self._select(stored)
        decoded = self._decoded_schemes([merge.base] if merge else sources)
        try:
            weights = self._weights(checkpoint, selected)
            bundle, omitted = self._bundle(checkpoint, selected, weights)
            bundle = replace(bundle, dequantized=bool(decoded))
            if merge is not None:
                bundle = replace(bundle, base=merge.base.path, config_changes=merge.config_changes)
            if self.packaging.tied == "once":
                from ckpttool.ops.convert.tied_copies import with_copies_tied

                bundle, of_ties = with_copies_tied(bundle, self.packaging, self.resources)
                remarks += of_ties
            writer = importlib.import_module(f"ckpttool.writers.{self.target}")
            plan: Plan = writer.plan(bundle, self.destination, self.packaging)
        except RecursionError as error:
            raise unwritable("values that are nested too deeply to write") from error
        omitted += plan.omitted
        computed = "is an average" if made_from else "is merged" if merge else "is dequantized" if decoded else None
        self._protect(sources, plan, computed or _loss(checkpoint, plan, omitted, weights))
        old_names = self._names_to_rename(selected, made_from)
        remarks += [*unused_rules(self.renaming, old_names), *weights.notes]
        self._write(plan, bundle)
        return Conversion(
            sources=tuple(each.path for each in sources),
            path=plan.path,
            target=self.target,
            outputs=tuple(plan.folder / file.name for file in plan.files),
            bytes=plan.size,
            tensors=bundle.tensors,
            omitted=tuple(omitted),
            objects=tuple(plan.objects),
            removed=tuple(plan.folder / name for name in plan.remove),
            cast=weights.cast,
            renamed={old: new for old in old_names if (new := self.renaming.apply(old)) != old},
            notes=(*notes, *_unfinished(sources), *checkpoint.notes, *remarks, *plan.notes),
            verified=self.verify and not self.dry_run,
            dry_run=self.dry_run,
            base=bundle.base,
            dequantized=decoded,
            config=checkpoint.config if self.reference is None else self.reference.config,
            reference=self.reference.path if self.reference else None,
            fitted=weights.fitted,
            mapping=self.mapping.path if self.mapping else None,
        )

    def _protect(self, sources: Sequence[Checkpoint], plan: Plan, loss: str | None) -> None:
        if loss:
            convert_paths.protect_sources(plan, (file for each in sources for file in each.files), loss)
        if self.reference is not None:
            convert_paths.protect_sources(plan, self.reference.files, "has other weights than the reference")

    def _names_to_rename(self, selected: Selected, made_from: Sequence[Checkpoint]) -> list[str]:
        """A rule may be there for only one of the checkpoints of an average."""
        tensors = [*selected.tensors, *(tensor for each in made_from for tensor in each.tensors)]
        return [t.name for t in tensors if self.renaming and t.role in ("model", "ema")]

    def _decoded_schemes(self, sources: Sequence[Checkpoint]) -> tuple[str, ...]:
        schemes = (scheme for each in sources if self.transform.decodes for scheme in schemes_of(each))
        return tuple(dict.fromkeys(schemes))

    def _select(self, checkpoint: Checkpoint) -> tuple[Checkpoint, Selected, list[Note]]:
        """The checkpoint as it is to be written, the tensors that are chosen from it, and what to say of those."""
        if self.transform.decodes:  # A lost shard is the cause, where the scales in it would only be missed.
            checkpoint.require_whole(self.selection.roles(("model",)))
        checkpoint = quantized.dequantized_if_asked(checkpoint, self.transform, self.packaging)
        if self.target != "torch" and not _is_whole(self.selection):  # Those carry packed weights where they lie.
            checkpoint = with_packed_weights(checkpoint)
        selected = select_tensors(checkpoint, self.selection)
        checkpoint.require_whole(selected.roles)
        selected.require_matches(checkpoint)
        quantized.require_no_blocks(checkpoint.path, selected.tensors, self.transform)
        keeps_config = self.target == "hf" or _is_whole(self.selection)
        notes = list(quantized.quantization_notes(checkpoint, selected.tensors, self.transform, keeps_config))
        if self.target == "hf" and (translation := translation_of(checkpoint)):
            from ckpttool.ops.convert.original import as_original

            return as_original(checkpoint, selected, translation, builds_config=self.packaging.config is None)
        return checkpoint, selected, notes

    def _write(self, plan: Plan, bundle: Bundle) -> None:
        if self.dry_run:
            require_room(plan, force=self.force)
            return
        try:
            emit(plan, self.resources, force=self.force, verify=self.verify, approve=self.approve)
        except Overflowed as error:
            self.approve()  # Weights that have diverged are the cause, and a wider dtype would be no remedy.
            if every_tensor := overflow_error(bundle.tensors, bundle.path, self.resources):
                raise every_tensor from error
            raise

    def _weights(self, checkpoint: Checkpoint, selected: Selected) -> _Weights:
        """Renamed, mapped, shaped, fitted and cast, in that order."""
        path, result = checkpoint.path, _Weights()
        named: Sequence[Tensor] = rename_tensors(selected.tensors, self.renaming, path)
        former = [tensor.name for tensor in selected.tensors]
        if self.mapping is not None:
            from ckpttool.ops.convert.mapped import apply_mapping

            mapped = apply_mapping(
                checkpoint, named, former, self.mapping, self.selection, self.transform, self.resources
            )
            named, former = mapped.tensors, mapped.former_names
            result.omitted += mapped.omitted
            result.notes += mapped.notes(is_fitted=self.reference is not None)
        parts = quantized.protected_parts(checkpoint, self.transform)
        shaped = shape_tensors(named, former, self.transform, path, self.resources.max_memory, parts)
        if self.reference is not None and shaped:
            from ckpttool.ops.convert import fitting

            fit = fitting.fit(checkpoint, shaped, self.reference, self.resources)
            named, shaped, former, result.fitted = fit.tensors, fit.tensors, [], tuple(fit.changes)
            result.omitted += fit.omitted
            result.found_renaming = fit.renaming
        result.tensors = cast_tensors(shaped, former, self.transform, path, parts)
        result.cast = sum(old.dtype is not new.dtype for old, new in zip(named, result.tensors, strict=False))
        if self.reference is not None:
            from ckpttool.ops.convert import fitting

            needs_config = self.target == "hf" and self.packaging.config is None
            result.notes += fitting.notes(result.tensors, self.reference, self.target, needs_config=needs_config)
        return result

    def _bundle(self, checkpoint: Checkpoint, selected: Selected, weights: _Weights) -> tuple[Bundle, list[Omission]]:
        path, whole, tensors = checkpoint.path, _is_whole(self.selection), weights.tensors
        shaper = Shaper(checkpoint, tensors if self.reference is None else list(tensors), self.selection, self.renaming)
        # Extra state and module versions are of the source's own model, which a mapping leaves behind.
        with_companions = self.target == "torch" and self.mapping is None
        state = shaper.whole() if whole else shaper.flat(with_companions=with_companions)
        if self.reference is not None and with_companions:
            from ckpttool.ops.convert import fitting

            state, of_extras = fitting.with_extra_state(tensors, state, weights.found_renaming, self.reference)
            weights.fitted += tuple(of_extras)
        if not tensors and not (whole and state):
            raise _no_tensors(checkpoint, selected)
        kept = set(tensors if selected.omitted else ())
        omitted = [Omission(t.role, t.name, reason, t.nbytes) for t, reason in selected.omitted if t not in kept]
        omitted += [each for each in shaper.dropped if (each.name, self.target) != ("config", "hf")]
        omitted += weights.omitted
        bundle = Bundle(
            path=path,
            tensors=tuple(tensors),
            state=state,
            whole=whole,
            facts=_facts(checkpoint, selected.roles, tensors),
            metadata=checkpoint.metadata,
            source_files=checkpoint.files,
            part=self.selection.part,
            cast_to=BY_NAME.get(self.transform.dtype or ""),
        )
        return bundle, omitted


def _unfinished(sources: Sequence[Checkpoint]) -> list[Note]:
    unfinished = (each for each in sources if each.unfinished)
    return [Note("unfinished_save", f"{each.path} is an unfinished save: {each.unfinished}") for each in unfinished]


def _facts(checkpoint: Checkpoint, roles: Sequence[Role], tensors: Sequence[Tensor]) -> dict[str, Any]:
    names = [tensor.name for tensor in tensors if tensor.role == "model"]
    return {
        "step": checkpoint.step,
        "epoch": checkpoint.epoch,
        "metrics": dict(checkpoint.metrics),
        "config": None if checkpoint.config is None else dict(checkpoint.config),
        "parts": [part for part in checkpoint.parts if any(name.startswith(f"{part}.") for name in names)],
        "optimizers": [astuple(each) for each in checkpoint.optimizers if "optimizer" in roles],
    }


def _loss(checkpoint: Checkpoint, plan: Plan, omitted: Sequence[Omission], weights: _Weights) -> str | None:
    if checkpoint.notes and len(checkpoint.files) == 1:  # A reader notes what it has passed over.
        return f"may not hold all of it ({checkpoint.notes[0]})"
    if omitted:
        return f"leaves out {omitted[0].name}{' and more' if len(omitted) > 1 else ''}"
    if any(change.action != "renamed" for change in weights.fitted):
        return "is fitted to another model"
    if weights.cast:
        return "is cast"
    return "has objects turned into plain data" if any(each.outcome == "plain" for each in plan.objects) else None


def _no_tensors(checkpoint: Checkpoint, selected: Selected) -> RefusedError:
    others = Counter(tensor.role for tensor, reason in selected.omitted if reason == "include")
    if any(reason != "include" for _, reason in selected.omitted):
        detail, remedy = "the selection leaves no tensor to write", "See the names with `ckpttool inspect --all`"
    elif others:
        held = ", ".join(f"{count:,} {role}" for role, count in others.items())
        detail = f"it has no {' or '.join(selected.roles)} tensors to write, only {held}"
        remedy = f"Take those with --include {','.join(others)}, or --include all"
    else:
        detail, remedy = "it has no tensors to write", "See what it holds with `ckpttool inspect --all`"
    return RefusedError(checkpoint.path, "no_tensors", detail, remedy)
