"""Finding each quantized weight among a checkpoint's stored tensors. The names say which layers are quantized."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ckpttool.adapters.common.conv1d import is_conv1d
from ckpttool.adapters.common.quantized import awq, bitsandbytes, compressed_tensors, fp8, gptq, mlx, mxfp4
from ckpttool.adapters.common.quantized.module import CODE_TYPES, Module, unknown_scheme
from ckpttool.adapters.common.quantized.settings import method_of, model_config, settings_of
from ckpttool.containers.document import parsing
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.dtypes import DType
from ckpttool.model.errors import CheckpointError, DamagedError, UnreadableError
from ckpttool.model.quantization import Quantization, QuantizedWeight
from ckpttool.model.tensor import Tensor
from ckpttool.model.ties import tied_groups
from ckpttool.sources.decoded import Decoded
from ckpttool.sources.transposed_codes import Turned


class Scheme(NamedTuple):
    claims: Callable[[Module], bool]
    decode: Callable[[Module], Decoded]
    require_known: Callable[[Module], None] | None = None
    turns_conv1d: bool = False  # It stores such a layer as the linear one that it computes.


# By `quant_method`.
_SCHEMES = {
    "fp8": Scheme(fp8.claims, fp8.decode),
    "fbgemm-fp8": Scheme(fp8.claims, fp8.decode),
    "gptq": Scheme(gptq.claims, gptq.decode, turns_conv1d=True),
    "awq": Scheme(awq.claims, awq.decode, turns_conv1d=True),
    "bitsandbytes": Scheme(bitsandbytes.claims, bitsandbytes.decode, turns_conv1d=True),
    "compressed-tensors": Scheme(
        compressed_tensors.claims, compressed_tensors.decode, compressed_tensors.require_known
    ),
    "mxfp4": Scheme(mxfp4.claims, mxfp4.decode),
    "mlx": Scheme(mlx.claims, mlx.decode),
}
_SELF_DESCRIBING = ("bitsandbytes", "mxfp4", "fp8")
_MODULE = re.compile(r"(.*\.|)weight\.(?:absmax|quant_state\.\w+)|(.*_)(?:blocks|scales)|(.*\.|)[^.]*", re.DOTALL)
_FUSED = re.compile(r"(.*\.|)([^.]+)_scale(?:_inv)?", re.DOTALL)
_ACTIVATION_PARTS = (
    "input_scale", "input_global_scale", "input_scale_ub", "input_zero_point", "output_scale", "output_zero_point",
    "activation_scale", "scale_input",
)  # fmt: skip
_CACHE_SCALE = re.compile(r".*\.(q|k|v|kv)_(scale|zero_point)", re.DOTALL)  # Of an attention layer.
_CODE_NAMES = ("qweight", "weight_packed")
_MODEL_KEYS = {"model_type", "_class_name"}
_SCALE_NAMES = ("scales", "weight_scale", "weight_scale_inv")


def group_weights(checkpoint: Checkpoint) -> Quantization:
    try:
        config, settings = model_config(checkpoint), settings_of(checkpoint)
    except DamagedError as error:
        return Quantization(errors=(error,))
    method = method_of(settings)
    if method is None:  # Such as a script's own settings for training with fake quantization.
        settings = {}
    elif method not in _SCHEMES:
        return Quantization(errors=(unknown_scheme(checkpoint.path, method),))
    extras: list[Tensor] = []
    weights: list[QuantizedWeight] = []
    errors: dict[str, CheckpointError] = {}
    ties = _Ties(checkpoint.tensors)
    activation_parts = _parts_in_use(checkpoint.tensors, _ACTIVATION_PARTS)
    for module in _modules(checkpoint, settings):
        try:
            if weight := _weight_of(module, method, config, ties):
                weights.append(weight)
                extras += map(module.peek, filter(module.has, activation_parts))
        except CheckpointError as error:
            if not isinstance(error, DamagedError) and error.cause != "unknown_quantization":
                raise  # Such as a store that does not answer.
            errors.setdefault(error.detail, error)
    extras += _cache_scales(checkpoint) if weights and method else ()
    is_declared = checkpoint.config and checkpoint.config.keys() & _MODEL_KEYS and _promises_codes(settings)
    return Quantization(tuple(weights), tuple(extras), tuple(errors.values()), method if is_declared else None)


def _parts_in_use(tensors: Sequence[Tensor], parts: tuple[str, ...]) -> list[str]:
    """So that each of many layers is not asked for what none has."""
    names = [tensor.name for tensor in tensors if tensor.name.endswith(parts)]
    return [part for part in parts if any(name.endswith(part) for name in names)]


class _Ties:
    """Lets the weights of layers that are tied be tied too."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tied = {tensor for group in tied_groups(tensors) for tensor in group}
        self._sources: dict[Hashable, Decoded] = {}

    def shared(self, source: Decoded, parts: Sequence[Tensor]) -> Decoded:
        """The first source that was made from the same memory."""
        if self._tied.isdisjoint(parts):
            return source
        return self._sources.setdefault((source.label, *(part.memory for part in parts)), source)


def _cache_scales(checkpoint: Checkpoint) -> list[Tensor]:
    return [t for t in checkpoint.tensors if t.role == "model" and t.numel == 1 and _CACHE_SCALE.fullmatch(t.name)]


def _promises_codes(settings: Mapping[str, object]) -> bool:
    """compressed-tensors also describes models whose weights are still floats, or that quantize only activations."""
    if method_of(settings) != "compressed-tensors":
        return True
    return settings.get("quantization_status") == "compressed" and settings.get("format") != "dense"


def _modules(checkpoint: Checkpoint, settings: Mapping[str, object]) -> Iterator[Module]:
    for tensors in (checkpoint.by_role("model"), checkpoint.by_role("ema")):
        matches = (match for name in tensors if (match := _MODULE.fullmatch(name)))
        for prefix in dict.fromkeys(match[match.lastindex or 0] for match in matches):
            yield Module(checkpoint.path, prefix, tensors, settings)
        fused = (match.groups() for name in tensors if (match := _FUSED.fullmatch(name)))
        for prefix, leaf in dict.fromkeys(fused):
            if leaf != "weight" and prefix + leaf in tensors and tensors[prefix + leaf].dtype in CODE_TYPES:
                yield Module(checkpoint.path, prefix, tensors, settings, leaf)


def _weight_of(module: Module, method: str | None, config: Mapping[str, object], ties: _Ties) -> QuantizedWeight | None:
    candidates = [_SCHEMES[name] for name in ([method] if method else _SELF_DESCRIBING)]
    if require_known := candidates[0].require_known:
        require_known(module)
    scheme = next((each for each in candidates if each.claims(module)), None)
    if scheme is None:
        _require_no_codes(module, method)
        return None
    try:
        with parsing(module.path, "the quantization config"):
            source = scheme.decode(module)
    except re.error as error:
        raise module.misfit(f"the quantization config has a faulty pattern ({error})", "config_mismatch") from error
    if scheme.turns_conv1d and len(source.shape) == 2 and is_conv1d(module.name, config):
        source = Turned(source.shape[::-1], source.as_tensor(), label=source.label)
    source = ties.shared(source, module.taken)
    codes = module.taken[0]
    name = module.weight_name
    name = codes.name if name == codes.name else name  # One string serves both.
    values = Tensor(DType.FLOAT32, source.shape, source, "dense", codes.role, name, _place(codes, module.prefix, name))
    return QuantizedWeight(values, tuple(module.taken), tuple(module.scales))


def _place(codes: Tensor, prefix: str, name: str) -> tuple[object, ...]:
    """Where the weight would lie in the state tree: beside its codes, under its own key."""
    if name == codes.name:
        return codes.where
    key = codes.where[-1] if codes.where else None
    if not isinstance(key, str) or not codes.name.endswith(key) or len(codes.name) - len(key) > len(prefix):
        return codes.where
    return *codes.where[:-1], name[len(codes.name) - len(key) :]


def _require_no_codes(module: Module, method: str | None) -> None:
    """Codes with scales that no scheme claims must not pass for weights."""
    codes = [part for part in _CODE_NAMES if module.has(part)]
    codes += ["weight"] * (module.has("weight") and module.peek("weight").dtype in CODE_TYPES)
    if not codes or not any(map(module.has, _SCALE_NAMES)):
        return
    if method:
        detail = f"the config says {method}, and names such as {codes[0]} are of another scheme"
        raise module.misfit(detail, "config_mismatch")
    detail = f"its layers hold quantized codes ({codes[0]}) and scales, and no config says by which scheme"
    raise UnreadableError(module.path, "unknown_quantization", detail, "Give the folder that has its config.json")
