"""`convert`: one checkpoint, streamed into another format."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from dataclasses import replace

from ckpttool.compute.cast import Overflowed
from ckpttool.compute.renaming import NO_RENAMING, Renaming, unused_rules
from ckpttool.compute.selection import DEFAULT_SELECTION, Selected, Selection, select_tensors, with_packed_weights
from ckpttool.compute.transforms import NO_TRANSFORM, Transform, overflow_error
from ckpttool.containers.tree_json import unwritable
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import usage
from ckpttool.model.notes import Note
from ckpttool.model.resources import DEFAULT_RESOURCES, Resources
from ckpttool.ops.convert import paths as convert_paths
from ckpttool.ops.convert import quantized
from ckpttool.ops.convert.bundling import bundle_of
from ckpttool.ops.convert.job import Job, is_whole
from ckpttool.ops.convert.records import Conversion as Conversion
from ckpttool.ops.convert.weights import Weights, weights_of
from ckpttool.ops.logical import Base, Merge, merge_adapter, schemes_of, translation_of
from ckpttool.ops.opening import load_checkpoint
from ckpttool.storage.files import PathLike, as_path, require_writable
from ckpttool.storage.outages import stops_at_outage
from ckpttool.writers.bundle import DEFAULT_PACKAGING, Bundle, Omission, Packaging, Target
from ckpttool.writers.emit import emit, require_room
from ckpttool.writers.plan import Plan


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
        path = convert_paths.default_destination(checkpoint.path, target, is_whole(selection))
        notes = [] if dry_run else convert_paths.recover_around(path)
    job = Job(path, target, selection, renaming, transform, packaging, force, verify, dry_run, resources)
    merge = merge_adapter(checkpoint, base, merge_lora, resources, may_dequantize=transform.decodes)
    if merge is not None and (is_whole(selection) or selection.ema):
        raise usage(
            "merging a LoRA adapter gives only model weights, with no EMA or training state",
            "Leave out --include and --ema",
            checkpoint.path,
        )
    return carry_out(job.aimed_at(mapping, fit_to), merge.checkpoint if merge else checkpoint, merge=merge, notes=notes)


def carry_out(
    job: Job,
    stored: Checkpoint,
    *,
    made_from: Sequence[Checkpoint] = (),
    merge: Merge | None = None,
    notes: Sequence[str],
) -> Conversion:
    """`made_from` lists the sources of a checkpoint that was computed from several."""
    require_writable(job.destination)
    convert_paths.require_applicable(job.packaging, job.target)
    stored = job.selection.view_of(stored)
    sources = made_from or [stored]
    checkpoint, selected, remarks = _select(job, stored)
    decoded = _decoded_schemes(job, [merge.base] if merge else sources)
    try:
        weights = weights_of(job, checkpoint, selected)
        bundle, omitted = bundle_of(job, checkpoint, selected, weights)
        bundle = replace(bundle, dequantized=bool(decoded))
        if merge is not None:
            bundle = replace(bundle, base=merge.base.path, config_changes=merge.config_changes)
        if job.packaging.tied == "once":
            from ckpttool.ops.convert.tied_copies import with_copies_tied

            bundle, of_ties = with_copies_tied(bundle, job.packaging, job.resources)
            remarks += of_ties
        writer = importlib.import_module(f"ckpttool.writers.{job.target}")
        plan: Plan = writer.plan(bundle, job.destination, job.packaging)
    except RecursionError as error:
        raise unwritable("values that are nested too deeply to write") from error
    omitted += plan.omitted
    computed = "is an average" if made_from else "is merged" if merge else "is dequantized" if decoded else None
    _protect(job, sources, plan, computed or _loss(checkpoint, plan, omitted, weights))
    old_names = _names_to_rename(job, selected, made_from)
    remarks += [*unused_rules(job.renaming, old_names), *weights.notes]
    _write(job, plan, bundle)
    return Conversion(
        sources=tuple(each.path for each in sources),
        path=plan.path,
        target=job.target,
        outputs=tuple(plan.folder / file.name for file in plan.files),
        bytes=plan.size,
        tensors=bundle.tensors,
        omitted=tuple(omitted),
        objects=tuple(plan.objects),
        removed=tuple(plan.folder / name for name in plan.remove),
        cast=weights.cast,
        renamed={old: new for old in old_names if (new := job.renaming.apply(old)) != old},
        notes=(*notes, *_unfinished(sources), *checkpoint.notes, *remarks, *plan.notes),
        verified=job.verify and not job.dry_run,
        dry_run=job.dry_run,
        base=bundle.base,
        dequantized=decoded,
        config=checkpoint.config if job.reference is None else job.reference.config,
        reference=job.reference.path if job.reference else None,
        fitted=weights.fitted,
        mapping=job.mapping.path if job.mapping else None,
    )


def _protect(job: Job, sources: Sequence[Checkpoint], plan: Plan, loss: str | None) -> None:
    if loss:
        convert_paths.protect_sources(plan, (file for each in sources for file in each.files), loss)
    if job.reference is not None:
        convert_paths.protect_sources(plan, job.reference.files, "has other weights than the reference")


def _names_to_rename(job: Job, selected: Selected, made_from: Sequence[Checkpoint]) -> list[str]:
    """A rule may be there for only one of the checkpoints of an average."""
    if not job.renaming:
        return []
    tensors = [*selected.tensors, *(tensor for each in made_from for tensor in each.tensors)]
    return [t.name for t in tensors if t.role in ("model", "ema")]


def _decoded_schemes(job: Job, sources: Sequence[Checkpoint]) -> tuple[str, ...]:
    schemes = (scheme for each in sources if job.transform.decodes for scheme in schemes_of(each))
    return tuple(dict.fromkeys(schemes))


def _select(job: Job, checkpoint: Checkpoint) -> tuple[Checkpoint, Selected, list[Note]]:
    """The checkpoint as it is to be written, the tensors that are chosen from it, and what to say of those."""
    if job.transform.decodes:  # A lost shard is the cause, where the scales in it would only be missed.
        checkpoint.require_whole(job.selection.roles(("model",)))
    checkpoint = quantized.dequantized_if_asked(checkpoint, job.transform, job.packaging)
    if job.target != "torch" and not is_whole(job.selection):  # Those carry packed weights where they lie.
        checkpoint = with_packed_weights(checkpoint)
    selected = select_tensors(checkpoint, job.selection)
    checkpoint.require_whole(selected.roles)
    selected.require_matches(checkpoint)
    quantized.require_no_blocks(checkpoint.path, selected.tensors, job.transform)
    keeps_config = job.target == "hf" or is_whole(job.selection)
    notes = list(quantized.quantization_notes(checkpoint, selected.tensors, job.transform, keeps_config))
    if job.target == "hf" and (translation := translation_of(checkpoint)):
        from ckpttool.ops.convert.original import as_original

        return as_original(checkpoint, selected, translation, builds_config=job.packaging.config is None)
    return checkpoint, selected, notes


def _write(job: Job, plan: Plan, bundle: Bundle) -> None:
    if job.dry_run:
        require_room(plan, force=job.force)
        return
    try:
        emit(plan, job.resources, force=job.force, verify=job.verify, approve=job.approve)
    except Overflowed as error:
        job.approve()  # Weights that have diverged are the cause, and a wider dtype would be no remedy.
        if every_tensor := overflow_error(bundle.tensors, bundle.path, job.resources):
            raise every_tensor from error
        raise


def _unfinished(sources: Sequence[Checkpoint]) -> list[Note]:
    unfinished = (each for each in sources if each.unfinished)
    return [Note("unfinished_save", f"{each.path} is an unfinished save: {each.unfinished}") for each in unfinished]


def _loss(checkpoint: Checkpoint, plan: Plan, omitted: Sequence[Omission], weights: Weights) -> str | None:
    if checkpoint.notes and len(checkpoint.files) == 1:  # A reader notes what it has passed over.
        return f"may not hold all of it ({checkpoint.notes[0]})"
    if omitted:
        return f"leaves out {omitted[0].name}{' and more' if len(omitted) > 1 else ''}"
    if any(change.action != "renamed" for change in weights.fitted):
        return "is fitted to another model"
    if weights.cast:
        return "is cast"
    return "has objects turned into plain data" if any(each.outcome == "plain" for each in plan.objects) else None
