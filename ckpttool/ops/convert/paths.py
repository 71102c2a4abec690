"""Which target a conversion writes, where, and what it may not write over."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from ckpttool.adapters.common.filenames import stem_of
from ckpttool.model.errors import RefusedError, usage
from ckpttool.storage.files import PathLike, as_path, exists, is_dir, is_same_file
from ckpttool.storage.staging import recover
from ckpttool.writers.bundle import TARGETS, Packaging, Target
from ckpttool.writers.plan import Plan

_BY_SUFFIX = {suffix: target for target, traits in TARGETS.items() for suffix in traits.suffixes}


def choose_target(to: Target | None, destination: Path | None, fallback: Target | None = None) -> Target:
    if to is None and destination is not None:
        to = _BY_SUFFIX.get(destination.suffix.lower(), fallback)
    remedy = f"Choose one with --to {'|'.join(TARGETS)}"
    if to is None and destination is not None:
        raise usage("its extension names no format that can be written", remedy, destination)
    if to not in TARGETS:
        detail = "the format to write is not given" if to is None else f"{to} is not a format that can be written"
        raise usage(detail, remedy)
    return to


def require_file_name(destination: PathLike, target: Target) -> None:
    """`Path` drops a trailing slash, which would turn `out/` into a file called `out`."""
    if TARGETS[target].is_one_file and str(destination).endswith(("/", os.sep)):
        path = as_path(destination)
        raise usage(
            f"the {target} format is a single file, but this names a folder",
            f"Give a file name, such as {path / 'model'}{TARGETS[target].ending}",
            path,
        )


def require_applicable(packaging: Packaging, target: Target) -> None:
    flags = {
        "--config": (packaging.config is not None, ("hf",)),
        "--tokenizer": (packaging.tokenizer is not None, ("hf",)),
        "--max-shard-size": (packaging.max_shard_size, ("hf",)),
        "--tied": (packaging.tied, ("safetensors", "hf")),
        "--metadata": (packaging.metadata, ("safetensors", "hf")),
    }
    for flag, (is_given, targets) in flags.items():
        if is_given and target not in targets:
            raise usage(f"{flag} does not apply to {target}", f"Leave it out, or use --to {' or '.join(targets)}")


def default_destination(source: Path, target: Target, whole: bool) -> Path:
    """A name beside the source, and never the source's own."""
    if source.name in ("", ".."):
        source = Path(os.path.relpath(os.path.dirname(os.path.abspath(source)))) / Path(os.path.abspath(source)).name
    stem = source.name if is_dir(source) else stem_of(source.name) or source.name
    ending = (TARGETS[target].whole_ending if whole else None) or TARGETS[target].ending
    return source.with_name(f"{stem}{'-converted' if stem + ending == source.name else ''}{ending}")


def recover_around(destination: Path) -> list[str]:
    """Clear what a killed conversion to this destination left, whether it was a file or a folder."""
    return list(dict.fromkeys(note for folder in (destination, destination.parent) for note in recover(folder)))


def protect_sources(plan: Plan, sources: Iterable[Path], loss: str) -> None:
    """Refuse to replace a source's file with an output from which it could not be made again."""
    taken = [plan.folder / name for name in (*(file.name for file in plan.files), *plan.remove)]
    sources = list(sources)
    for path in filter(exists, taken):
        if any(is_same_file(path, source) for source in sources):
            detail = f"this is one of the input files, and the output {loss}, so it is not replaced, even with --force"
            raise RefusedError(path, "would_lose_source", detail, "Write somewhere else")
