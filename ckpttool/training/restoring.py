"""Checking a checkpoint against the loop's objects, and only then loading it into them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ckpttool.compute.renaming import unwrapped
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import RefusedError
from ckpttool.model.phrases import some
from ckpttool.ops.validate.given_config import check_given_config
from ckpttool.ops.validate.reference import key_mismatch
from ckpttool.ops.validate.results import Outcomes
from ckpttool.training import parts
from ckpttool.training.randomness import set_random_state
from ckpttool.training.snapshot import require_unsharded
from ckpttool.training.stored import own_state, stored_parts
from ckpttool.training.values import from_tree

_NAMED_AT_MOST = 12


@dataclass
class Restoration:
    """All that is to be loaded, read and checked."""

    path: Path
    targets: parts.State
    dicts: dict[str, Any] = field(default_factory=dict)
    rng: Mapping[str, Any] | None = None
    history: Mapping[str, Any] | None = None
    notes: list[str] = field(default_factory=list)

    def apply(self) -> None:
        for done, (name, part) in enumerate(self.targets.items()):
            try:
                part.load_state_dict(self.dicts.pop(name))
            except Exception as error:
                detail = f"{name}.load_state_dict() failed with {type(error).__name__}: {error}"
                detail += f"; {', '.join(list(self.targets)[:done])} had been restored by then" if done else ""
                raise RefusedError(self.path, "cannot_restore", detail, "Leave that part out with only=") from error
        if self.rng is not None:  # Last, as loading may draw random numbers.
            set_random_state(self.rng)


def prepare(checkpoint: Checkpoint, wanted: parts.State, *, with_rng: bool, rank: int, ranks: int) -> Restoration:
    path, own = checkpoint.path, own_state(checkpoint)
    ready = Restoration(path, wanted)
    trees = stored_parts(checkpoint, wanted, rank)
    # Models first: their names say best what has changed, and an optimizer would only echo it.
    for name in sorted(wanted, key=lambda each: not parts.is_network(each, wanted[each])):
        part, saved = wanted[name], from_tree(trees[name], path)
        if parts.is_network(name, part) and isinstance(saved, Mapping):
            saved = _fitted_weights(path, name, part, saved)
        elif parts.is_average(name, part) and (misfits := list(_shape_misfits(saved, part.state_dict(), name))):
            detail = f"the saved {name} does not fit: {some(misfits, _NAMED_AT_MOST)}"
            raise RefusedError(path, "key_mismatch", detail, "Build it as before, or leave it out with only=")
        elif misfits := list(_optimizer_misfits(part, saved, own["classes"].get(name) if own else None)):
            detail = f"the saved {name} does not fit: {some(misfits, _NAMED_AT_MOST)}"
            raise RefusedError(path, "optimizer_mismatch", detail, "Build it as before, or leave it out with only=")
        ready.dicts[name] = saved
    if own is not None:
        ready.history = from_tree(own["history"], path)
    if own is not None and with_rng:
        ready.rng = from_tree(own["rng"][rank], path) if rank < len(own["rng"]) else None
        if len(own["rng"]) != ranks:
            ready.notes.append(
                f"{path} was saved by {len(own['rng'])} ranks and there are now {ranks}, so training will not repeat "
                "exactly; a rank that is new keeps its own random state"
            )
    return ready


def check_config(checkpoint: Checkpoint, config: Mapping[str, Any], required: Sequence[str]) -> list[str]:
    """Raises for the fields that shape a model or are required. Returns a note on the others that have changed."""
    if not config or not (checkpoint.config or required):
        return []
    check = check_given_config(checkpoint, config, required)

    def listed(verdict: str) -> str:
        fields = (each for each in check.fields if each.verdict == verdict)
        return ", ".join(f"{each.key} was saved as {each.saved!r} and is now {each.given!r}" for each in fields)

    if check.status == "fail" and (check.cause == "config_mismatch" or required):
        detail = f"the config does not match: {listed('differs')}" if listed("differs") else check.message.rstrip(".")
        remedy = "Go back to the saved settings, or train in another folder"
        raise RefusedError(checkpoint.path, "config_mismatch", detail, remedy)
    return [f"the config has changed since {checkpoint.path}: {listed('note')}"] if listed("note") else []


def _fitted_weights(path: Path, name: str, part: Any, saved: Any) -> Any:
    """The saved state dict under the names that this part, with whatever wrappers it has now, asks for."""
    import torch

    given, versions = part.state_dict(), getattr(saved, "_metadata", None)
    for key, value in given.items():
        require_unsharded(value, f"{name}/{key}")
    bare = {key: parts.bare_name(part, key)[0] for key in given}
    live = {bare[key]: value for key, value in given.items()}
    saved = dict(saved)
    if saved.keys() - live.keys():  # Other frameworks store their wrappers.
        spelt = {unwrapped(key): key for key in live}
        renamed = {spelt.get(unwrapped(key), key): value for key, value in saved.items()}
        saved = renamed if len(renamed) == len(saved) and len(spelt) == len(live) else saved
    tensors = {
        key: each for key, each in live.items() if torch.is_tensor(each) and not torch.nn.parameter.is_lazy(each)
    }
    if hollow := [key for key, each in tensors.items() if each.is_meta]:
        detail = f"{name} is on the meta device ({some(hollow)}), where loading does nothing"
        raise RefusedError(path, "no_data", detail, "Move it first with to_empty()")
    _fill_in_tied(saved, tensors)
    have = {key: tuple(each.shape) for key, each in saved.items() if torch.is_tensor(each)}
    want = {key: tuple(each.shape) for key, each in tensors.items()}
    fixed = [bare[key] for key in given if bare[key] in want and not _resizes_itself(part, key, given[key])]
    faults = {
        "missing": [key for key in live if key not in saved],
        "unexpected": [key for key in saved if key not in live],
        "wrong shape": [
            f"{key} was saved as {list(have[key])} and is now {list(want[key])}"
            for key in fixed
            if have.get(key, want[key]) != want[key]
        ],
    }
    if any(faults.values()):
        check = key_mismatch(Outcomes(path, "model"), f"the saved {name} does not fit", faults, have, want)
        detail = check.message.rstrip(".")
        detail += f". In all: {some(check.details, _NAMED_AT_MOST)}" if len(check.details) > 1 else ""
        raise RefusedError(path, "key_mismatch", detail, "Build it as it was saved, or leave it out with only=")
    fitted: Any = OrderedDict((key, saved[bare[key]]) for key in given)
    if hasattr(given, "_metadata"):  # Where no versions were saved, the names have shown them to be today's.
        now = given._metadata
        fitted._metadata = {key: (versions or {}).get(parts.bare_name(part, key)[0], now[key]) for key in now}
    return fitted


def _fill_in_tied(saved: dict[str, Any], live: Mapping[str, Any]) -> None:
    """`save_pretrained` stores a tied tensor under only one of its names."""
    if live.keys() - saved.keys():
        dense = {key: each for key, each in live.items() if not each.is_sparse and each.numel()}
        memory = {key: (each.device, each.data_ptr(), each.shape, each.stride()) for key, each in dense.items()}
        stored = {place: saved[key] for key, place in memory.items() if key in saved}
        saved |= {key: stored[place] for key, place in memory.items() if key not in saved and place in stored}


def _resizes_itself(part: Any, key: str, value: Any) -> bool:
    """The observers of quantization-aware training take their sizes from what is loaded."""
    import torch

    owner = parts.bare_name(part, key)[1]
    is_buffer = key.rpartition(".")[2] in getattr(owner, "_buffers", ())
    has_own_loader = getattr(type(owner), "_load_from_state_dict", None) is not torch.nn.Module._load_from_state_dict
    return is_buffer and has_own_loader and (not value.numel() or type(owner).__module__.startswith("torch.ao.quant"))


def _shape_misfits(saved: Any, live: Any, where: str) -> Iterator[str]:
    """For a state of no known form: the tensors that both have in the same place."""
    import torch

    if torch.is_tensor(saved) and torch.is_tensor(live) and saved.shape != live.shape:
        yield f"{where} was saved as {list(saved.shape)} and is now {list(live.shape)}"
    elif isinstance(saved, Mapping) and isinstance(live, Mapping):
        for key in filter(live.__contains__, saved):
            yield from _shape_misfits(saved[key], live[key], f"{where}/{key}")
    elif isinstance(saved, (list, tuple)) and isinstance(live, (list, tuple)):
        yield from _shape_misfits(dict(enumerate(saved)), dict(enumerate(live)), where)


def _optimizer_misfits(part: Any, saved: Any, saved_kind: str | None) -> Iterator[str]:
    """`load_state_dict` checks no shapes: the failure would come at the next step, if at all."""
    import torch

    kind = parts.torch_optimizer_kind(part)
    if kind is None and getattr(type(part), "load_state_dict", None) is not torch.optim.Optimizer.load_state_dict:
        return
    if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
        yield "it is not the state of a torch optimizer"
        return
    if kind and saved_kind not in (None, kind):
        yield f"it was {saved_kind} and is now {kind}"
    before, now = ([len(group["params"]) for group in each] for each in (saved["param_groups"], part.param_groups))
    if before != now:
        yield f"its param_groups had {before} parameters and now have {now}"
        return
    for old, new in zip(saved["param_groups"], part.param_groups, strict=True):
        for key, parameter in zip(old["params"], new["params"], strict=True):
            require_unsharded(parameter, "a parameter of the optimizer")
            if kind in (None, "LBFGS") or torch.nn.parameter.is_lazy(parameter):
                continue
            for slot, value in saved["state"].get(key, {}).items():
                if torch.is_tensor(value) and value.numel() > 1 and not _fits(value.shape, parameter.shape, slot):
                    yield f"state/{key}/{slot} is {list(value.shape)} and its parameter is {list(parameter.shape)}"


def _fits(slot: Sequence[int], parameter: Sequence[int], name: str) -> bool:
    if name in ("row_var", "col_var"):  # Adafactor keeps a mean along one dimension.
        return len(slot) == len(parameter) and all(a in (1, b) for a, b in zip(slot, parameter, strict=True))
    return slot == parameter
