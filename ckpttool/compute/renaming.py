"""Changing the names of a model's tensors."""

from __future__ import annotations

import itertools
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ckpttool.model.errors import RefusedError, usage
from ckpttool.model.notes import Note
from ckpttool.model.tensor import Tensor

# What DataParallel, torch.compile, FSDP, activation checkpointing and Lightning put into names.
WRAPPERS = frozenset({
    "module", "_orig_mod", "_fsdp_wrapped_module", "_fpw_module", "_checkpoint_wrapped_module", "_forward_module",
    "_original_module", "_ddp_wrapped_module",
})  # fmt: skip
_MAX_PREFIX_PARTS = 3


@dataclass(frozen=True, kw_only=True)
class Renaming:
    """Changes to the names of model and EMA tensors, applied in the order of these fields."""

    strip_prefix: Sequence[str] = ()
    unwrap: bool = False
    rename: Sequence[tuple[str, str]] = ()  # Regular expressions, each with its replacement.

    def __post_init__(self) -> None:
        if isinstance(self.strip_prefix, str):
            object.__setattr__(self, "strip_prefix", (self.strip_prefix,))
        for pattern, text in self.rename:
            try:
                re.sub(pattern, text, "")
            except (re.error, IndexError) as error:
                raise usage(f"--rename {pattern}={text} is not valid: {error}", "Write REGEX=TEXT") from error

    def __bool__(self) -> bool:
        return bool(self.strip_prefix or self.unwrap or self.rename)

    def apply(self, name: str) -> str:
        for prefix in self.strip_prefix:
            name = name.removeprefix(prefix)
        if self.unwrap:
            name = unwrapped(name)
        for pattern, text in self.rename:
            name = re.sub(pattern, text, name)
        return name

    def flags(self) -> str:
        """As they are typed."""
        flags = [f"--strip-prefix {shlex.quote(prefix)}" for prefix in self.strip_prefix] + ["--unwrap"] * self.unwrap
        return " ".join([*flags, *(f"--rename {shlex.quote(f'{pattern}={text}')}" for pattern, text in self.rename)])


NO_RENAMING = Renaming()


def unused_rules(renaming: Renaming, names: Sequence[str]) -> list[Note]:
    """A warning for each prefix and pattern that matches none of the names, as they are when its turn comes."""
    steps = [Renaming(strip_prefix=(prefix,)) for prefix in renaming.strip_prefix]
    steps += [Renaming(unwrap=True)] * renaming.unwrap + [Renaming(rename=(rule,)) for rule in renaming.rename]
    notes = []
    for step in steps:
        renamed = [step.apply(name) for name in names]
        is_used = renamed != list(names) or any(re.search(rule[0], name) for rule in step.rename for name in names)
        if not is_used and not step.unwrap:
            example = f"; the first is {names[0]}" if names else ""
            notes.append(Note("unused_rename", f"warning: `{step.flags()}` matches no name{example}"))
        names = renamed
    return notes


def unwrapped(name: str) -> str:
    if "_mod" not in name and "module." not in name:
        return name
    *path, leaf = name.split(".")
    return ".".join([*(part for part in path if part not in WRAPPERS), leaf])


def wrappers_in(names: Iterable[str]) -> dict[str, int]:
    """Each wrapper, such as "module.", with the number of names that it is in.

    `module` can be a layer's real name. It is taken for one where removing it would make two names the same.
    """
    names = list(names)
    suspects = [name for name in names if "_mod" in name or "module." in name]
    counts = Counter(f"{part}." for name in suspects for part in WRAPPERS.intersection(name.split(".")[:-1]))
    if "module." in counts and len(set(map(unwrapped, names))) < len(names):
        del counts["module."]
    return dict(sorted(counts.items()))


def flags_to_match(names: Iterable[str], others: Iterable[str]) -> str | None:
    """For a message: the flags that give two models the same names, or None if no prefix is what differs."""
    sides = set(names), set(others)
    if sides[0] == sides[1] or len(sides[0]) != len(sides[1]):
        return None
    prefixes = [prefix for side in sides for prefix in _shared_prefixes(side)]
    choices = [(), *((prefix,) for prefix in prefixes), *itertools.permutations(prefixes, 2)]
    for stripped, unwrap in itertools.product(choices, (False, True)):
        renaming = Renaming(strip_prefix=stripped, unwrap=unwrap)
        renamed = [set(map(renaming.apply, side)) for side in sides]
        if renamed[0] == renamed[1] and len(renamed[0]) == len(sides[0]):
            return f"`{renaming.flags()}`"  # A prefix ends in a dot, and so may the sentence around it.
    return None


def _shared_prefixes(names: set[str]) -> list[str]:
    first = min(names).split(".")[:-1][:_MAX_PREFIX_PARTS]
    prefixes = itertools.accumulate(f"{part}." for part in first)
    return [prefix for prefix in prefixes if all(name.startswith(prefix) for name in names)]


def rename_tensors(tensors: Sequence[Tensor], renaming: Renaming, path: Path) -> tuple[Tensor, ...]:
    if not renaming:
        return tuple(tensors)
    renamed = []
    first: dict[tuple[str, str], str] = {}
    for tensor in tensors:
        name = renaming.apply(tensor.name) if tensor.role in ("model", "ema") else tensor.name
        if (other := first.setdefault((tensor.role, name), tensor.name)) != tensor.name:
            detail = f"{other} and {tensor.name} would both be named {name}"
            raise RefusedError(
                path, "name_collision", detail, "Change the renaming flags, or leave one out with --exclude"
            )
        renamed.append(tensor.placed(tensor.role, name, tensor.where))
    return tuple(renamed)
