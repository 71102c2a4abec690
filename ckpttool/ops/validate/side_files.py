"""The files of a checkpoint that reading its tensors does not open, or does not miss."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from ckpttool.adapters.draft import missing_file
from ckpttool.containers.detect import HEAD_BYTES, stand_in
from ckpttool.containers.text.files import parse_json, read_text
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import CheckpointError, DamagedError, truncated
from ckpttool.model.limits import MIB
from ckpttool.model.tensor import files_of
from ckpttool.storage.files import list_folder, open_file

_PARSED_BYTES = 2 * MIB  # A tokenizer's JSON can be tens of megabytes, and ten times that once it is parsed.
_NEVER_EMPTY = (".json", ".model")
_SHARD = re.compile(r"(.+)-\d+(-of-\d+\..+)")
# A file that `save_pretrained` writes only together with a config.
_NEEDS_CONFIG = {
    "generation_config.json": "config.json",
    "adapter_model.safetensors": "adapter_config.json",
    "adapter_model.bin": "adapter_config.json",
}


def side_file_errors(checkpoint: Checkpoint) -> Iterator[CheckpointError]:
    reported = {problem.error.path for problem in checkpoint.problems}
    opened = files_of(checkpoint.tensors)
    for path in checkpoint.files:
        try:
            if path not in reported and path not in opened and not path.is_dir():
                _require_whole(path)
            if path != checkpoint.path and path.name in _NEEDS_CONFIG:
                config = path.with_name(_NEEDS_CONFIG[path.name])
                if not checkpoint.config and not config.exists():
                    raise missing_file(config, "from_pretrained")
            if ".index." in path.name and path not in reported:
                _require_every_shard_listed(path, checkpoint)
        except CheckpointError as error:
            yield error


def _require_whole(path: Path) -> None:
    file = open_file(path)
    error = stand_in(file, file.read(0, HEAD_BYTES))
    # A README may well be HTML, and a marker file empty.
    if error is not None and (error.cause == "git_lfs_pointer" or path.suffix in _NEVER_EMPTY):
        raise error
    if path.suffix == ".json":
        if file.size <= _PARSED_BYTES:
            parse_json(path, read_text(path))
        elif not file.read(file.size - HEAD_BYTES).rstrip().endswith((b"}", b"]")):
            raise truncated(path, "the JSON stops unfinished")


def _require_every_shard_listed(index: Path, checkpoint: Checkpoint) -> None:
    """A shard that the index never names is not opened at all, and its tensors are silently not loaded."""
    listed = {path.name for path in checkpoint.files if path.parent == index.parent}
    sets = {match.groups() for name in listed if (match := _SHARD.fullmatch(name))}
    for name in list_folder(index.parent).files:
        if name not in listed and (match := _SHARD.fullmatch(name)) and match.groups() in sets:
            detail = f"the index places no tensor in {name}, which is one of its shards"
            raise DamagedError(index, "index_mismatch", detail, "Save or download the whole model again")
