"""A diffusers pipeline: one checkpoint whose components each have a subfolder."""

from __future__ import annotations

from ckpttool.adapters.base import Adapter
from ckpttool.adapters.common.roles import Where
from ckpttool.adapters.draft import Draft, missing_file
from ckpttool.adapters.frameworks.hf.folder import PRETRAINED_FILES, side_files
from ckpttool.adapters.frameworks.hf.shards import read_weights, weight_sets
from ckpttool.adapters.probe import Probe
from ckpttool.containers.text.files import read_json_object
from ckpttool.model.checkpoint import Checkpoint

_INDEX = "model_index.json"
_WITHOUT_WEIGHTS = ("Scheduler", "Tokenizer", "TokenizerFast", "Processor", "ProcessorFast", "Extractor", "Guidance")


class Diffusers(Adapter):
    name = "diffusers"
    priority = 10
    markers = (_INDEX,)
    own_files = tuple(f"*/{name}" for name in PRETRAINED_FILES)

    def claims(self, probe: Probe) -> bool:
        return _INDEX in probe.files

    def read(self, probe: Probe) -> Checkpoint:
        index = read_json_object(probe.path / _INDEX)
        config = dict(index)
        draft = Draft(probe, self.name, files=[probe.path / _INDEX], config=config, loads_every_name=True)
        models: dict[Where, str] = {}
        for name, entry in index.items():
            if name.startswith("_") or not isinstance(entry, list) or len(entry) != 2 or not isinstance(entry[1], str):
                continue
            with draft.part("other" if entry[1].endswith(_WITHOUT_WEIGHTS) else "model"):
                if name not in probe.listing.folders:
                    raise missing_file(probe.path / name, _INDEX)
                component = probe / name
                draft.files += side_files(component)
                if weight_sets(component):
                    draft.state[name], models[name,] = read_weights(draft, component), f"{name}."
                elif "config.json" in component.files:  # Only a model has one of that name.
                    raise missing_file(component.path / "*.safetensors", _INDEX)
                for file in {"config.json", "scheduler_config.json"} & component.files:
                    draft.files.append(component.path / file)
                    config[name] = read_json_object(component.path / file)
        draft.place(models)
        return draft.finish()


ADAPTER = Diffusers()
