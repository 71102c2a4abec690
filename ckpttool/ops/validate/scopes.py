"""Pairing each section of a config, such as `vision_config`, with the weights that it describes."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from ckpttool.model.tensor import Tensor
from ckpttool.ops.validate.blocks import Stack, stacks_in
from ckpttool.ops.validate.settings import MODALITIES, TEXT_WORDS, Meaning, Side, meaning_of, part_words

_MAX_DEPTH = 6
_OTHER_MODALITIES = frozenset().union(*MODALITIES) - TEXT_WORDS
_BEFORE_NUMBER = re.compile(r"\.\d+\.")


@dataclass(eq=False)
class Scope:
    label: str  # Such as "text_config.", and empty at the top.
    config: Mapping[str, Any]
    tensors: Sequence[Tensor]

    @cached_property
    def fields(self) -> dict[str, Meaning]:
        return _sizes_set_by(self.config)

    @cached_property
    def stacks(self) -> list[Stack]:
        return stacks_in(self.tensors)

    def value_of(self, size: str, side: Side) -> int | None:
        keys = [key for wanted in (side, None) for key, each in self.fields.items() if each == (size, wanted)]
        return int(self.config[keys[0]]) if keys else None

    def layers_for(self, meaning: Meaning) -> list[Stack]:
        """The lists of layers that a field can be about, the likeliest first."""
        stacks = [stack for stack in self.stacks if stack.is_layers]
        stacks = [stack for stack in stacks if not words_in(stack.prefix) & _OTHER_MODALITIES] or stacks
        decoders = [stack for stack in stacks if "decoder" in words_in(stack.prefix)]
        others = [stack for stack in stacks if stack not in decoders]
        if meaning.side == "decoder":
            return decoders
        if meaning.side == "encoder" or (meaning.size, "decoder") in self.fields.values():
            return others
        return stacks


def words_in(name: str) -> set[str]:
    return set(re.split(r"[._/]", name.lower()))


def scopes_of(config: Mapping[str, Any], tensors: Sequence[Tensor], label: str = "") -> Iterator[Scope]:
    """A nested section takes the tensors that are named like it. The rest are the text model's, or else the top's."""
    sections = {key: value for key, value in config.items() if _describes_a_model(value, label.count("."))}
    shares: dict[str | None, list[Tensor]] = {key: [] for key in (None, *sections)}
    wanted = {key: words for key in sections if (words := part_words(key))}
    owner_of = cache(lambda stem: _owner(stem, wanted))
    for tensor in tensors:
        shares[owner_of(_BEFORE_NUMBER.split(tensor.name, 1)[0]) if wanted else None].append(tensor)
    heir = next((key for key in sections if part_words(key) <= TEXT_WORDS), None)
    # The top often repeats sizes of the text model, with stale values that nothing reads.
    shadowed = set(_sizes_set_by(sections[heir]).values()) if heir is not None else set()
    own = {key: value for key, value in config.items() if meaning_of(key, config) not in shadowed}
    yield Scope(label, own, shares[None])
    if heir is not None and not any(stack.is_layers for stack in stacks_in(shares[heir])):
        shares[heir] += shares[None]
    for key, section in sections.items():
        yield from scopes_of(section, shares[key], f"{label}{key}.")


def _sizes_set_by(config: Mapping[str, Any]) -> dict[str, Meaning]:
    meanings = ((key, meaning_of(key, config)) for key, value in config.items() if type(value) is int)
    return {
        key: meaning
        for key, meaning in meanings
        if meaning and (config[key] > 0 or (config[key] == 0 and meaning.size == "num_hidden_layers"))
    }


def _describes_a_model(value: Any, depth: int) -> bool:
    if not isinstance(value, Mapping) or depth > _MAX_DEPTH:
        return False
    if "model_type" in value or "_class_name" in value or _sizes_set_by(value):
        return True
    return any(_describes_a_model(inner, depth + 1) for inner in value.values())


def _owner(stem: str, sections: Mapping[str, frozenset[str]]) -> str | None:
    """The section that the outermost telling part of a name fits best, such as `vision_config` for `visual`."""
    for segment in stem.split("."):
        own = words_in(segment)
        alike = own.union(*(group for group in MODALITIES if own & group))
        fitting = [(len(words), len(words & own), key) for key, words in sections.items() if words <= alike]
        if fitting:
            return max(fitting)[2]
    return None
