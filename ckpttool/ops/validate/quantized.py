"""That the codes, scales and zero points of quantized weights fit each other and the config."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ckpttool.compute.scan import scan
from ckpttool.compute.selection import matches
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import CheckpointError, DamagedError
from ckpttool.model.phrases import plural, some
from ckpttool.model.quantization import Quantization, QuantizedWeight
from ckpttool.model.resources import Resources
from ckpttool.model.tensor import Tensor
from ckpttool.ops.logical import schemes_in
from ckpttool.ops.validate.results import Check, Outcomes


def check_quantization(
    checkpoint: Checkpoint, selected: Sequence[Tensor], allowed: Sequence[str], quick: bool, resources: Resources
) -> Iterator[Check]:
    """Nothing for a plain model. Scales are read for the `selected` logical weights that no `allowed` glob matches."""
    quantization, outcomes = checkpoint.quantization, Outcomes(checkpoint.path, "quantization")
    quantized = [tensor for tensor in quantization.grouped(checkpoint.tensors) if tensor.scheme]
    if not (quantized or quantization.errors or quantization.declared):
        return
    if any(problem.unreadable and "model" in problem.roles for problem in checkpoint.problems):
        yield outcomes.skipped("unreadable", "the weights cannot all be read")
        return
    fit = _check_fit(outcomes, quantization, quantized)
    sources = {t.source for t in selected if not any(matches(t.name, glob) for glob in allowed)}
    weights = [weight for weight in quantization.weights if weight.values.source in sources]
    is_read = weights and not quick and fit.status == "pass"
    yield (_check_scales(outcomes, checkpoint, weights, allowed, resources) if is_read else None) or fit


def _check_fit(outcomes: Outcomes, quantization: Quantization, quantized: Sequence[Tensor]) -> Check:
    if damage := [error for error in quantization.errors if isinstance(error, DamagedError)]:
        more = f" {len(damage) - 1:,} more do not fit." if len(damage) > 1 else ""
        details = [error.detail for error in damage] if more else ()
        return outcomes.failed(damage[0].cause, f"{damage[0].detail}.{more}", details)
    if quantization.errors:
        return outcomes.skipped(quantization.errors[0].cause, quantization.errors[0].detail)
    if not quantized:
        return outcomes.failed(
            "config_mismatch", f"the config says {quantization.declared}, and no weight is quantized"
        )
    if unknown := [tensor for tensor in quantized if tensor.dequantized().dtype.category == "bits"]:
        return outcomes.skipped("unknown_quantization", f"{some(schemes_in(unknown))} cannot be decoded")
    return outcomes.passed(f"the parts of {plural(len(quantized), 'weight')} fit ({some(schemes_in(quantized))})")


def _check_scales(
    outcomes: Outcomes,
    checkpoint: Checkpoint,
    weights: Sequence[QuantizedWeight],
    allowed: Sequence[str],
    resources: Resources,
) -> Check | None:
    """An infinite scale that divides gives zeros, which the check of the decoded values would pass."""
    extras = checkpoint.quantization.extras
    scales = [*(scale for weight in weights for scale in weight.scales), *extras]
    scales = [scale for scale in scales if not any(matches(scale.name, glob) for glob in allowed)]
    try:
        for weight in weights:  # Decoding checks the groups and the zero points that it uses.
            weight.values.read(0, 1)
        found = scan(replace(checkpoint, tensors=(), checksummed=()), scales, resources).nonfinite
    except CheckpointError as error:
        return outcomes.error(error)
    names = [each.tensor.name for each in found]
    return outcomes.failed("nonfinite", f"NaN or Inf in the scales {some(names)}", names) if names else None
