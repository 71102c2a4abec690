"""`best --out`: writing the winners' weights, each with its config."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ckpttool.adapters.common.filenames import stem_of
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import RefusedError
from ckpttool.model.resources import DEFAULT_RESOURCES, Resources
from ckpttool.ops.convert import paths as convert_paths
from ckpttool.ops.convert.operation import Conversion, convert
from ckpttool.ops.latest_best import Pick, Picks
from ckpttool.ops.opening import load_checkpoint
from ckpttool.ops.soundness import require_sound_save
from ckpttool.storage.files import PathLike, as_path
from ckpttool.storage.outages import stops_at_outage
from ckpttool.writers.bundle import TARGETS, Target
from ckpttool.writers.emit import emit, require_room
from ckpttool.writers.hf_side_files import config_in
from ckpttool.writers.plan import Plan, copied_file


@dataclass(frozen=True)
class Extraction:
    picks: Picks
    conversions: tuple[Conversion, ...]  # One for each metric.

    def __bool__(self) -> bool:
        """As `best --out` exits: false unless every metric has a winner."""
        return self.picks.found

    def to_json(self) -> dict[str, Any]:
        written = [conversion.to_json() for conversion in self.conversions]
        lists = {key: [x for each in written for x in each[key]] for key in ("outputs", "omitted")}
        return self.picks.to_json() | lists | {"dry_run": any(each.dry_run for each in self.conversions)}


@stops_at_outage
def extract(
    picks: Picks,
    destination: PathLike,
    *,
    to: Target | None = None,
    force: bool = False,
    dry_run: bool = False,
    resources: Resources = DEFAULT_RESOURCES,
    **options: Any,
) -> Extraction:
    """Convert the winner that `best` found. The other `options` are those of `convert`.

    If several metrics were asked for, `destination` is a folder of `best_model_<metric>` files. Beside a single file,
    the checkpoint's config is written as `<name>.config.json`.
    """
    winners: dict[tuple[str | None, str | None], Pick] = {}
    for pick in picks.checkpoints:
        winners.setdefault((pick.metric, pick.mode), pick)
    jobs = []
    for pick in winners.values():
        checkpoint, path = load_checkpoint(pick.path, resources), as_path(destination)
        if picks.metrics_asked > 1:
            target = convert_paths.choose_target(to or "safetensors", None)
            name = "best_model_" + re.sub(r"[^\w.@-]", "_", pick.metric or "")
            path /= name if target == "hf" else name + TARGETS[target].ending
        else:
            is_pretrained = checkpoint.path.is_dir() and config_in(checkpoint.path) is not None
            target = convert_paths.choose_target(to, path, "hf" if is_pretrained else None)
        jobs.append((checkpoint, path, target))
    if len({path for _, path, _ in jobs}) < len(jobs):
        detail = "two of the metrics would be written under one name"
        raise RefusedError(as_path(destination), "name_collision", detail, "Extract them one at a time")

    def write(checkpoint: Checkpoint, path: Path, target: Target, dry_run: bool) -> Conversion:
        result = convert(checkpoint, path, to=target, force=force, dry_run=dry_run, resources=resources, **options)
        if target == "hf" or not result.config:
            return result
        config = _config_plan(result.config, result.path)
        convert_paths.protect_sources(config, checkpoint.files, "is only its config")
        if dry_run:
            require_room(config, force=force)
        else:
            emit(config, resources, force=force)
        omitted = tuple(each for each in result.omitted if each.name not in ("config", "config.json"))
        return replace(result, outputs=(*result.outputs, config.path), omitted=omitted)

    planned = tuple(write(*job, dry_run=True) for job in jobs)  # Any refusal comes before the first file.
    for pick in () if dry_run else winners.values():
        require_sound_save(pick.entry, resources)
    return Extraction(picks, planned if dry_run else tuple(write(*job, dry_run=False) for job in jobs))


def _config_plan(config: Mapping[str, Any], weights: Path) -> Plan:
    name = f"{stem_of(weights.name)}.config.json"
    text = json.dumps(config, indent=2, default=str) + "\n"
    return Plan(path=weights.parent / name, folder=weights.parent, files=[copied_file(name, text.encode())])
