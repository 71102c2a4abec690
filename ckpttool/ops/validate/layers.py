"""What `from_pretrained` would fill with random values and only warn about: a weight that is absent or in pieces."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.folding import fold
from ckpttool.model.notes import Note
from ckpttool.model.phrases import plural, some
from ckpttool.model.tensor import Tensor
from ckpttool.ops.validate.blocks import Stack, embedding_rows, head_rows, is_core_part, is_matrix_name
from ckpttool.ops.validate.results import Check, Outcomes
from ckpttool.ops.validate.scopes import Scope

# Settings by which a config says that some layers go without a part that others have.
_SHARING = re.compile(r"shared?_(\w+_)?layers|layers?_shar|kv_shar|share_(\w+_)?(kv|layer)|skip_\w*layer|block_configs")
_OTHER_INPUT = re.compile(r"conv|patch|feature|subsampl|frontend|embedder|input_proj")
_RANDOM = "from_pretrained would make it random"
_PARAMETER = re.compile(r"\.(weight|bias|qweight|weight_\w+)$")


def check_layers(checkpoint: Checkpoint, scopes: Sequence[Scope]) -> Iterator[Check | Note]:
    """Without a config of transformers, a model may be meant to be uneven, and what would fail is a note."""
    config, outcomes = checkpoint.config or {}, Outcomes(checkpoint.path, "layers")
    if "peft_type" in config or any("model" in problem.roles for problem in checkpoint.problems):
        return
    weights = [tensor for tensor in checkpoint.tensors if tensor.role == "model"]
    stacks = [(scope, stack) for scope in scopes for stack in scope.stacks if stack.is_layers]
    absent = [name for scope, stack in stacks for name in _absent_from(stack, scope.config)]
    uneven = f"there is no {_folded(absent)}, which the other layers have"
    if "model_type" not in config:
        yield from [Note("uneven_layers", f"{checkpoint.path}: {uneven}")] if absent else ()
        return
    lacks = [(uneven, absent)] if absent else []
    lacks += [(lack, []) for lack in map(_lack_of_embedding, scopes) if lack]
    faults = [outcomes.failed("missing_tensors", f"{lack}: {_RANDOM}", names) for lack, names in lacks]
    yield from [*faults, *_flat_pieces(outcomes, weights)] or _evenness(outcomes, stacks)


def _flat_pieces(outcomes: Outcomes, weights: Sequence[Tensor]) -> Iterator[Check]:
    if flat := [
        t for t in weights if len(t.form.shape) == 1 and t.dtype.category == "float" and is_matrix_name(t.name)
    ]:
        message = (
            f"a flattened shard was saved in place of the matrix {_folded([tensor.name for tensor in flat])}. "
            "Gather the shards of all ranks before saving."
        )
        yield outcomes.failed("shape_mismatch", message, (f"{t.name} is {list(t.shape)}" for t in flat))


def _evenness(outcomes: Outcomes, stacks: Sequence[tuple[Scope, Stack]]) -> Iterator[Check]:
    """The pass, if any layers were compared."""
    if count := sum(len(stack.numbers) for scope, stack in stacks if stack.numbers - {0} and not _shares(scope.config)):
        yield outcomes.passed(f"no tensor is missing from any of {plural(count, 'layer')}")


def _folded(names: Sequence[str]) -> str:
    return some([name for name, _ in fold(names, str)])


def _absent_from(stack: Stack, config: Mapping[str, Any]) -> Iterator[str]:
    """The core parts that a layer lacks, if it has nothing in their place and the config makes no exception of it."""
    if _shares(config):
        return
    names: dict[int, list[str]] = {number: [] for number in stack.numbers}
    for number, name in zip(stack.blocks, stack.names, strict=True):
        names[number].append(name)
    modules_of = cache(_modules)  # Most layers are alike.
    parts = {number: modules_of(tuple(own)) for number, own in names.items() if number not in stack.draft_numbers}
    kinds = {number: _declared_kind(config, number, len(parts)) for number in parts}
    layouts = {(kinds[number], frozenset(held)): held for number, held in parts.items()}
    for number, held in sorted(parts.items()) if len(layouts) > 1 else ():
        fuller = (
            other for (kind, modules), other in layouts.items() if kind == kinds[number] and modules > held.keys()
        )
        lacking = {name for other in fuller for module, name in other.items() if module not in held}
        yield from (f"{stack.prefix}.{number}.{name}" for name in sorted(lacking) if is_core_part(name))


def _modules(names: Sequence[str]) -> dict[str, str]:
    """A layer's modules, with the name of a tensor of each."""
    held: dict[str, str] = {}
    for name in names:
        module = _PARAMETER.sub("", name)
        held[module] = name if name.endswith("weight") else held.get(module, name)
    return held


def _shares(config: Mapping[str, Any]) -> bool:
    return any(value and _SHARING.search(str(key)) for key, value in config.items())


def _declared_kind(config: Mapping[str, Any], number: int, count: int) -> Hashable:
    """All that the config says of one layer alone: its entry in `layer_types`, or its place in a list of layers."""
    said: list[Any] = []
    for key, value in config.items():
        if (
            isinstance(value, (list, str))
            and len(value) == count > number
            and (type(value) is list or "pattern" in key)
        ):
            said.append(repr(value[number]) if type(value[number]) is not float else None)
        if isinstance(value, list) and "layer" in str(key) and all(type(each) is int for each in value):
            said.append(number in value)
        if isinstance(value, Mapping) and "layer" in str(key):
            said.append(repr(value.get(str(number))))
    return tuple(said)


def _lack_of_embedding(scope: Scope) -> str | None:
    vocabulary = scope.value_of("vocab_size", None)
    if vocabulary is None or not any(stack.is_layers for stack in scope.stacks) or embedding_rows(scope.tensors):
        return None
    # A part that attends to another's output may take no tokens, or share the other's table.
    if scope.label not in ("", "text_config.") or any(stack.has("cross_?att") for stack in scope.stacks):
        return None
    in_layers = {tensor.name for stack in scope.stacks if stack.is_layers for tensor in stack.tensors}
    outside = [tensor for tensor in scope.tensors if tensor.name not in in_layers]
    if any(len(tensor.shape) > 2 or _OTHER_INPUT.search(tensor.name) for tensor in outside):
        return None
    if any(_may_be_the_table(tensor, scope, vocabulary) for tensor in outside):
        return None
    return f"{scope.label}vocab_size is {vocabulary}, and there is no embedding like embed_tokens.weight"


def _may_be_the_table(tensor: Tensor, scope: Scope, vocabulary: int) -> bool:
    if head_rows([tensor]):  # A tied table can be stored under the head's name.
        return scope.config.get("tie_word_embeddings") is not False
    if re.search(r"pos|wpe|token_type|pooler|dense", tensor.name):
        return False
    is_packed = tensor.dtype.category != "float" or len(tensor.shape) == 1
    return (
        "emb" in tensor.name and "orm" not in tensor.name
        if is_packed
        else 2 * max(tensor.shape, default=0) >= vocabulary
    )
