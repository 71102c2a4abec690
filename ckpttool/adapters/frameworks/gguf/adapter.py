"""A GGUF file, or the numbered parts of one model."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ckpttool.adapters.base import Adapter, Save
from ckpttool.adapters.common.filenames import parse_name
from ckpttool.adapters.draft import Draft, missing_file
from ckpttool.adapters.probe import Probe
from ckpttool.model.checkpoint import Checkpoint, Finding
from ckpttool.model.errors import DamagedError, corrupt
from ckpttool.model.phrases import some
from ckpttool.storage.files import exists

if TYPE_CHECKING:
    from ckpttool.adapters.common.translation import Translation

_MAGIC = b"GGUF"
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)


class Gguf(Adapter):
    name = "gguf"
    priority = 5
    suffixes = (".gguf",)

    def claims(self, probe: Probe) -> bool:
        return probe.head.startswith(_MAGIC) and probe.head[8:10] != b'{"'  # Which is safetensors of that length.

    def read(self, probe: Probe) -> Checkpoint:
        from ckpttool.containers import gguf

        document = gguf.read(probe.blob)
        paths = _part_names(probe, document.tree["keys"])
        first = probe if paths[0] == probe.name else probe.parent / paths[0]
        draft = Draft(first, self.name, state={"model": {}})
        for number, name in enumerate(paths):
            file = probe.parent / name
            draft.files.append(probe.path if name == probe.name else file.path)
            with draft.part("model"):
                if name != probe.name and not exists(file.path):
                    raise missing_file(file.path, probe.name)
                part = document if name == probe.name else gguf.read(file.blob)
                draft.documents.append(part)
                _add_part(draft, file, part.tree, number, len(paths))
        if not draft.problems:
            with draft.part("model"):
                _require_all_tensors(draft, document.tree["keys"])
        draft.tensors = [tensor.placed("model", name, ("model", name)) for name, tensor in draft.state["model"].items()]
        # The numbers of its parts are no steps, and neither are the sizes that such a name is full of.
        named = parse_name(_whole_name(first.name))
        counters = frozenset(name for name in ("step", "epoch") if getattr(named, name) is not None)
        return replace(draft.finish(), step=named.step, epoch=named.epoch, named_counters=counters)

    def saves(self, folder: Probe) -> Iterable[Save]:
        sets: dict[tuple[str, str, str], list[str]] = {}
        for name in sorted(folder.listing.files):
            if match := _PART.fullmatch(name):
                sets.setdefault((match[1], match[3], match[4]), []).append(name)
        for (stem, count, ending), names in sets.items():
            first, named = f"{stem}-00001-of-{count}{ending}", parse_name(stem + ending)
            counters = named.step, named.epoch
            series = first if counters == (None, None) else _series(stem, counters) + ending
            unfinished = f"it has {len(names)} of its {int(count)} parts" if len(names) < int(count) else None
            files = tuple(folder.path / name for name in names)
            yield Save(folder.path / first, series, files, named.step, named.epoch, unfinished)

    def checks(self, checkpoint: Checkpoint) -> Iterable[Finding]:
        return () if checkpoint.problems else _check_sizes(checkpoint)

    def translation(self, checkpoint: Checkpoint) -> Translation:
        from ckpttool.adapters.frameworks.gguf.hf_names import translation

        return translation(checkpoint)


def _series(stem: str, counters: tuple[float | None, ...]) -> str:
    """Only the counters vary in a series: the 4 of Q4_K_M makes another."""
    return re.sub(r"\d+", lambda match: "N" if int(match[0]) in counters else match[0], stem)


def _whole_name(name: str) -> str:
    return match[1] + match[4] if (match := _PART.fullmatch(name)) else name


def _part_names(file: Probe, keys: Mapping[str, Any]) -> list[str]:
    count = keys.get("split.count", 0)
    if count in (0, 1):
        return [file.name]
    match = _PART.fullmatch(file.name)
    if match is None or int(match[3]) != count or not 0 < int(match[2]) <= count:
        detail = f"it is one of {str(count)[:20]} parts of a model, and its name does not lead to the others"
        raise DamagedError(file.path, "missing_file", detail, "Name the parts as in model-00001-of-00002.gguf")
    return [f"{match[1]}-{number:05d}-of-{match[3]}{match[4]}" for number in range(1, count + 1)]


def _add_part(draft: Draft, file: Probe, tree: Mapping[str, Any], number: int, count: int) -> None:
    keys, tensors = tree["keys"], tree["tensors"]
    if count > 1 and (keys.get("split.no"), keys.get("split.count")) != (number, count):
        detail = f"its name says part {number + 1} of {count}, and its keys do not"
        raise DamagedError(file.path, "index_mismatch", detail, "Copy all the parts again, from one export")
    if twice := sorted(tensors.keys() & draft.state["model"].keys()):
        raise corrupt(file.path, f"an earlier part also has {some(twice)}")
    draft.state["model"].update(tensors)
    if number == 0:
        draft.config = {key: _plain(value) for key, value in keys.items() if not key.startswith("split.")}
        draft.state["config"] = draft.config


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    return value if isinstance(value, (int, float, str)) else str(value)


def _require_all_tensors(draft: Draft, keys: Mapping[str, Any]) -> None:
    found = len(draft.state["model"])
    if len(draft.files) > 1 and (stated := keys.get("split.tensors.count", found)) != found:
        detail = f"its parts hold {found:,} tensors, and say that there are {str(stated)[:20]}"
        raise DamagedError(draft.probe.path, "index_mismatch", detail, "Copy all the parts again, from one export")


def _check_sizes(checkpoint: Checkpoint) -> Iterator[Finding]:
    config, weights = checkpoint.config or {}, checkpoint.by_role("model")
    if config.get("general.type", "model") != "model":  # An adapter or a projector has only some of the layers.
        return
    layers = {match[1] for name in weights if (match := re.match(r"blk\.(\d+)\.", name))}
    embedding = weights["token_embd.weight"].shape if "token_embd.weight" in weights else ()
    sizes = {"layer_count": ("block_count", len(layers)), "hidden_size": ("embedding_length", (0, *embedding)[-1])}
    for check, (field, found) in sizes.items():
        key = f"{config.get('general.architecture')}.{field}"
        if not found or key not in config:
            continue
        if config[key] == found:
            yield Finding(check, "pass", f"{key} is {found}")
        else:
            yield Finding(check, "fail", f"{key} is {config[key]}, the weights have {found}", "config_mismatch")


ADAPTER = Gguf()
