"""Which of a model's weights each tensor of its moving average stands for."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ckpttool.model.tensor import Tensor

Weights = Mapping[str, Tensor]
# The part of a name that says so, such as `model_ema` or `ema_model`, with all that comes before it.
_AVERAGE = re.compile(r"(?i)(?:[^.]*\.)*?(?:[^.]*_)?ema(?:_[^.]*)?\.")
_EMA_WORD = re.compile(r"(?i)_ema(?=\.$)|(?<![^.])ema_")
_WRAPPED = ("ema_model.", "module.")


def average_prefix(name: str) -> str | None:
    match = _AVERAGE.match(name) if "ema" in name.lower() else None
    return match[0] if match else None


def without_wrapper(average: Weights) -> dict[str, Tensor]:
    """Of a wrapper that holds the averaged network beside its counters, and perhaps the trained one: that network."""
    for prefix in _WRAPPED:
        inner = {name.removeprefix(prefix): tensor for name, tensor in average.items() if name.startswith(prefix)}
        rest = (t for name, t in average.items() if not name.startswith((prefix, "online_model.")))
        if inner and all(tensor.numel == 1 for tensor in rest):
            return inner
    return dict(average)


def twins(average: Weights, model: Weights, prefix: str = "") -> list[dict[str, str]]:
    """Each way to pair an average's names with those under one prefix of the model, by name and shape.

    Names may have lost their dots, as latent diffusion's have. A single number with no twin is a setting, such as the
    decay. The average's own `prefix` settles a choice: `generator_ema.` goes with `generator.`.
    """
    arrays = [name for name, tensor in average.items() if tensor.numel != 1]
    if not arrays:
        return []
    found = {}
    for start in _prefixes_before(arrays[0], model):
        own = [name for name in model if name.startswith(start)]
        spelt = {name[len(start) :].replace(".", ""): name for name in own} | {name[len(start) :]: name for name in own}
        pairs = {name: spelt[name] for name in average if name in spelt}
        if pairs.keys() >= set(arrays) and all(
            average[name].shape == model[twin].shape for name, twin in pairs.items()
        ):
            found[start] = pairs
    named = _EMA_WORD.sub("", prefix)
    return [found[named]] if named in found else list(found.values())


def _prefixes_before(ending: str, model: Weights) -> list[str]:
    """The prefixes that leave this of one of the model's names, dots aside."""
    wanted, found = ending.replace(".", ""), []
    for name in (name for name in model if name.replace(".", "").endswith(wanted)):
        cuts = [0, *(dot.end() for dot in re.finditer(r"\.", name))]
        found += [name[:cut] for cut in cuts if name[cut:].replace(".", "") == wanted]
    return list(dict.fromkeys(found))


def averages_among(weights: Weights) -> list[str]:
    """The prefixes, such as `model_ema.`, under which a state dict keeps an average of its other weights.

    The name alone does not tell, as a layer may be called `ema`: each of its arrays must have a twin.
    """
    groups: dict[str | None, dict[str, Tensor]] = {}
    for name, tensor in weights.items():
        prefix = average_prefix(name)
        groups.setdefault(prefix, {})[name.removeprefix(prefix or "")] = tensor
    rest = groups.pop(None, {})
    return [
        prefix for prefix, group in groups.items() if prefix and _is_an_average(without_wrapper(group), rest, prefix)
    ]


def _is_an_average(group: Weights, rest: Weights, prefix: str) -> bool:
    for pairs in twins(group, rest, prefix):
        name, twin = next(iter(pairs.items()))
        has_lost_dots = any("." not in each and not other.endswith(f".{each}") for each, other in pairs.items())
        siblings = sum(each.startswith(twin.removesuffix(name)) for each in rest)
        # One small layer can have the names and shapes of another by chance.
        is_whole = len(pairs) * 2 > siblings and (any("." in each for each in pairs) or len(pairs) == len(rest))
        if is_whole or (has_lost_dots and not any(each in rest for each in pairs)):
            return True
    return False
