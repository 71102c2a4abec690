"""`average`: the mean of several checkpoints' weights, written to any target."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

from ckpttool.compute.averaging import mean_of
from ckpttool.compute.renaming import NO_RENAMING, Renaming, flags_to_match
from ckpttool.compute.selection import DEFAULT_SELECTION, Selection, is_packed, select_tensors, with_packed_weights
from ckpttool.compute.transforms import NO_TRANSFORM, Transform, densified
from ckpttool.compute.watching import Watch
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import RefusedError, usage
from ckpttool.model.history import Mode
from ckpttool.model.resources import DEFAULT_RESOURCES, Resources
from ckpttool.model.tensor import MODEL, Tensor
from ckpttool.ops import latest_best
from ckpttool.ops.convert import paths as convert_paths
from ckpttool.ops.convert.job import Job
from ckpttool.ops.convert.operation import Conversion, carry_out
from ckpttool.ops.convert.quantized import dequantized_if_asked
from ckpttool.ops.listing import find_runs
from ckpttool.ops.logical import require_decoded
from ckpttool.ops.opening import load_checkpoint
from ckpttool.ops.soundness import require_sound_weights
from ckpttool.sources.derived import Elementwise
from ckpttool.storage.files import PathLike, as_path
from ckpttool.storage.outages import stops_at_outage
from ckpttool.writers.bundle import DEFAULT_PACKAGING, Packaging, Target

_Weights = dict[str, dict[str, Tensor]]  # By role, and by name as it will be written.
_ONE_MODEL = "Average checkpoints of one model, or leave that tensor out with --exclude"


@stops_at_outage
def average(
    sources: PathLike | Sequence[PathLike | Checkpoint],
    destination: PathLike,
    *,
    last: int | None = None,
    best: int | None = None,
    metric: str | None = None,
    mode: Mode | None = None,
    patterns: Sequence[str] = (),
    metrics_file: PathLike | None = None,
    weights: Sequence[float] | None = None,
    to: Target | None = None,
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
    """Write the mean of the weights of several checkpoints, or of a run's `last` or `best` few.

    Sums are taken in float64. `weights` go with the checkpoints in the order given, or a run's oldest first, and are
    divided by their sum. Integer tensors, and any state that `selection` includes, are those of the newest
    checkpoint. The other arguments are those of `convert`; a destination with no known extension is an hf folder.
    """
    path = as_path(destination)
    target = convert_paths.choose_target(to, path, fallback="hf")
    convert_paths.require_file_name(destination, target)
    given = [sources] if isinstance(sources, (str, os.PathLike)) else list(sources)
    chosen = _choose(given, last, best, metric, mode, patterns, metrics_file, resources)
    shares = _shares(weights, len(chosen))
    notes = [] if dry_run else convert_paths.recover_around(path)
    stored = [each if isinstance(each, Checkpoint) else load_checkpoint(each, resources) for each in chosen]
    checkpoints = [_plain(selection.view_of(each), transform, packaging) for each in stored]
    latest = _oldest_first(checkpoints)[-1] if last is None and best is None else len(checkpoints) - 1
    columns = _columns(checkpoints, latest, lambda each: _weights_of(each, selection, renaming, transform))
    watch = Watch()
    tensors = _with_means(checkpoints[latest], columns[latest], _means(columns, latest, shares, watch), transform)
    approve = partial(_require_sound, checkpoints, columns, shares, watch, resources)
    job = Job(
        path, target, selection, renaming, transform, packaging, force, verify, dry_run, resources, approve=approve
    )
    mean = replace(checkpoints[latest], tensors=tensors, metrics={})
    return carry_out(job.aimed_at(mapping, fit_to), mean, made_from=stored, notes=notes)


def _columns(
    checkpoints: Sequence[Checkpoint], latest: int, weights_of: Callable[[Checkpoint], _Weights]
) -> list[list[Tensor]]:
    """Each checkpoint's weights, in the order of the newest one's."""
    reference, columns = weights_of(checkpoints[latest]), []
    for index, checkpoint in enumerate(checkpoints):
        model = reference if index == latest else weights_of(checkpoint)
        _require_same_names(checkpoint, model, checkpoints[latest], reference)
        columns.append([model[role][name] for role, named in reference.items() for name in named])
    for checkpoint, column in zip(checkpoints, columns, strict=True):
        _require_alike(checkpoint, column, checkpoints[latest], columns[latest])
    return columns


def _means(columns: Sequence[Sequence[Tensor]], latest: int, shares: Sequence[float], watch: Watch) -> Iterator[Tensor]:
    """One for each of the newest checkpoint's weights. Those that are not averaged stand for themselves."""
    mean = Elementwise(lambda like, *terms: mean_of([watch.over(term) for term in terms], shares, like))
    for terms in zip(*columns, strict=True):
        like = terms[latest]
        yield mean(like, *terms) if like.dtype.category in ("float", "complex") else like


def _with_means(
    newest: Checkpoint, weights: Sequence[Tensor], means: Iterable[Tensor], transform: Transform
) -> tuple[Tensor, ...]:
    """All its tensors, under their stored roles and names, since the job selects and renames them again."""
    mean_for = dict(zip(weights, means, strict=True))
    tensors = [mean_for.pop(tensor, tensor) for tensor in newest.tensors]
    # Those that are left were copied on the way, to be renamed or made dense.
    by_place = {(weight.where, weight.source): mean for weight, mean in mean_for.items()}
    for index, tensor in enumerate(newest.tensors if by_place else ()):
        if tensors[index] is tensor:
            t = densified(tensor) if transform.densify and tensor.role in ("model", "ema") else tensor
            tensors[index] = by_place.get((t.where, t.source), t).placed(t.role, t.name, t.where)
    return tuple(tensors)


def _choose(
    given: Sequence[PathLike | Checkpoint],
    last: int | None,
    best: int | None,
    metric: str | None,
    mode: Mode | None,
    patterns: Sequence[str],
    metrics_file: PathLike | None,
    resources: Resources,
) -> Sequence[PathLike | Checkpoint]:
    if best is None and (metric, mode, metrics_file) != (None, None, None):
        raise usage("--metric, --mode and --metrics-file do nothing without --best", "Add --best N, or leave them out")
    if last is None and best is None:
        if patterns:
            raise usage("--pattern does nothing without --last or --best", "Add --last N or --best N")
        if len(given) < 2:
            raise usage("an average needs several checkpoints", "Give two or more, or a run with --last N or --best N")
        return given
    count = last or best or 0
    if (last is not None and best is not None) or count < 1 or len(given) > 1:
        raise usage(
            "--last and --best need exactly one run folder, and cannot be combined",
            "Write it as in `ckpttool average RUN --last 5`",
        )
    run = given[0] if given else "."
    found = find_runs(run.path if isinstance(run, Checkpoint) else run, patterns, metrics_file, resources)
    return (
        latest_best.best_paths(found, count, metric, mode) if last is None else latest_best.newest_paths(found, count)
    )


def _shares(weights: Sequence[float] | None, count: int) -> list[float]:
    if weights is None:
        return [1.0] * count
    if len(weights) != count:
        raise usage(f"--weights has {len(weights):,} numbers for {count:,} checkpoints", "Give one for each, in order")
    if not all(math.isfinite(weight) and weight >= 0 for weight in weights) or not 0 < sum(weights) < math.inf:
        raise usage("--weights must be finite, not negative, and not all zero", "Give numbers such as 1,2,3")
    return [float(weight) for weight in weights]


def _oldest_first(checkpoints: Sequence[Checkpoint]) -> list[int]:
    """Their places, by the counters that all of them have; failing that, and among equals, as they were given."""
    counters = [name for name in ("step", "epoch") if all(getattr(each, name) is not None for each in checkpoints)]
    return sorted(range(len(checkpoints)), key=lambda index: [getattr(checkpoints[index], name) for name in counters])


def _require_sound(
    checkpoints: Sequence[Checkpoint],
    columns: Sequence[Sequence[Tensor]],
    shares: Sequence[float],
    watch: Watch,
    resources: Resources,
) -> None:
    """One NaN would spread to the mean. A checkpoint with a weight of zero is not in it."""
    used = [index for index in _oldest_first(checkpoints) if shares[index]]
    suspects = [[tensor for tensor in columns[index] if not watch.has_cleared(tensor)] for index in used]
    require_sound_weights([checkpoints[index] for index in used], suspects, resources)


def _plain(checkpoint: Checkpoint, transform: Transform, packaging: Packaging) -> Checkpoint:
    """The mean of codes under the mean of scales would be neither model, nor their mean."""
    if not transform.decodes and checkpoint.quantization:
        checkpoint.require_whole(MODEL)
        checkpoint.quantization.require_decodable()
        raise _quantized(checkpoint, checkpoint.quantization.weights[0].values)
    return dequantized_if_asked(checkpoint, transform, packaging)


def _quantized(checkpoint: Checkpoint, weight: Tensor) -> RefusedError:
    detail = f"{weight.name} is quantized ({weight.scheme}), and quantized weights cannot be averaged as they are"
    return RefusedError(checkpoint.path, "cannot_average", detail, "Add --dequantize to average the values")


def _weights_of(checkpoint: Checkpoint, selection: Selection, renaming: Renaming, transform: Transform) -> _Weights:
    selected = select_tensors(with_packed_weights(checkpoint), selection)
    checkpoint.require_whole([role for role in selected.roles if role in ("model", "ema")])
    found: _Weights = {"model": {}, "ema": {}}
    for tensor in selected.tensors:
        if tensor.role not in ("model", "ema"):
            continue
        if is_packed(tensor):
            detail, remedy = f"{tensor.name} is packed in a quantized layer", "Average the models before quantizing"
            raise RefusedError(checkpoint.path, "cannot_average", detail, remedy)
        tensor = densified(tensor) if transform.densify else tensor
        if tensor.layout == "quantized" and not transform.decodes:
            raise _quantized(checkpoint, tensor)
        if tensor.layout != "dense" or tensor.dtype.category == "bits":
            require_decoded(checkpoint.path, [tensor])
            can_densify = tensor.has_data and tensor.layout != "dense"
            detail = f"{tensor.name} is {tensor.layout} {tensor.dtype}, and cannot be averaged"
            remedy = "Add --densify" if can_densify else "Leave it out with --exclude"
            raise RefusedError(checkpoint.path, "cannot_average", detail, remedy)
        if found[tensor.role].setdefault(renaming.apply(tensor.name), tensor) is not tensor:
            detail = f"two tensors would both be named {renaming.apply(tensor.name)}"
            raise RefusedError(
                checkpoint.path, "name_collision", detail, "Change the renaming flags so that the names stay distinct"
            )
    if not any(found.values()):
        detail, remedy = "it has no weights to average", "See what it holds with `ckpttool inspect`"
        raise RefusedError(checkpoint.path, "no_tensors", detail, remedy)
    return found


def _require_same_names(checkpoint: Checkpoint, model: _Weights, newest: Checkpoint, reference: _Weights) -> None:
    if odd := sorted((role, name) for role in model for name in model[role].keys() ^ reference[role].keys()):
        role, name = odd[0]
        holder = checkpoint if name in model[role] else newest
        detail = f"{len(odd):,} of its names differ from those of {newest.path}: only {holder.path} has {name}"
        flags = flags_to_match(chain(*model.values()), chain(*reference.values()))
        raise RefusedError(checkpoint.path, "key_mismatch", detail, f"Add {flags}" if flags else _ONE_MODEL)


def _require_alike(
    checkpoint: Checkpoint, column: Sequence[Tensor], newest: Checkpoint, reference: Sequence[Tensor]
) -> None:
    for tensor, wanted in zip(column, reference, strict=True):
        if tensor.shape != wanted.shape:
            detail = f"{tensor.name} has the shape {list(tensor.shape)} here, but {list(wanted.shape)} in {newest.path}"
            raise RefusedError(checkpoint.path, "shape_mismatch", detail, _ONE_MODEL)
        if tensor.dtype.category != wanted.dtype.category:
            detail = f"{tensor.name} is {tensor.dtype} here, but {wanted.dtype} in {newest.path}"
            raise RefusedError(checkpoint.path, "dtype_mismatch", detail, _ONE_MODEL)
