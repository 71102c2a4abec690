"""verl's `global_step_N/`, with a subfolder for the actor and perhaps the critic, and a file in each for every rank."""

from __future__ import annotations

import re
from dataclasses import replace

from ckpttool.adapters.common.rank_files import world_size_of
from ckpttool.adapters.draft import Draft
from ckpttool.adapters.frameworks.hf.folder import PRETRAINED_FILES, read_config, side_files
from ckpttool.adapters.frameworks.megatron.tracker import TRACKER, why_unfinished
from ckpttool.adapters.frameworks.save_folder import SaveFolder, read_save
from ckpttool.adapters.probe import Probe
from ckpttool.model.checkpoint import Checkpoint

_FOLDER = re.compile(r"global_step_(\d{1,18})")
_ACTOR, _DATA_LOADER, _PRETRAINED = "actor", "data.pt", "huggingface"


class Verl(SaveFolder):
    name = "verl"
    priority = -4
    markers = (_DATA_LOADER,)
    own_files = (
        *(f"*/{name}" for name in PRETRAINED_FILES),
        "*/huggingface/*",
        "*/lora_adapter/*",
        "*/lora_train_meta.json",
    )
    pointers = (TRACKER,)

    def claims(self, probe: Probe) -> bool:
        has_actor = _FOLDER.fullmatch(probe.name) is not None and _ACTOR in probe.listing.folders
        return has_actor and any(map(world_size_of, (probe / _ACTOR).files))

    def read(self, probe: Probe) -> Checkpoint:
        save, rest = read_save(probe), Draft(probe, self.name)
        if _DATA_LOADER in probe.files and probe.path / _DATA_LOADER not in save.files:
            with rest.part("other"):
                rest.state["data"] = rest.read(probe / _DATA_LOADER).tree
        if not save.parts and _PRETRAINED in (probe / _ACTOR).listing.folders:
            # With a critic, the actor's config would describe only half of the names.
            read_config(rest, probe / _ACTOR / _PRETRAINED)
            rest.files += side_files(probe / _ACTOR / _PRETRAINED)
        more = rest.finish()
        return replace(
            save,
            format=self.name,
            files=tuple(dict.fromkeys((*save.files, *more.files))),
            state={**save.state, **more.state},
            config=save.config or more.config,
            pickles=(*save.pickles, *more.pickles),
            checksummed=(*save.checksummed, *more.checksummed),
            problems=(*save.problems, *more.problems),
            unfinished=save.unfinished or why_unfinished(probe),
        )


ADAPTER = Verl()
