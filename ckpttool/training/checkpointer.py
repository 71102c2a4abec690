"""`Checkpointer`: saving, rotating and resuming from inside a PyTorch training loop."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Any

from ckpttool.model.errors import UnreadableError, usage
from ckpttool.model.history import Mode
from ckpttool.model.installing import install_command
from ckpttool.model.notes import Note
from ckpttool.model.resources import Resources
from ckpttool.ops.opening import load_checkpoint
from ckpttool.storage.files import PathLike, as_path
from ckpttool.storage.outages import stops_at_outage
from ckpttool.training import parts
from ckpttool.training.background import Writes
from ckpttool.training.best_watch import BestWatch
from ckpttool.training.choosing import choose
from ckpttool.training.folder import RunFolder
from ckpttool.training.frozen import FrozenWeights, unlike_saved
from ckpttool.training.parts import Parts, State
from ckpttool.training.plain_parts import PlainValue
from ckpttool.training.rank0_writer import Rank0Writer
from ckpttool.training.ranks import Ranks
from ckpttool.training.records import MetricHistory, plain_config, plain_metrics
from ckpttool.training.restoring import Restoration
from ckpttool.training.rules import OnFinish, Rules, whole_number
from ckpttool.training.saver import Saver
from ckpttool.training.stopping import StopSignals
from ckpttool.training.warn import warn

_RESOURCES = Resources(jobs=2)  # Enough to keep a disk busy. The other cores are the training's.
_RNG = "rng"


class Checkpointer:
    """Saves a training loop's state as `folder/step_N/`, deletes what no rule keeps, and resumes.

    What stays: the `keep` newest, the `keep_best` best by each metric of `best`, and one every `keep_every` steps;
    with none of these, everything. One that lacks a metric of `best` stays too, unless `drop_unscored`.
    Of those that stay, only the `keep_optimizer` newest keep their optimizer state.
    What is saved: multiples of `every` from `min_step` on, and with `best_only` only improvements.
    `config` is stored, and compared on resuming; `require` names more of its fields that must not change.
    `on_finish` says what stays once the block ends with no exception and no request to stop.
    `trainable_only` leaves frozen weights out, and stores a fingerprint of them that `resume` checks.

    In a process group, every rank makes the same calls. Each writes its own shards of the state's DTensors.
    """

    def __init__(
        self,
        folder: PathLike,
        *,
        keep: int | None = None,
        best: Mapping[str, Mode] | None = None,
        keep_best: int = 1,
        keep_every: int | None = None,
        drop_unscored: bool = False,
        every: int = 1,
        min_step: int = 0,
        best_only: bool = False,
        on_finish: OnFinish = "keep",
        config: Any = None,
        require: Sequence[str] = (),
        background: bool = True,
        handle_signals: bool = False,
        trainable_only: bool = False,
        keep_optimizer: int | None = None,
    ) -> None:
        _require_torch()
        self._rules = Rules(
            keep=keep,
            best={} if best is None else best,
            keep_best=keep_best,
            keep_every=keep_every,
            keep_optimizer=keep_optimizer,
            drop_unscored=drop_unscored,
            every=every,
            min_step=min_step,
            best_only=best_only,
            on_finish=on_finish,
        )
        self._config, self._required = plain_config(config), _names(require)
        if self._required and not self._config:
            raise usage("require= needs a config to compare with", "Give that config with config=")
        self._folder = RunFolder(as_path(folder).absolute(), _RESOURCES)
        self._ranks, self._history, self._watch = Ranks(), MetricHistory(), BestWatch(self._rules, {})
        self._trainable_only, self._frozen = trainable_only, FrozenWeights(self._ranks)
        self._writes = Writes(in_background=background)
        self._writer = Rank0Writer(self._folder, self._rules, self._writes)
        self._saver = Saver(
            ranks=self._ranks,
            writes=self._writes,
            writer=self._writer,
            frozen=self._frozen,
            config=self._config,
            resources=_RESOURCES,
        )
        self._asked_to_stop: str | None = None
        self._agreed_to_stop: str | None = None
        self._has_saved = self._is_closed = False
        self._signals = StopSignals(self.request_stop) if handle_signals else None

    def __enter__(self) -> Checkpointer:
        self._require_open()
        return self

    @stops_at_outage
    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._close(cleanly=kind is None)

    @property
    def history(self) -> dict[int, dict[str, float]]:
        """The metrics given to `save` by step, with those of skipped saves and of the time before `resume`."""
        return self._history.by_step()

    @property
    def stop_reason(self) -> str | None:
        """In a process group a request shows at the next `save`, on all ranks at once, so that they leave together."""
        return self._agreed_to_stop if self._ranks.size > 1 else self._asked_to_stop or self._agreed_to_stop

    @property
    def stop_requested(self) -> bool:
        return self.stop_reason is not None

    def request_stop(self, reason: str = "requested") -> None:
        """Ask the loop to save and leave. It may be called from any thread, and the first reason stands."""
        self._asked_to_stop = self._asked_to_stop or str(reason) or "requested"

    def reset_stop(self) -> None:
        self._asked_to_stop = self._agreed_to_stop = None
        if self._signals is not None:
            self._signals.interrupted = False

    @stops_at_outage
    def resume(
        self,
        state: State,
        *,
        only: Iterable[str] | None = None,
        source: PathLike | int | None = None,
        strict: bool = True,
    ) -> int:
        """Load the newest sound checkpoint into `state`, and return its step: 0 if the run has none yet.

        `only` names the parts to restore, and "rng" among them the random state. `source` is "best", "best:METRIC", a
        step, or the path of any checkpoint. Nothing is changed unless the config, names and shapes all fit. With
        `strict=False`, what fits is loaded and the rest is a warning. Plain values are written back into `state`.
        """
        self._require_open()
        every_part = parts.parts_of(state)
        names = [*every_part, _RNG] if only is None else _names(only)
        wanted = _chosen(every_part, names)
        self.wait()
        needs_optimizer = strict and any(hasattr(part, "param_groups") for part in wanted.values())
        choice = self._ranks.on_first(
            partial(choose, self._folder, source, self._rules, _RESOURCES, needs_optimizer=needs_optimizer)
        )
        assert choice is not None
        warn(choice.notes)
        self._note_frozen_weights(every_part)  # Before loading: what a checkpoint changes may be rotated away with it.
        if choice.path is None:
            return 0
        restored = self._restore(choice.path, wanted, with_rng=_RNG in names, strict=strict)
        # Weights alone, picked from another run, begin a new training.
        is_new = only is not None and not choice.is_own and all(parts.is_network(*each) for each in wanted.items())
        if is_new and self._trainable_only:
            self._frozen.begin(wanted)
        self._history = MetricHistory(None if is_new else restored.history)
        self._watch = BestWatch(self._rules, self.history if self._rules.best else {})
        self._writer.abandon(choice.later)
        return 0 if is_new else restored.step

    @stops_at_outage
    def save(self, step: int, state: State, *, metrics: Mapping[str, Any] | None = None, force: bool = False) -> bool:
        """Save `state` as it is now, and say whether it was: `every`, `min_step` and `best_only` yield to `force`.

        It waits for the save before it, and raises that one's failure.
        """
        self._require_open()
        step, numbers = whole_number("the step", step, 0), plain_metrics(metrics)
        every_part = parts.parts_of(state)
        self._note_frozen_weights(every_part)
        votes = self._ranks.together(lambda: (self._wants(step, numbers, force), self._asked_to_stop))
        self._agree_to_stop(reason for _, reason in votes)
        is_wanted = any(wants for wants, _ in votes)
        if is_wanted:
            self._save(step, every_part, numbers)
        else:
            self._history.record(step, numbers)
        if self._ranks.rank == 0:
            warn(self._watch.observe(step, numbers, is_saved=is_wanted))
        return is_wanted

    @stops_at_outage
    def wait(self) -> None:
        """Finish the save in progress, and raise its failure."""
        self._ranks.together(self._writes.wait)

    @stops_at_outage
    def close(self) -> None:
        """What leaving the block does: finish the last save, apply `on_finish` and give the signals back."""
        self._close(cleanly=True)

    def _require_open(self) -> None:
        if self._is_closed:
            raise usage("this Checkpointer is closed", "Use it inside its `with` block, or make another")

    def _agree_to_stop(self, reasons: Iterable[str | None]) -> None:
        if self._ranks.size > 1:
            self._agreed_to_stop = self._agreed_to_stop or next(filter(None, reasons), None)

    def _note_frozen_weights(self, state: Parts) -> None:
        if self._trainable_only and not self._frozen.has_begun:
            self._frozen.begin(state)

    def _restore(self, path: Path, wanted: Parts, *, with_rng: bool, strict: bool) -> Restoration:
        """Each step ends on all ranks before the next begins, so none is changed unless all can be."""
        ranks, opened = self._ranks, []

        def read() -> None:
            opened.append(Restoration(load_checkpoint(path, _RESOURCES), wanted, strict=strict, rank=ranks.rank))
            opened[0].check_config(self._config, self._required)
            opened[0].read_parts()
            if with_rng:
                opened[0].read_random_state(ranks.size)

        ranks.together(read)
        restoration = opened[0]
        restoration.check_frozen(unlike_saved(wanted, restoration.frozen, ranks))
        ranks.together(partial(warn, restoration.notes))
        ranks.together(restoration.apply)
        return restoration

    def _wants(self, step: int, metrics: Mapping[str, float], force: bool) -> bool:
        self._writes.poll()
        if force or not self._rules.is_due(step):
            return bool(force)
        return not self._rules.best_only or (self._ranks.rank == 0 and self._writer.improves(metrics))

    def _save(self, step: int, state: Parts, metrics: Mapping[str, float]) -> None:
        save = self._saver.capture(step, state)
        self._history.record(step, metrics)
        self._has_saved = True
        self._writer.expect(metrics)
        facts = {"step": step, "metrics": metrics, "best": self._rules.best, "history": self._history.to_tree()}
        self._saver.write(save, facts)

    def _close(self, *, cleanly: bool) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        try:
            if cleanly:
                self.wait()
                self._agree_to_stop(self._ranks.together(lambda: self._asked_to_stop))
                self._ranks.on_first(self._finish)
            else:  # The other ranks may never come.
                self._writes.wait()
        finally:
            self._saver.close()
            if self._signals is not None:
                self._signals.restore()

    def _finish(self) -> None:
        if self.stop_requested:
            return
        unseen = [name for name in self._rules.best if name not in self._history]
        if unseen and (self._has_saved or self.history):
            warn(
                [Note("best_never_given", f"best names {', '.join(unseen)}, which save() was never given in metrics=")]
            )
        warn(self._watch.finish())
        self._writer.finish()


def _chosen(state: Parts, names: Sequence[str]) -> Parts:
    if not names or any(name not in state and name != _RNG for name in names):
        raise usage(f"only={names} is not a choice of the state's parts", f"Choose from {', '.join(state)}")
    chosen = {name: part for name, part in state.items() if name in names}
    for name, part in chosen.items():
        if isinstance(part, PlainValue) and not part.is_writable:
            raise usage(f"{name} is a plain value in a mapping that cannot be changed", "Give the state as a dict")
    return chosen


def _require_torch() -> None:
    try:
        import torch  # noqa: F401
    except ImportError as error:
        remedy = f"Install it with {install_command('torch')}"
        raise UnreadableError(None, "missing_dependency", "Checkpointer needs torch", remedy) from error


def _names(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
