"""What `from_pretrained` needs of the names and of an adapter's shapes."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from ckpttool.compute.renaming import wrappers_in
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.phrases import plural, some
from ckpttool.model.tensor import Tensor
from ckpttool.ops.validate.blocks import embedding_rows
from ckpttool.ops.validate.results import Check, Outcomes
from ckpttool.ops.validate.settings import is_count

_OUTER_MODULE = re.compile(r"([^.\d][^.]*\.)*module\.")
_LORA = re.compile(r"(.+)\.lora_(?:embedding_)?([AB])(?:\.[^.]+)?(?:\.weight)?")


def check_lora(checkpoint: Checkpoint, weights: Sequence[Tensor]) -> Iterator[Check]:
    config, outcomes = checkpoint.config or {}, Outcomes(checkpoint.path, "lora_rank")
    key = next((key for key in ("lora_r", "lora_rank", "r") if is_count(config.get(key))), None)
    halves = [(match, t) for t in weights if key and len(t.shape) > 1 and (match := _LORA.fullmatch(t.name))]
    if key is None or not (halves or "peft_type" in config):
        return
    claim = f"{key} is {config[key]}"
    if config.get("peft_type", "LORA") != "LORA" or not halves:
        yield outcomes.skipped("not_derivable", f"{claim}, and the weights are not plain LoRA matrices")
        return
    wrong = []
    for match, tensor in halves:
        field, expected = _rank_for(match[1], config.get("rank_pattern")) or (key, config[key])
        rank = tensor.shape[match[2] == "B"]
        # LoRA on a parameter that stacks several experts stacks their ranks too.
        if rank != expected and not (config.get("target_parameters") and rank % expected == 0):
            wrong.append(f"{field} is {expected}, the weights have {rank} ({tensor.name})")
    if wrong:
        yield outcomes.failed("config_mismatch", wrong[0], wrong if len(wrong) > 1 else ())
    else:
        yield outcomes.passed(f"{claim}, in {plural(len(halves), 'tensor')}")


def _rank_for(module: str, patterns: Any) -> tuple[str, int] | None:
    """The first entry of `rank_pattern` that matches the end of a module's name, as PEFT chooses it."""
    module = module.removeprefix("base_model.model.")
    for pattern, rank in patterns.items() if isinstance(patterns, Mapping) else ():
        try:
            if is_count(rank) and re.fullmatch(rf"(.*\.)?({pattern})", module):
                return f"rank_pattern.{pattern}", rank
        except re.error:
            continue
    return None


def check_head(checkpoint: Checkpoint, weights: Sequence[Tensor]) -> Iterator[Check]:
    """A language model that was saved with a tied head, under a config that no longer ties it, gets a random one."""
    config = checkpoint.config or {}
    classes, vocabulary = config.get("architectures"), config.get("vocab_size")
    if config.get("tie_word_embeddings") is not False or "peft_type" in config or not is_count(vocabulary):
        return
    if not (isinstance(classes, list) and any(str(name).endswith(("ForCausalLM", "LMHeadModel")) for name in classes)):
        return
    wide = [tensor for tensor in weights if len(tensor.shape) > 1 and 2 * max(tensor.shape) >= config["vocab_size"]]
    if len(wide) == 1 and embedding_rows(wide) and not any("head" in tensor.name for tensor in weights):
        message = f"tie_word_embeddings is false, and the weights have no output head beside {wide[0].name}"
        yield Outcomes(checkpoint.path, "vocabulary").failed("config_mismatch", message)


def check_wrappers(checkpoint: Checkpoint) -> Iterator[Check]:
    """`from_pretrained` matches names as they are, and only warns when it is left with a random model."""
    config = checkpoint.config or {}
    has_config_file = any(file.name in ("config.json", "adapter_config.json") for file in checkpoint.files)
    if not has_config_file or not config.keys() & {"model_type", "architectures", "peft_type", "_class_name"}:
        return
    outcomes, names = Outcomes(checkpoint.path, "wrappers"), checkpoint.by_role("model")
    from ckpttool.adapters.common.lora.adapter import has_lora_layers

    if "peft_type" not in config and has_lora_layers(names):
        example = next((name for name in names if "lora" in name), next(iter(names)))
        message = f"it holds a LoRA adapter ({example}) under a whole model's config"
        message += ", so from_pretrained would give a random model"
        yield outcomes.failed("adapter_not_merged", f"{message}. Merge the adapter with `ckpttool convert --base`.")
        return
    if fault := _misnamed_adapter(names) if "peft_type" in config else _left_by_peft(names):
        yield outcomes.failed("key_mismatch", fault)
        return
    found = wrappers_in(names)
    # Within a numbered block, `module` is the architecture's own name for a layer, as in LeViT.
    if "module." in found and not any(_OUTER_MODULE.match(name) for name in names):
        del found["module."]
    if found:
        amount = f"{max(found.values()):,} of {plural(len(names), 'name')}"
        message = (
            f"{some(list(found))} is in {amount}, so from_pretrained would not load those weights, "
            "and would start them at random"
        )
        yield outcomes.failed("key_mismatch", f"{message}. `ckpttool convert --unwrap` removes it.")
    elif names:
        yield outcomes.passed("no name has a wrapper prefix")


def _left_by_peft(names: Collection[str]) -> str | None:
    if wrapped := [name for name in names if name.startswith("base_model.model.") or ".base_layer." in name]:
        return (
            f"{len(wrapped):,} of {plural(len(names), 'name')} are those of a PEFT model, such as {wrapped[0]}, so "
            "from_pretrained would not load those weights, and would start them at random. "
            "Save the model that merge_and_unload() returns."
        )
    return None


def _misnamed_adapter(names: Collection[str]) -> str | None:
    """PEFT loads what it finds under its own names, and leaves the rest of an adapter as if it had never trained."""
    halves = [name for name in names if _LORA.fullmatch(name)]
    if bare := [name for name in halves if "base_model." not in name]:
        return (
            f"{len(bare):,} of {plural(len(names), 'name')} lack the prefix base_model.model., such as {bare[0]}, so "
            "PEFT would load none of them. `ckpttool convert --rename '^=base_model.model.'` adds it."
        )
    return None
