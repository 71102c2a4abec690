"""`Checkpointer`: saving, rotating and resuming from inside a PyTorch training loop."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from types import TracebackType
from typing import Any

from ckpttool.model.errors import UnreadableError, usage
from ckpttool.model.history import Mode
from ckpttool.model.resources import Resources
from ckpttool.ops.opening import load_checkpoint
from ckpttool.storage.files import PathLike, as_path
from ckpttool.training import parts, restoring, saving
from ckpttool.training.choosing import choose
from ckpttool.training.folder import RunFolder
from ckpttool.training.parts import State
from ckpttool.training.rank0_writer import Keeper
from ckpttool.training.ranks import Ranks
from ckpttool.training.records import MetricHistory, plain_config, plain_metrics
from ckpttool.training.rules import OnFinish, Rules, whole_number
from ckpttool.training.stopping import StopSignals
from ckpttool.training.warn import warn

_RESOURCES = Resources(jobs=2)  # Enough to keep a disk busy. The other cores are the training's.
_RNG = "rng"


class Checkpointer:
    """Saves a training loop's state as `folder/step_N/`, deletes what no rule keeps, and resumes.

    What stays: the `keep` newest, the `keep_best` best by each metric of `best`, and one every `keep_every` steps;
    with none of these, everything. One that lacks a metric of `best` stays too, unless `drop_unscored`.
    What is saved: multiples of `every` from `min_step` on, and with `best_only` only improvements.
    `config` is stored, and compared on resuming; `require` names more of its fields that must not change.
    `on_finish` says what stays once the block ends with no exception and no request to stop.

    In a process group, every rank makes the same calls.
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
    ) -> None:
        _require_torch()
        self._rules = Rules(
            keep=keep,
            best={} if best is None else best,
            keep_best=keep_best,
            keep_every=keep_every,
            drop_unscored=drop_unscored,
            every=every,
            min_step=min_step,
            best_only=best_only,
            on_finish=on_finish,
        )
        self._config, self._required = plain_config(config), _names(require)
        if self._required and not self._config:
            raise usage("require names fields of a config", "Give that config with config=")
        self._folder = RunFolder(as_path(folder).absolute(), _RESOURCES)
        self._background, self._ranks, self._history = background, Ranks(), MetricHistory()
        self._keeper = Keeper(self._folder, self._rules, self._config, _RESOURCES, background=background)
        self._asked_to_stop: str | None = None
        self._agreed_to_stop: str | None = None
        self._has_saved = self._is_closed = False
        self._signals = StopSignals(self.request_stop) if handle_signals else None

    def __enter__(self) -> Checkpointer:
        self._require_open()
        return self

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

    def resume(self, state: State, *, only: Iterable[str] | None = None, source: PathLike | int | None = None) -> int:
        """Load the newest whole checkpoint into `state`, and return its step: 0 if the run has none yet.

        `only` names the parts to restore, and "rng" among them the random state. `source` is "best", "best:METRIC", a
        step, or the path of any checkpoint. Nothing is changed unless the config, names and shapes all fit.
        """
        self._require_open()
        parts.require_stateful(state)
        names = list(state) if only is None else _names(only)
        if not names or any(name not in state and name != _RNG for name in names):
            raise usage(f"only={names} is not a choice of the state's parts", f"Choose from {', '.join(state)}")
        wanted = {name: part for name, part in state.items() if name in names}
        self._ranks.together(self._keeper.wait)
        choice = self._ranks.on_first(partial(choose, self._folder, source, self._rules, _RESOURCES))
        assert choice is not None
        warn(choice.notes)
        if choice.path is None:
            return 0
        path, prepared = choice.path, []

        def prepare() -> int:
            checkpoint = load_checkpoint(path, _RESOURCES)
            notes = restoring.check_config(checkpoint, self._config, self._required)
            with_rng, ranks = only is None or _RNG in names, self._ranks
            prepared.append(restoring.prepare(checkpoint, wanted, with_rng=with_rng, rank=ranks.rank, ranks=ranks.size))
            warn([*notes, *prepared[0].notes])
            return int(checkpoint.step or 0)

        step = self._ranks.together(prepare)[0]
        self._ranks.together(prepared[0].apply)
        # Weights alone, picked from another run, begin a new training.
        is_new = only is not None and not choice.is_own and all(parts.is_network(*each) for each in wanted.items())
        self._history = MetricHistory(None if is_new else prepared[0].history)
        self._keeper.abandon(choice.later)
        return 0 if is_new else step

    def save(self, step: int, state: State, *, metrics: Mapping[str, Any] | None = None, force: bool = False) -> bool:
        """Save `state` as it is now, and say whether it was: `every`, `min_step` and `best_only` yield to `force`.

        It waits for the save before it, and raises that one's failure.
        """
        self._require_open()
        step, numbers = whole_number("the step", step, 0), plain_metrics(metrics)
        parts.require_stateful(state)
        votes = self._ranks.together(lambda: (self._wants(step, numbers, force), self._asked_to_stop))
        self._agree_to_stop(reason for _, reason in votes)
        if not any(wants for wants, _ in votes):
            self._history.record(step, numbers)
            return False
        self._save(step, state, numbers)
        return True

    def wait(self) -> None:
        """Finish the save in progress, and raise its failure."""
        self._ranks.together(self._keeper.wait)

    def close(self) -> None:
        """What leaving the block does: finish the last save, apply `on_finish` and give the signals back."""
        self._close(cleanly=True)

    def _require_open(self) -> None:
        if self._is_closed:
            raise usage("this Checkpointer is closed", "Use it inside its `with` block, or make another")

    def _agree_to_stop(self, reasons: Iterable[str | None]) -> None:
        if self._ranks.size > 1:
            self._agreed_to_stop = self._agreed_to_stop or next(filter(None, reasons), None)

    def _wants(self, step: int, metrics: Mapping[str, float], force: bool) -> bool:
        self._keeper.poll()
        if force or not self._rules.is_due(step):
            return bool(force)
        return not self._rules.best_only or (self._ranks.rank == 0 and self._keeper.improves(metrics))

    def _save(self, step: int, state: State, metrics: Mapping[str, float]) -> None:
        contents: saving.Contents | None = None  # Only rank 0 has them.

        def capture() -> dict[str, Any]:
            nonlocal contents
            # First and on every rank, as some state dicts are gathered from them all.
            dicts = {name: parts.bare_state_dict(part) for name, part in state.items()}
            if self._ranks.rank == 0:
                contents = self._keeper.capture(step, state, dicts)
            return saving.capture_rank(state, dicts, is_alone=self._ranks.size == 1)

        def write() -> None:
            if contents is not None:
                more = {"history": self._history.to_tree(), **saving.merge_ranks(by_rank)}
                self._keeper.write(step, metrics, contents, more)

        by_rank = self._ranks.together(capture)
        self._history.record(step, metrics)
        self._has_saved = True
        if self._background:
            write()
        else:
            self._ranks.together(write)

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
                self._keeper.wait()
        finally:
            self._keeper.free_snapshot()
            if self._signals is not None:
                self._signals.restore()

    def _finish(self) -> None:
        if self.stop_requested:
            return
        unseen = [name for name in self._rules.best if name not in self._history]
        if unseen and (self._has_saved or self.history):
            warn([f"best names {', '.join(unseen)}, which save() was never given in metrics="])
        self._keeper.finish()


def _require_torch() -> None:
    try:
        import torch  # noqa: F401
    except ImportError as error:
        remedy = "Install it with `pip install 'ckpttool[torch]'`"
        raise UnreadableError(None, "missing_dependency", "Checkpointer needs torch", remedy) from error


def _names(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
