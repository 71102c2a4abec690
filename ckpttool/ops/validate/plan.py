"""The checks that were asked for, and making them on one checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ckpttool.compute.ema_names import with_inner_averages
from ckpttool.compute.scan import Scan
from ckpttool.compute.selection import Selection, select_tensors, with_packed_weights
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import CheckpointError
from ckpttool.model.notes import Note
from ckpttool.model.phrases import plural
from ckpttool.model.ranks import as_configured
from ckpttool.model.resources import Resources
from ckpttool.model.tensor import ROLES, Role, Tensor
from ckpttool.ops.logical import grouped, merge_adapter
from ckpttool.ops.soundness import is_within_weights, leaves_out_frozen
from ckpttool.ops.validate.contents import check_digests, check_framework_rules, check_structure, check_values
from ckpttool.ops.validate.given_config import check_given_config
from ckpttool.ops.validate.layers import check_layers
from ckpttool.ops.validate.own_config import check_own_config
from ckpttool.ops.validate.pickles import check_calls, check_weights_only
from ckpttool.ops.validate.pretrained import check_wrappers
from ckpttool.ops.validate.quantized import check_quantization
from ckpttool.ops.validate.results import NOT_APPLICABLE, Check, Outcomes, is_limit, is_outage
from ckpttool.ops.validate.scopes import scopes_of

# A script's own state can hold Inf on purpose, as the best loss before the first evaluation.
_MUST_BE_FINITE: tuple[Role, ...] = ("model", "ema", "optimizer")


@dataclass(frozen=True, kw_only=True)
class Plan:
    """An input that could not be read is here as its error, which fails the check that needs it."""

    config: Mapping[str, Any] | CheckpointError | None
    require: Sequence[str]
    against: Checkpoint | CheckpointError | None
    model: Any
    resumable: bool
    fingerprint: str | None
    weights_only: bool
    quick: bool
    allow_nonfinite: Sequence[str]
    selection: Selection
    resources: Resources
    base: Checkpoint | CheckpointError | None = None
    merge_lora: bool = False
    on_scan: Callable[[Checkpoint, Scan], None] | None = None  # Is told what the reading of the values found.

    def checks(self, checkpoint: Checkpoint) -> Iterator[Check | Note]:
        yield from check_calls(checkpoint)
        yield from check_structure(checkpoint)
        yield from check_framework_rules(checkpoint)
        yield from check_digests(checkpoint, self.quick, self.resources)
        try:
            checkpoint = self.selection.view_of(checkpoint)
        except CheckpointError as error:
            yield Outcomes(checkpoint.path, "structure").error(error)
        merged = yield from self._merged(checkpoint)
        yield from self._value_checks(merged)
        configured = grouped(as_configured(merged))
        if leaves_out_frozen(checkpoint):
            yield Outcomes(checkpoint.path, "own_config").skipped(NOT_APPLICABLE, "only the trained weights are saved")
        else:
            scopes = list(scopes_of(configured.config or {}, list(configured.by_role("model").values())))
            yield from check_own_config(configured, scopes)
            yield from check_layers(configured, scopes)
        yield from check_wrappers(checkpoint)
        yield from self._asked_checks(checkpoint, merged)

    def _merged(self, checkpoint: Checkpoint) -> Generator[Check, None, Checkpoint]:
        """The model whose weights are checked from here on: the checkpoint itself unless it fits a base."""
        if self.base is None and not self.merge_lora:
            return checkpoint
        outcomes = Outcomes(checkpoint.path, "base")
        try:
            if isinstance(self.base, CheckpointError):
                raise self.base
            merge = merge_adapter(checkpoint, self.base, self.merge_lora, self.resources)
        except CheckpointError as error:
            yield outcomes.error(error)
            return checkpoint
        assert merge is not None
        yield outcomes.passed(f"its updates to {plural(merge.updated, 'weight')} fit {merge.base.path}")
        return merge.checkpoint

    def _value_checks(self, checkpoint: Checkpoint) -> Iterator[Check | Note]:
        tensors, allowed = self._values(checkpoint), self.allow_nonfinite
        yield from check_values(checkpoint, tensors, allowed, self.quick, self.resources, self.on_scan)
        yield from check_quantization(checkpoint, tensors, allowed, self.quick, self.resources)

    def _asked_checks(self, checkpoint: Checkpoint, merged: Checkpoint) -> Iterator[Check]:
        asked: list[tuple[str, Any, Callable[[Outcomes, Any], Check]]] = [
            ("config", self.config, lambda _, given: check_given_config(checkpoint, given, self.require)),
            ("against", self.against, lambda each, given: self._against(each, merged, given)),
            ("model", self.model, lambda each, given: self._model(each, merged, given)),
            ("resumable", self.resumable or None, lambda _, __: _resumable(checkpoint)),
            ("fingerprint", self.fingerprint, lambda each, given: self._fingerprint(each, merged, given)),
            ("weights_only", self.weights_only or None, lambda each, _: check_weights_only(each, checkpoint)),
        ]
        for name, given, check in asked:
            outcomes = Outcomes(checkpoint.path, name)
            try:
                if isinstance(given, CheckpointError):
                    raise given
                if given is not None:
                    yield check(outcomes, given)
            except CheckpointError as error:
                if is_outage(error) or is_limit(error):
                    raise
                yield outcomes.failed(error.cause, f"could not run: {error}")

    def _values(self, checkpoint: Checkpoint) -> Sequence[Tensor]:
        has_weights = any(tensor.role in _MUST_BE_FINITE for tensor in checkpoint.tensors)
        try:
            logical = replace(checkpoint, tensors=checkpoint.logical_tensors)
            selected = select_tensors(logical, self.selection, _MUST_BE_FINITE if has_weights else ROLES)
            selected.require_matches(checkpoint)
            if "model" in selected.roles and "other" not in selected.roles:
                inner = replace(logical, tensors=tuple(filter(is_within_weights, logical.tensors)))
                globs = Selection(select=self.selection.select, exclude=self.selection.exclude)
                return (*selected.tensors, *select_tensors(inner, globs, ("other",)).tensors)
        except CheckpointError:
            if not checkpoint.problems:
                raise
            return ()  # What was named may be in the damaged part, and the damage is the answer.
        return selected.tensors

    def _weights(self, checkpoint: Checkpoint, selection: Selection | None = None) -> Sequence[Tensor]:
        selected = select_tensors(checkpoint, selection or self.selection)
        checkpoint.require_whole(selected.roles)
        return selected.tensors

    def _against(self, outcomes: Outcomes, checkpoint: Checkpoint, reference: Checkpoint) -> Check:
        # The reference may be a sibling of the checkpoint, or an export of just the weights that are selected.
        ema = self.selection.ema and bool(reference.by_role("ema"))
        prefix = f"{(self.selection.part or '').removesuffix('.')}."
        has_part = any(name.startswith(prefix) for name in reference.by_role("ema" if ema else "model"))
        selection = replace(self.selection, ema=ema, part=self.selection.part if has_part else None)
        wanted = self._weights(with_packed_weights(reference), selection)
        from ckpttool.ops.validate.reference import check_against

        return check_against(outcomes, self._weights(with_packed_weights(checkpoint)), wanted, str(reference.path))

    def _model(self, outcomes: Outcomes, checkpoint: Checkpoint, model: Any) -> Check:
        whole = checkpoint if self.selection.ema else with_inner_averages(checkpoint)
        from ckpttool.ops.validate.user_model import check_model

        return check_model(outcomes, checkpoint, self._weights(whole), model, self.selection)

    def _fingerprint(self, outcomes: Outcomes, checkpoint: Checkpoint, expected: str) -> Check:
        from ckpttool.ops.validate.reference import check_fingerprint

        return check_fingerprint(outcomes, self._weights(with_packed_weights(checkpoint)), expected, self.resources)


def _resumable(checkpoint: Checkpoint) -> Check:
    from ckpttool.ops.validate.resuming import check_resumable

    return check_resumable(checkpoint)
