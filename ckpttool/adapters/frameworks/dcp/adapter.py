"""torch.distributed.checkpoint: a folder of `.metadata` and `.distcp` files, as FSDP and tensor parallelism save."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from ckpttool.adapters.common.subfolders import ShardedFormat, with_host_facts
from ckpttool.adapters.draft import Draft
from ckpttool.adapters.frameworks.hf.folder import read_config
from ckpttool.adapters.probe import Probe
from ckpttool.model.checkpoint import Checkpoint, Finding, Problem
from ckpttool.model.errors import CheckpointError, DamagedError, UnreadableError
from ckpttool.model.tree import mapping_of

_METADATA = ".metadata"
_RANK_METADATA = re.compile(r"__(\d{1,9})\.metadata")
_DATA = re.compile(r"__(\d{1,9})_\d+\.distcp")
_UNSHARDED_FILES = ("meta.pt", "common.pt")  # Where Lightning and Megatron keep the rest of the state.
_COMMON_STATE = "common_state/shard_0_1"


class Dcp(ShardedFormat):
    name = "dcp"
    priority = 10  # A data file starts like one that torch.save wrote.
    markers = (_METADATA, "__*.metadata")
    own_files = ("__*.distcp", ".metadata.tmp", "metadata.json", "run_config.yaml", "train_state.pt", *_UNSHARDED_FILES)

    def claims(self, probe: Probe) -> bool:
        if not probe.is_folder:
            return probe.name.endswith(".distcp") or (probe.name.endswith(_METADATA) and _is_metadata(probe))
        if any(name.endswith(".distcp") for name in probe.listing.files):
            return True
        return any(_is_metadata(probe / name) for name in _metadata_names(probe)[:1])

    def read(self, probe: Probe) -> Checkpoint:
        if not probe.is_folder:
            detail = "this is one file of a distributed checkpoint, and cannot be read by itself"
            raise UnreadableError(probe.path, "not_a_checkpoint", detail, f"Give its folder, {probe.parent.path}")
        draft, names = Draft(probe, self.name), _metadata_names(probe)
        if absent := _absent_metadata(probe, names):
            draft.unfinished = f"it has no {absent}, which is written last"
            remedy = "Wait if it is still being saved; otherwise copy the folder again, with its hidden files"
            draft.problems.append(Problem(DamagedError(probe.path, "missing_file", draft.unfinished, remedy)))
        else:
            _read_state(draft, names)
        draft.files += [probe.path / name for name in probe.listing.files if _DATA.fullmatch(name)]
        return with_host_facts(draft.finish())

    def checks_within(self, checkpoint: Checkpoint) -> Iterable[Finding]:
        return self.checks(checkpoint) if any(file.suffix == ".distcp" for file in checkpoint.files) else ()

    def checks(self, checkpoint: Checkpoint) -> Iterable[Finding]:
        from ckpttool.containers.torch.distributed import Chunk
        from ckpttool.sources.sharded import Tiled

        sources = [tensor.source for tensor in checkpoint.tensors]
        parts = (part for s in sources for part in ([t.source for t in s.tiles] if isinstance(s, Tiled) else [s]))
        chunks = [part for part in parts if isinstance(part, Chunk)]
        if not checkpoint.problems:  # A gap or an overlap is found on opening, and is among the problems.
            yield Finding("chunk_coverage", "pass", f"{len(chunks):,} chunks cover each tensor exactly once")
        try:
            for chunk in chunks:
                chunk.open()
        except CheckpointError as error:
            yield Finding("chunk_headers", "fail", str(error), error.cause)
        else:
            if chunks:
                yield Finding("chunk_headers", "pass", "each chunk has the dtype and shape that the metadata gives")


def _is_metadata(file: Probe) -> bool:
    try:
        return b"torch.distributed." in file.head
    except CheckpointError:
        return False


def _metadata_names(folder: Probe) -> list[str]:
    if _METADATA in folder.files:
        return [_METADATA]
    by_rank = {int(match[1]): match[0] for name in folder.listing.files if (match := _RANK_METADATA.fullmatch(name))}
    return [by_rank[rank] for rank in sorted(by_rank)]


def _absent_metadata(folder: Probe, names: list[str]) -> str | None:
    if not names or names == [_METADATA]:
        return None if names else _METADATA
    ranks = (match[1] for name in folder.listing.files if (match := _DATA.fullmatch(name)))
    return next((name for rank in ranks if (name := f"__{rank}.metadata") not in folder.files), None)


def _read_state(draft: Draft, metadata_names: list[str]) -> None:
    from ckpttool.adapters.frameworks.dcp.state import StateReader

    folder, reader = draft.probe, StateReader(draft, metadata_names)
    for name in filter(folder.files.__contains__, _UNSHARDED_FILES):
        with draft.part("optimizer", "scheduler", "rng", "other"):
            tree = draft.read(folder / name).tree
            _add_to(draft.state, name, tree)
    _lift_common_state(draft.state)
    draft.place()
    reader.report_damage()
    with draft.part("other"):  # A counter that was saved as a tensor is in a chunk, which may be damaged.
        draft.learn(draft.state)
        draft.learn(draft.state.get("app"))  # The key that torch's tutorial gives to all of the training state.
    read_config(draft, folder)


def _add_to(state: dict[Any, Any], name: str, tree: Any) -> None:
    for key, value in (mapping_of(tree) or {name: tree}).items():
        state[f"{name}/{key}" if key in state else key] = value


def _lift_common_state(state: Any) -> None:
    """Newer Megatron keeps what `common.pt` held among the chunks, in a list of one."""
    held = state.get(_COMMON_STATE) if isinstance(state, dict) else None
    tree = held[0] if isinstance(held, list) and len(held) == 1 else held
    if isinstance(tree, dict):
        del state[_COMMON_STATE]
        _add_to(state, "common_state", tree)


ADAPTER = Dcp()
