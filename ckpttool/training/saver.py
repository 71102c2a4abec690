"""One save across the ranks: what each captures while the loop waits, and what each then writes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ckpttool.model.notes import Note
from ckpttool.model.resources import Resources
from ckpttool.training import parts, rank_state, replicas, saving
from ckpttool.training.background import Writes
from ckpttool.training.channel import Channel
from ckpttool.training.frozen import FrozenWeights
from ckpttool.training.parts import Key, Parts
from ckpttool.training.rank0_writer import Rank0Writer
from ckpttool.training.ranks import Ranks
from ckpttool.training.shards import Shards, has_shards
from ckpttool.training.snapshot import Snapshot
from ckpttool.training.warn import warn


@dataclass(frozen=True)
class _Survey:
    """What a rank tells the others before anything is copied."""

    is_sharded: bool
    outline: Mapping[str, str]
    buffers: Mapping[Key, str]
    thawed: Mapping[Key, bool]


@dataclass
class Save:
    """A save on one rank, filled in as it goes."""

    step: int
    state: Parts
    dicts: Mapping[str, Any] = field(default_factory=dict)
    shards: Shards | None = None
    sums: replicas.Sums = field(default_factory=dict)
    contents: saving.Contents | None = None  # Only rank 0 has them.
    entries: dict[str, Any] = field(default_factory=dict)  # Of the state file, beside those in `contents`.


@dataclass(kw_only=True)
class Saver:
    ranks: Ranks
    writes: Writes
    writer: Rank0Writer
    frozen: FrozenWeights
    config: Mapping[str, Any]
    resources: Resources
    _snapshot: Snapshot | None = None
    _channel: Channel | None = None
    _compared_outline: Mapping[str, str] | None = None

    def capture(self, step: int, state: Parts) -> Save:
        """Every rank calls it. It waits for the save before, whose memory the snapshot takes over."""
        save = Save(step, state)
        surveys = self.ranks.together(partial(self._survey, save))
        warn(self.frozen.forget(each.thawed for each in surveys))
        if any(each.is_sharded for each in surveys):
            replicas.require_one_outline([each.outline for each in surveys])
            self._channel = self._channel or Channel(self.ranks.size)
        by_rank = self.ranks.together(partial(self._copy, save, surveys[self.ranks.rank], surveys[0]))
        self._compared_outline = surveys[0].outline
        save.dicts, save.entries = {}, rank_state.merged(by_rank)
        if frozen := self.frozen.table():
            save.entries["frozen"] = frozen
        return save

    def write(self, save: Save, facts: Mapping[str, Any]) -> None:
        """Every rank calls it. `facts` are the first entries of the state file."""
        work = self._work(save, facts)
        if self.writes.is_in_background:
            self.writes.start(work)
        else:
            self.ranks.together(partial(self.writes.start, work))

    def close(self) -> None:
        self._snapshot = None
        if self._channel is not None and not self.writes.is_busy:
            self._channel.close()

    def _survey(self, save: Save) -> _Survey:
        # First and on every rank, as some state dicts are gathered from them all.
        save.dicts = dicts = {name: parts.bare_state_dict(part) for name, part in save.state.items()}
        self.writes.wait()
        if self.ranks.rank == 0:
            self.writer.require_free(save.step)
        is_sharded, has_others = has_shards(dicts), self.ranks.size > 1
        return _Survey(
            is_sharded,
            replicas.outline(replicas.shared_tensors(save.state, dicts)) if is_sharded and has_others else {},
            rank_state.buffer_digests(save.state, dicts) if has_others else {},
            self.frozen.thawed(save.state, dicts),
        )

    def _copy(self, save: Save, own: _Survey, first: _Survey) -> rank_state.RankState:
        models, dicts = parts.model_names(save.state, save.dicts), self.frozen.left_out_of(save.dicts)
        buffers = [key for key, digest in own.buffers.items() if digest != first.buffers.get(key)]
        own_buffers = {f"{name}/{key}": dicts[name][key] for name, key in buffers}
        self._snapshot = Snapshot(copy=self.writes.is_in_background, previous=self._snapshot)
        if own.is_sharded:
            save.shards = Shards(self._snapshot, self.ranks.rank)
            rest = save.shards.take_from(dicts, models)
            if own.outline and own.outline != self._compared_outline:
                save.sums = replicas.sums_of_copies(replicas.shared_tensors(save.state, dicts), self.ranks.size)
            dicts = rest
        if self.ranks.rank == 0:
            save.contents = saving.capture(save.state, dicts, models, self._snapshot)
        self._snapshot.seal()
        return rank_state.capture(save.state, dicts, own_buffers, is_alone=self.ranks.size == 1)

    def _work(self, save: Save, facts: Mapping[str, Any]) -> Callable[[], list[Note]] | None:
        """What this rank has to write, if anything."""
        if save.contents is not None:
            tree = {**facts, **save.contents.state, **save.entries}
            if save.shards is None:
                return partial(self.writer.write, save.step, partial(self._write_whole, save.contents.weights, tree))
        if save.shards is None:
            return None
        from ckpttool.training import shard_writing  # Here, as nothing can be imported while Python exits.

        channel, shards = self._channel, save.shards
        assert channel is not None
        if save.contents is None:
            return partial(shard_writing.follow, channel, shards, save.sums, self.ranks.rank)

        def lead() -> list[Note]:
            with shard_writing.Lead(channel, shards, save.sums) as ranks:

                def write(path: Path) -> None:
                    ranks.write(
                        path, saving.files_beside_shards(path, tree, shards.ties(), self.config), self.resources
                    )

                return [*self.writer.write(save.step, write), *ranks.notes()]

        return lead

    def _write_whole(self, weights: Mapping[str, Any], tree: Mapping[str, Any], path: Path) -> None:
        saving.write(path, weights, tree, self.config, self.resources)
