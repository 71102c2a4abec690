"""An inspection on one screen."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.folding import fold
from ckpttool.model.lazy import Mapped
from ckpttool.model.phrases import plural, some
from ckpttool.model.tensor import Role, Tensor, forms_of
from ckpttool.model.ties import untied
from ckpttool.ops.inspect import Inspection, TensorGroup
from ckpttool.ops.quantized_summary import QuantizedSummary
from ckpttool.render import units
from ckpttool.render.pickles import dangerous_calls, pickle_lines
from ckpttool.render.screen import Screen, Styled, Table

_MAX_ROWS = 24
_MOST_DEPTH = 12
_LABEL_WIDTH = 12
_MAIN_CONFIG = (
    "model_type", "_class_name", "arch", "model", "peft_type", "base_model_name_or_path", "r", "lora_alpha",
    "num_hidden_layers", "n_layer", "n_layers", "num_layers", "hidden_size", "n_embd", "d_model", "dim",
    "num_attention_heads", "n_head", "n_heads", "num_heads", "vocab_size", "lr", "learning_rate", "batch_size",
)  # fmt: skip
# The same for a config of dotted keys.
_MAIN_KEYS = (
    "general.architecture",
    "general.name",
    ".block_count",
    ".embedding_length",
    ".head_count",
    ".context_length",
)


def show_inspection(screen: Screen, inspection: Inspection, everything: bool = False) -> None:
    checkpoint = inspection.checkpoint
    most = 10**9 if everything else 6
    summary = f"{checkpoint.format}, {units.size(inspection.bytes)}"
    files = f" in {len(checkpoint.files):,} files" if len(checkpoint.files) > 1 else ""
    screen.title(checkpoint.path, summary, files)
    for call in dangerous_calls(checkpoint.pickles, most):
        screen.labelled(Styled("runs code", "bad"), call, _LABEL_WIDTH)
    for problem in checkpoint.problems[:most]:
        screen.labelled(Styled("problem", "bad"), str(problem.error), _LABEL_WIDTH)
    for label, text in (*_header(inspection, most), *_remarks(inspection, most)):
        if text:
            screen.labelled(Styled(label, "dim"), text, _LABEL_WIDTH)
    _show_tensors(screen, inspection, everything)
    if everything:
        for title, tree in (("files", list(map(str, checkpoint.files))), ("metadata", checkpoint.metadata)):
            _show_tree(screen, title, tree)
        _show_tree(screen, "state", inspection.state)


def _header(inspection: Inspection, most: int) -> Iterator[tuple[str, str]]:
    checkpoint = inspection.checkpoint
    model = inspection.weights
    if model:
        short = f"{units.count(inspection.parameters)} ({inspection.parameters:,})"
        total = short if inspection.parameters >= 1000 else str(inspection.parameters)
        yield "parameters", f"{total} in {plural(len(model), 'tensor')}, {_dtypes(model)}"
    else:
        yield "parameters", "none: no model weights" + (" are selected" if checkpoint.parameters else " were found")
    if inspection.quantization:
        yield from _quantization(inspection.quantization, most)
    yield "models", some(checkpoint.parts, 2 * most)
    yield "progress", ", ".join(_counters(checkpoint))
    yield "metrics", some([f"{k}={units.number(v)}" for k, v in checkpoint.metrics.items()], most)
    yield "config", _config(checkpoint.config or {}, most)
    yield "optimizer", some(list(_optimizers(checkpoint)), most)
    yield "bytes", ", ".join(f"{role} {units.size(size)}" for role, size in inspection.bytes_by_role.items())
    obstacle = checkpoint.unfinished or checkpoint.resume_obstacle
    yield "resumable", f"no: {obstacle}" if obstacle else Styled("yes", "good")
    if inspection.has_hashes:
        yield "fingerprint", inspection.fingerprint or "none: it needs the values of all of a model's tensors"


def _quantization(summary: QuantizedSummary, most: int) -> Iterator[tuple[str, str]]:
    text = f"{plural(len(summary.weights), 'weight')} in {some(list(summary.schemes), most)}"
    if summary.bits_per_weight and summary.bits_overall:
        text += (
            f": {summary.bits_per_weight:.3g} bits a weight with the scales, {summary.bits_overall:.3g} over the model"
        )
    yield "quantized", text
    yield "unquantized", some([name for name, _ in fold(summary.plain, str)], most) or "none of the matrices"


def _dtypes(model: Sequence[Tensor]) -> str:
    forms = forms_of(model)
    if all(form.table for form in forms) and len({form.dtype for form in forms}) == 1:
        return model[0].stored_as
    counts: Counter[str] = Counter()
    for tensor in untied(model):
        counts[tensor.stored_as] += tensor.numel
    if len(counts) == 1:
        return str(next(iter(counts)))
    return some([f"{dtype} {units.count(count)}" for dtype, count in counts.most_common()], 4)


def _counters(checkpoint: Checkpoint) -> Iterator[str]:
    for name, value in (("step", checkpoint.step), ("epoch", checkpoint.epoch)):
        if value is not None:
            yield f"{name} {units.counter(value)}" + (" (from the name)" if name in checkpoint.named_counters else "")


def _config(config: Mapping[str, Any], most: int) -> str:
    simple = [key for key, value in config.items() if isinstance(value, (str, int, float)) and len(str(value)) <= 50]
    main = [key for key in _MAIN_CONFIG if key in simple] or [key for key in simple if str(key).endswith(_MAIN_KEYS)]
    keys = main if len(main) > 3 and most < 100 else [*main, *(k for k in simple if k not in main and k[:1] != "_")]
    shown = [f"{key}={config[key]}" for key in keys[:most]]
    rest = len(config) - len(shown)
    return ", ".join(shown) + (f"{' and ' if shown else ''}{rest:,} more" if rest else "")


def _optimizers(checkpoint: Checkpoint) -> Iterator[str]:
    for optimizer in checkpoint.optimizers:
        name = f"{optimizer.name}: " if len(checkpoint.optimizers) > 1 else ""
        rates = some([units.number(rate) for rate in optimizer.learning_rates], 3)
        yield f"{name}{optimizer.kind or 'of unknown kind'}" + (f" (lr {rates})" if rates else "")


def _remarks(inspection: Inspection, most: int) -> Iterator[tuple[str, str]]:
    checkpoint, tensors = inspection.checkpoint, inspection.tensors
    ties = [" = ".join(names[:most]) + (" = ..." if len(names) > most else "") for names in inspection.tied]
    yield "tied", some(ties, most // 3)
    if inspection.wrappers:
        counts = ", ".join(f"{prefix} in {plural(count, 'name')}" for prefix, count in inspection.wrappers.items())
        yield "wrappers", Styled(f"{counts}; --unwrap removes them", "warn")
    if empty := [tensor.name for tensor in tensors if not tensor.has_data]:
        yield "no data", Styled(some(empty, most // 2), "warn")
    bad = [g.name for g in inspection.groups if g.statistics and (g.statistics.nan or g.statistics.inf)]
    yield "NaN or Inf", Styled(some(bad, most // 2), "bad") if bad else ""
    yield from pickle_lines(checkpoint.pickles, most, everything=most > 100)
    for note in checkpoint.notes[:most]:
        yield "note", note
    if len(checkpoint.notes) > most:
        yield "note", f"{len(checkpoint.notes) - most:,} more; --all shows them"


def _show_tensors(screen: Screen, inspection: Inspection, everything: bool) -> None:
    groups, hidden = (list(inspection.groups), []) if everything else _main_role_first(inspection.groups)
    if not groups:
        return
    screen.line()
    small = set() if everything else _crowding_out_kernels(groups)
    groups = [group for group in groups if group.tensors[0] not in small]
    if len(groups) > _MAX_ROWS and not everything and not inspection.has_statistics:
        _show_modules(screen, [tensor for group in groups for tensor in group.tensors])
    else:
        shown = groups if everything else groups[:_MAX_ROWS]
        _show_groups(screen, inspection, shown, everything)
        hidden += groups[len(shown) :]
    counts = Counter(tensor.role for group in hidden for tensor in group.tensors)
    if counts or small or (len(groups) > _MAX_ROWS and not everything):
        screen.line(Styled(f"{_not_shown(len(small), counts)}--all lists every tensor.", "dim"))


def _not_shown(small: int, counts: Mapping[Role, int]) -> str:
    others = ", ".join(f"{count:,} {role}" for role, count in counts.items())
    parts = [f"{small:,} biases, norms and counters"] * bool(small) + [f"{others} tensors"] * bool(others)
    return f"Not shown: {'; '.join(parts)}. " if parts else ""


def _crowding_out_kernels(groups: Sequence[TensorGroup]) -> set[Tensor]:
    """Each convolution comes with five small tensors, which would fill the screen. One with NaN or Inf stays."""
    if len(groups) <= _MAX_ROWS or sum(len(group.tensors[0].shape) > 2 for group in groups) < 2:
        return set()
    sound = (group for group in groups if not (group.statistics and (group.statistics.nan or group.statistics.inf)))
    return {tensor for group in sound for tensor in group.tensors if len(tensor.shape) < 2}


def _main_role_first(groups: Sequence[TensorGroup]) -> tuple[list[TensorGroup], list[TensorGroup]]:
    """The groups to show, and the rest. The header sums up the other roles, and an optimizer's repeat the model's."""
    main = groups[0].tensors[0].role if groups else "model"
    return [g for g in groups if g.tensors[0].role == main], [g for g in groups if g.tensors[0].role != main]


def _show_groups(screen: Screen, inspection: Inspection, groups: Sequence[TensorGroup], everything: bool) -> None:
    roles = len({group.tensors[0].role for group in groups}) > 1 or groups[0].tensors[0].role != "model"
    header = ["role" if roles else "", "tensor", "dtype", "shape"]
    if inspection.has_statistics:
        header += ["min", "max", "mean", "std", "zeros", "NaN", "Inf", "histogram"]
    else:
        header += ["elements"]
    numeric = range(4, len(header) - inspection.has_statistics)
    described = cache(_described)  # A large model has few kinds of tensor.
    hashes = any(group.sha256 for group in groups)  # A folded row has none.

    def row_of(group: TensorGroup) -> list[str]:
        first = group.tensors[0]
        dtype, shape, elements = described(first.stored_as, first.layout, first.shape, len(group.tensors))
        row = [first.role if roles else "", group.name or '""', dtype, shape]
        row += _statistics(screen, group) if inspection.has_statistics else [elements]
        return [*row, Styled((group.sha256 or "-")[: None if everything else 12], "dim")] if hashes else row

    rows = Mapped(row_of, groups)
    header += ["sha256"] * hashes
    if everything:
        screen.table(Table(header, rows, numeric, name=1))
        return
    spare = [header.index(title) for title in _spare_titles(inspection, groups)]
    if dropped := screen.table(Table(header, rows, numeric, name=1, split="./", spare=spare)):
        titles = ", ".join(header[column] for column in sorted(dropped))
        screen.line(Styled(f"No room for: {titles}. --all or a pipe shows them.", "dim"))
    if inspection.has_hashes and any(len(group.tensors) > 1 for group in groups):
        screen.line(Styled("--all gives the hash of each tensor in a folded row.", "dim"))


def _described(dtype: str, layout: str, shape: tuple[int, ...], copies: int) -> tuple[str, str, str]:
    kind = dtype if layout in ("dense", "quantized") else f"{dtype} {layout}"
    return Styled(kind, "dim"), units.shape(shape), units.count(math.prod(shape) * copies)


def _spare_titles(inspection: Inspection, groups: Sequence[TensorGroup]) -> list[str]:
    """A count of NaN or Inf goes only if it is 0 in every row."""
    if not inspection.has_statistics:
        return ["elements", "dtype"] if inspection.has_hashes else []
    found = [group.statistics for group in groups if group.statistics]
    clean = ["NaN"] * (not any(each.nan for each in found)) + ["Inf"] * (not any(each.inf for each in found))
    return ["dtype", "shape", *clean, "histogram", "zeros"]


def _statistics(screen: Screen, group: TensorGroup) -> list[str]:
    found = group.statistics
    if found is None:
        return ["-"] * 8
    total = found.finite + found.nan + found.inf
    zeros = "0" if not found.zeros else "all" if found.zeros == total else f"{min(100 * found.zeros / total, 99):.2g}%"
    tallest = max(found.histogram, default=0)
    return [
        *(units.number(value, 3) for value in (found.min, found.max, found.mean, found.std)),
        zeros,
        *(Styled(f"{count:,}", "bad" if count else "plain") for count in (found.nan, found.inf)),
        Styled(screen.levels(count / tallest if count else None for count in found.histogram), "accent"),
    ]


def _show_modules(screen: Screen, tensors: Sequence[Tensor]) -> None:
    """For a model too varied to list: its modules, to the greatest depth that fits."""
    best: list[tuple[str, list[Tensor]]] = []
    for depth in range(1, _MOST_DEPTH + 1):
        modules = fold(tensors, partial(_module, re.compile(rf"(?:[^./]*[./]){{{depth}}}")))
        if best and len(modules) > _MAX_ROWS:
            break
        best = modules
        if len(best) > _MAX_ROWS or not any(name.endswith("*") for name, _ in best):
            break
    rows = []
    for name, held in best[:_MAX_ROWS]:
        shapes = {tensor.shape for tensor in held}
        shape = units.shape(held[0].shape) if len(shapes) == 1 else ""
        rows.append([name, f"{len(held):,}", shape, units.count(sum(tensor.numel for tensor in held))])
    header = ["module", "tensors", "shape" if any(row[2] for row in rows) else "", "elements"]
    screen.table(Table(header, rows, (1, 3), split="./"))
    if len(best) > _MAX_ROWS:
        screen.line(Styled(f"... and {len(best) - _MAX_ROWS:,} more", "dim"))


def _module(start: re.Pattern[str], tensor: Tensor) -> str:
    match = start.match(tensor.name)
    return f"{match[0]}*" if match else tensor.name


def _show_tree(screen: Screen, title: str, tree: Any) -> None:
    if tree:
        screen.line()
        _show_node(screen, title, tree, 0)


def _show_node(screen: Screen, key: str, node: Any, depth: int) -> None:
    label = Styled(f"{'  ' * depth}{key}: ", "accent")
    values = list(node.values()) if isinstance(node, Mapping) else node if isinstance(node, list) else []
    if len(values) > 1 and all(isinstance(value, str) and value.startswith("<tensor ") for value in values):
        screen.line(label, f"<{plural(len(values), 'tensor')}, listed above>")
    elif values and (isinstance(node, Mapping) or any(isinstance(value, (Mapping, list)) for value in values)):
        screen.line(label)
        for inner, value in node.items() if isinstance(node, Mapping) else enumerate(node):
            _show_node(screen, str(inner), value, depth + 1)
    else:
        text = node if isinstance(node, str) else json.dumps(node, ensure_ascii=False)
        screen.line(label, text, indent=2 * depth + 4)
