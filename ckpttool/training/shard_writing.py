"""Writing a sharded save: torch.distributed.checkpoint plans and writes each rank's file, and rank 0 commits them.

Each other rank sends an `Offer`, gets an `Order` or None, and after an order sends what it wrote or why it could not.
This module imports torch, so it is imported at the first sharded save.
"""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import DefaultSavePlanner, FileSystemWriter, metadata, planner

from ckpttool.adapters.frameworks.checkpointer import layout
from ckpttool.model.errors import CheckpointError, RefusedError
from ckpttool.model.notes import Note
from ckpttool.model.resources import Resources
from ckpttool.storage.files import os_errors
from ckpttool.storage.store import store_of
from ckpttool.training import replicas
from ckpttool.training.channel import Channel
from ckpttool.training.ranks import as_told_to_others
from ckpttool.training.shards import Shards
from ckpttool.writers.emit import emit
from ckpttool.writers.plan import FilePlan, Plan, copied_file


@dataclass(frozen=True)
class Offer:
    plan: Any  # A SavePlan with all of a rank's tiles.
    sums: replicas.Sums


@dataclass(frozen=True)
class Order:
    plan: Any  # The tiles that no lower rank has.
    folder: Path
    save: Path  # What to name in an error.


class _Planner(DefaultSavePlanner):  # type: ignore[misc, unused-ignore]
    """It is given tiles in place of DTensors, since a snapshot lies on no device mesh."""

    def __init__(self, shards: Shards) -> None:
        super().__init__(dedup_save_to_lowest_rank=True)
        self._shards = shards

    def create_local_plan(self) -> Any:
        items = []
        for way, tile in self._shards.tiles.items():
            corner, properties = torch.Size(tile.corner), metadata.TensorProperties(tile.values.dtype)
            chunk = metadata.ChunkStorageMetadata(corner, tile.values.shape)
            data = planner.TensorWriteData(chunk, properties, torch.Size(tile.shape))
            index = metadata.MetadataIndex(".".join(way), corner)
            items.append(planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data))
        return planner.SavePlan(items, planner_data={})

    def resolve_data(self, write_item: Any) -> Any:
        return self._shards.tiles[self._shards.ways[write_item.index.fqn]].values.cpu().resolve_conj().contiguous()


class _Writer(FileSystemWriter):  # type: ignore[misc, unused-ignore]
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, per_thread_copy_ahead=0)  # Copying ahead would start CUDA on this thread.

    def storage_meta(self) -> Any:
        """It ends the metadata, and tells a reader whose shards these are if the state file is lost."""
        return metadata.StorageMeta(save_id=layout.MARK)


def _write_tiles(shards: Shards, order: Order) -> list[Any]:
    if not order.plan.items:
        return []
    with os_errors(order.save):
        order.folder.mkdir(parents=True, exist_ok=True)  # A mounted bucket shows no other node an empty folder.
        return list(_Writer(order.folder).write_data(order.plan, _Planner(shards)).wait())


def follow(channel: Channel, shards: Shards, sums: replicas.Sums, rank: int) -> list[Note]:
    """The part of a rank other than 0. Its failure goes to rank 0, which raises it for all."""
    channel.send(0, Offer(_Planner(shards).create_local_plan(), sums))
    if (order := channel.receive(0)) is not None:
        outcome: list[Any] | CheckpointError
        try:
            outcome = _write_tiles(shards, order)
        except Exception as error:
            outcome = as_told_to_others(error, rank)
        channel.send(0, outcome)
    return []


class Lead:
    """Rank 0's part. However its block ends, no other rank is left waiting for an order."""

    def __init__(self, channel: Channel, shards: Shards, sums: replicas.Sums) -> None:
        self._channel, self._shards, self._has_ordered = channel, shards, False
        self._offers = [Offer(_Planner(shards).create_local_plan(), sums), *channel.collect()]

    def __enter__(self) -> Lead:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._has_ordered:
            self._channel.hand_out([None] * (len(self._offers) - 1))

    def notes(self) -> list[Note]:
        return replicas.notes_on_copies([offer.sums for offer in self._offers])

    def write(self, path: Path, own_files: Sequence[FilePlan], resources: Resources) -> None:
        """The last of `own_files` marks the save as complete. It appears only after every rank's file is on disk."""
        _raise_any(self._offers)
        plans, table = _Planner(self._shards).create_global_plan([offer.plan for offer in self._offers])
        plans = _Writer(path).prepare_global_plan(plans)
        data_files = [f"{layout.SHARDS}/__{rank}_0.distcp" for rank, plan in enumerate(plans) if plan.items]
        names = [*data_files, layout.SHARDS_METADATA, *(file.name for file in own_files)]
        with os_errors(path), store_of(path).stage(path, names) as stage:
            places = {name: stage.delegate(name) for name in data_files}
            folder = next(iter(places.values())).parent if places else path
            written = self._have_written([Order(plan, folder, path) for plan in plans])
            _require_seen(path, places, written)
            listing = _metadata_bytes(replace(table, planner_data=self._shards.ways), written)
            files = [copied_file(layout.SHARDS_METADATA, listing), *own_files]
            emit(Plan(path=path, folder=stage.path(names[-1]).parent, files=files), resources)
            stage.commit(names)

    def _have_written(self, orders: Sequence[Order]) -> list[list[Any]]:
        self._has_ordered = True
        self._channel.hand_out(orders[1:])
        try:
            own = _write_tiles(self._shards, orders[0])
        finally:  # The stage is not cleared while others write into it.
            others = self._channel.collect()
        _raise_any(others)
        return [own, *others]


def _raise_any(messages: Sequence[Any]) -> None:
    for each in messages:
        if isinstance(each, CheckpointError):
            raise each


def _require_seen(path: Path, places: Mapping[str, Path], written: Sequence[Sequence[Any]]) -> None:
    """Each file is opened, as NFS may otherwise give a size that it remembers."""
    for rank, results in enumerate(written):
        if results:
            place = places[f"{layout.SHARDS}/{results[0].storage_data.relative_path}"]
            try:
                with place.open("rb") as file:
                    size = file.seek(0, 2)
            except FileNotFoundError:
                size = None
            if size != sum(each.size_in_bytes for each in results):
                detail = f"rank 0 does not see the file that rank {rank} wrote"
                raise RefusedError(path, "not_shared", detail, "Save to a folder that all the nodes share")


def _metadata_bytes(table: Any, written: list[list[Any]]) -> bytes:
    """torch renames this file into place, which some mounts cannot do. So it is made elsewhere."""
    with tempfile.TemporaryDirectory(prefix="ckpttool-build-") as folder:
        _Writer(Path(folder)).finish(table, written)
        return (Path(folder) / ".metadata").read_bytes()
