"""The weights against the config that was saved with them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.folding import ranges
from ckpttool.model.phrases import some
from ckpttool.model.tensor import Tensor
from ckpttool.ops.validate.architectures import is_irregular
from ckpttool.ops.validate.blocks import Sizes, Stack, embedding_rows, head_rows, plainly_named_rows
from ckpttool.ops.validate.pretrained import check_head, check_lora
from ckpttool.ops.validate.results import NOT_APPLICABLE, Check, Outcomes, Status
from ckpttool.ops.validate.scopes import Scope, words_in
from ckpttool.ops.validate.settings import Meaning, is_count

_PADDED_VOCABULARY = ("padded_vocab_size", "embedding_size")
_VOCABULARY_MULTIPLES = ("pad_vocab_size_multiple", "make_vocab_size_divisible_by", "padding_multiple")
_TOKEN_TABLE = re.compile(r"^(?!.*(rel_|pos)).*(embed|head|wte|token|vocab)")
_EXPERT_WIDTH = re.compile(r"(moe|expert).*(intermediate_size|hidden_size|dim)$")
_OTHER_WIDTH = re.compile(r"intermediate_size_|(dense|mlp|ff)_(intermediate_size|ffn_hidden_size)")


class Reading(NamedTuple):
    """What the weights say of one field. The text follows "FIELD is VALUE, "."""

    status: Status
    text: str = ""
    cause: str = "not_derivable"  # Of a skip.


_AGREES = Reading("pass")
_UNKNOWN = Reading("skipped", "which cannot be checked from this architecture's names and shapes")
_NOT_SHOWN = Reading("skipped")  # Of a field that shapes seldom show, which is left out of the report.


def _unused(why: str) -> Reading:
    return Reading("skipped", f"which affects no weight's shape, as {why}", NOT_APPLICABLE)


def check_own_config(checkpoint: Checkpoint, scopes: Sequence[Scope]) -> Iterator[Check]:
    outcomes = Outcomes(checkpoint.path, "own_config")
    if any(each.unreadable and ("model" in each.roles or not checkpoint.config) for each in checkpoint.problems):
        yield outcomes.skipped("unreadable", "the weights or the config cannot all be read")
    elif not checkpoint.config:
        yield outcomes.skipped(NOT_APPLICABLE, "no config was saved with the weights")
    else:
        weights = [tensor for tensor in checkpoint.tensors if tensor.role == "model"]
        checks = [*_check_sizes(checkpoint, checkpoint.config, scopes), *check_lora(checkpoint, weights)]
        checks += check_head(checkpoint, weights)
        if not checks and "model_type" in checkpoint.config:
            checks = [
                outcomes.skipped("not_derivable", "the config sets no size that can be checked against these weights")
            ]
        yield from checks or [outcomes.skipped(NOT_APPLICABLE, "the config sets no layer count, width or vocabulary")]


def _check_sizes(checkpoint: Checkpoint, config: Mapping[str, Any], scopes: Sequence[Scope]) -> Iterator[Check]:
    if "peft_type" in config:  # An adapter holds only some of the layers.
        return
    readings: dict[str, list[tuple[str, Reading]]] = {check: [] for check, _ in _READERS.values()}
    for scope in scopes:
        for key, meaning in scope.fields.items():
            if meaning.size in _READERS and not (key == "num_layers" and _has_depths(scope)):
                claim = f"{scope.label}{key} is {scope.config[key]}"
                readings[_READERS[meaning.size][0]].append((claim, _read_field(scope, key, meaning)))
        if _has_depths(scope):
            depths = scope.config["depths"]
            reading = _UNKNOWN if is_irregular(scope.config, "depths") else _read_depths(scope, depths)
            readings["layer_count"].append((f"{scope.label}depths is {depths}", reading))
            for key in (key for key in ("num_stages", "num_layers") if is_count(scope.config.get(key))):
                readings["layer_count"].append((f"{scope.label}{key} is {scope.config[key]}", _read_stages(scope, key)))
    for check, results in readings.items():
        yield from _as_checks(Outcomes(checkpoint.path, check), results)


def _has_depths(scope: Scope) -> bool:
    depths = scope.config.get("depths")
    return isinstance(depths, list) and bool(depths) and all(map(is_count, depths))


def _as_checks(outcomes: Outcomes, results: Sequence[tuple[str, Reading]]) -> Iterator[Check]:
    for claim, reading in results:
        if reading.status == "fail":
            yield outcomes.failed("config_mismatch", f"{claim}, {reading.text}")
    if agreed := [claim for claim, reading in results if reading.status == "pass"]:
        yield outcomes.passed(", ".join(agreed))
    for skip in dict.fromkeys(reading for _, reading in results if reading.status == "skipped" and reading.text):
        claims = [claim for claim, reading in results if reading == skip]
        yield outcomes.skipped(skip.cause, f"{some(claims)}, {skip.text}")


def _read_field(scope: Scope, key: str, meaning: Meaning) -> Reading:
    if is_irregular(scope.config, meaning.size):
        return _NOT_SHOWN if meaning.size == "num_attention_heads" else _UNKNOWN
    _, read = _READERS[meaning.size]
    reading = read(scope, meaning, scope.config[key])
    if reading.status == "fail" and "layer" not in key:
        # Beside an alias that fits, a second one is the size of something else, as `embed_dim` often is.
        rivals = {scope.config[other] for other, each in scope.fields.items() if each == meaning and other != key}
        if any(read(scope, meaning, value) == _AGREES for value in rivals):
            return _UNKNOWN
    return reading


def _compare(value: int, sizes: Sizes, *, uniform: bool = False) -> Reading:
    """`uniform` says that no sound model has two such sizes, so that one tensor which differs is a fault."""
    others = [size for size in sizes if size != value]
    if not sizes:
        return _UNKNOWN
    if not others:
        return _AGREES
    if value in sizes and not uniform:
        return Reading("skipped", f"and the weights have several: {', '.join(map(str, sorted(sizes)))}")
    return Reading("fail", f"the weights have {others[0]} ({sizes[others[0]]})")


def _among(stacks: Sequence[Stack], read: Callable[[Stack], Reading]) -> Reading:
    """The likeliest stack decides, unless the field may be about another one, which agrees with it."""
    first, *rest = [read(stack) for stack in stacks] or [_UNKNOWN]
    if first.status == "fail" and _AGREES in rest:
        fitting = stacks[rest.index(_AGREES) + 1]
        return Reading("skipped", f"which fits {fitting.prefix} and not {stacks[0].prefix}")
    return first


def _read_layers(scope: Scope, meaning: Meaning, value: int) -> Reading:
    def read(stack: Stack) -> Reading:
        numbers = stack.numbers - stack.draft_numbers or stack.numbers
        if len(numbers) == value and max(numbers) == value - 1:
            return _AGREES
        return Reading("fail", f"the weights have {len(numbers)} ({stack.prefix}.{{{ranges(numbers)}}})")

    return _among(scope.layers_for(meaning), read)


def _read_depths(scope: Scope, depths: list[int]) -> Reading:
    def read(stack: Stack) -> Reading:
        found = stack.stage_depths
        return _AGREES if found == depths else Reading("fail", f"the weights have {found} ({stack.prefix})")

    return _among([stack for stack in scope.stacks if stack.stage_depths], read)


def _read_stages(scope: Scope, key: str) -> Reading:
    """Beside `depths`, a count of layers is one of stages."""
    staged = [stack for stack in scope.stacks if stack.stage_depths]
    return _among(staged, lambda stack: _compare(scope.config[key], {len(stack.stage_depths): stack.prefix}))


def _read_width(scope: Scope, meaning: Meaning, value: int) -> Reading:
    def read(stack: Stack) -> Reading:
        if "model_type" not in scope.config and value not in stack.widths and value in stack.mlp_widths():
            return _UNKNOWN  # A script of one's own may well call its MLP's width the hidden size.
        return _compare(value, stack.widths, uniform=scope.config.keys() >= {"model_type", "vocab_size"})

    return _among(scope.layers_for(meaning), read)


def _read_mlp(scope: Scope, meaning: Meaning, value: int) -> Reading:
    def read(stack: Stack) -> Reading:
        if meaning.size == "moe_intermediate_size":
            return _compare(value, stack.mlp_widths(experts=True))
        experts_have_their_own = any(_EXPERT_WIDTH.search(str(key)) for key in scope.config)
        if experts_have_their_own and stack.has_only_experts:
            return _unused("every layer has experts with a width of their own")
        widths = ({} if experts_have_their_own else stack.mlp_widths(experts=True)) | stack.mlp_widths()
        # Some layers may take their width from another field, such as intermediate_size_mlp.
        elsewhere = [each for key, each in scope.config.items() if _OTHER_WIDTH.search(str(key)) and each != value]
        return _compare(value, {size: name for size, name in widths.items() if size not in elsewhere})

    return _among(scope.layers_for(meaning), read)


def _read_heads(scope: Scope, meaning: Meaning, value: int) -> Reading:
    own = scope.config.get("v_head_dim")
    head_size: int | None = own if is_count(own) else scope.value_of("head_dim", meaning.side)

    def read(stack: Stack) -> Reading:
        widths = stack.query_widths() | stack.attended_widths()
        if not widths or "model_type" not in scope.config:
            return _NOT_SHOWN
        width, name = next(iter(widths.items()))
        if head_size is None:  # Any count that divides the width gives the same shapes.
            is_its_own = scope.value_of("hidden_size", meaning.side) in stack.widths
            divides = not is_its_own or any(each % value == 0 for each in widths)
            return _NOT_SHOWN if divides else Reading("fail", f"which does not divide the width of {width} ({name})")
        if value * head_size in widths:
            return _AGREES
        return Reading("fail", f"the weights have {width / head_size:g} ({name}) at a head size of {head_size}")

    return _among(scope.layers_for(meaning), read) if scope.layers_for(meaning) else _NOT_SHOWN


def _read_kv_heads(scope: Scope, meaning: Meaning, value: int) -> Reading:
    heads, stated = scope.value_of("num_attention_heads", meaning.side), scope.value_of("head_dim", meaning.side)
    if scope.config.get("multi_query") is True and not scope.config.get("new_decoder_architecture"):
        return _unused("multi_query gives all heads one key")

    def read(stack: Stack) -> Reading:
        if is_count(scope.config.get("kv_lora_rank")) and stack.has("kv_a") and not stack.key_widths(0):
            return _unused("all heads share one compressed key")
        widths = list(stack.query_widths() or stack.widths)
        if heads is None or (stated is None and (len(widths) != 1 or widths[0] % heads)):
            return _UNKNOWN
        head_size = stated or widths[0] // heads
        keys = stack.key_widths(heads * head_size)
        if any(width <= 0 or width % head_size for width in keys):
            return Reading("skipped", f"and the key matrices do not divide into heads of size {head_size}")
        reading = _compare(value, {width // head_size: name for width, name in keys.items()})
        return Reading("fail", f"{reading.text} at a head size of {head_size}") if reading.status == "fail" else reading

    return _among(scope.layers_for(meaning), read)


def _read_vocabulary(scope: Scope, meaning: Meaning, value: int) -> Reading:
    tensors, config = _of_its_side(scope, meaning, value), scope.config
    padded = {config[key] for key in _PADDED_VOCABULARY if is_count(config.get(key)) and config[key] > value}
    padded |= {-(-value // config[key]) * config[key] for key in _VOCABULARY_MULTIPLES if is_count(config.get(key))}
    embeddings, heads = embedding_rows(tensors), head_rows(tensors)
    if not embeddings and not heads and "model_type" in config and len(plain := plainly_named_rows(tensors)) == 1:
        embeddings = plain
    if not embeddings and not heads and _takes_no_tokens(scope, value):
        return _unused("the model takes no tokens and has no head")
    rows = {value if size in padded else size: name for size, name in (heads | embeddings).items()}
    return _compare(value, rows, uniform=len(embeddings) == 1 and len(heads) == 1 and "model_type" in config)


def _of_its_side(scope: Scope, meaning: Meaning, vocabulary: int) -> Sequence[Tensor]:
    """The encoder's or the decoder's tensors, where each has a vocabulary of its own."""
    side = meaning.side
    if side is None and ("vocab_size", "decoder") in scope.fields.values():
        side = "encoder" if scope.config.get("decoder_vocab_size") != vocabulary else None
    return scope.tensors if side is None else [tensor for tensor in scope.tensors if side in words_in(tensor.name)]


def _takes_no_tokens(scope: Scope, vocabulary: int) -> bool:
    """A bare encoder of sound or images, whose config has the vocabulary for a head that is added later."""
    classes = scope.config.get("architectures")
    is_bare = isinstance(classes, list) and all(str(name).endswith(("Model", "Encoder")) for name in classes)
    has_filters = any(len(tensor.shape) > 2 for tensor in scope.tensors)
    tables = (t for t in scope.tensors if len(t.shape) == 2 and _TOKEN_TABLE.search(t.name))
    if not is_bare or not has_filters or any(2 * max(tensor.shape) >= vocabulary for tensor in tables):
        return False
    # A table or a head can have any name, and can lie in a part that has a config of its own.
    has_parts = any(str(key).endswith("coder_config") for key in scope.config)
    sizes = (t.shape[0] for t in scope.tensors if len(t.shape) == 2 and not re.search(r"\.\d+\.", t.name))
    return not has_parts and not any(abs(size - vocabulary) <= vocabulary / 10 for size in sizes)


_READERS: dict[str, tuple[str, Callable[[Scope, Meaning, int], Reading]]] = {
    "num_hidden_layers": ("layer_count", _read_layers),
    "hidden_size": ("hidden_size", _read_width),
    "vocab_size": ("vocabulary", _read_vocabulary),
    "intermediate_size": ("mlp_width", _read_mlp),
    "moe_intermediate_size": ("mlp_width", _read_mlp),
    "num_attention_heads": ("attention_heads", _read_heads),
    "num_key_value_heads": ("kv_heads", _read_kv_heads),
}
