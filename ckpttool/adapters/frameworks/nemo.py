"""NeMo's `.nemo` archives: a tar of the config and the weights. Its `.ckpt` files are Lightning's."""

from __future__ import annotations

import re
from typing import Any

from ckpttool.adapters.base import Adapter
from ckpttool.adapters.draft import Draft
from ckpttool.adapters.probe import Probe
from ckpttool.containers.compressed import GZIP
from ckpttool.containers.detect import read_document
from ckpttool.model.blob import Blob
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.errors import DamagedError, UnreadableError, corrupt
from ckpttool.model.limits import MAX_HEADER_BYTES, over_limit
from ckpttool.model.notes import Note
from ckpttool.model.plain_values import to_plain

_CONFIG = "model_config.yaml"
_WEIGHTS = re.compile(r"(?:(?P<folder>.+)/)?model_weights\.ckpt")


class Nemo(Adapter):
    name = "nemo"
    priority = 15  # By its ending alone: other adapters would unpack it to decide.
    suffixes = (".nemo",)

    def claims(self, probe: Probe) -> bool:
        if probe.is_folder or not probe.name.lower().endswith(self.suffixes):
            return False
        from ckpttool.containers.tar import is_tar

        return is_tar(probe.head) or probe.head.startswith(GZIP)

    def read(self, probe: Probe) -> Checkpoint:
        from ckpttool.containers.tar import read_members

        draft, members = Draft(probe, self.name, files=[probe.path]), read_members(probe.blob, probe.max_memory)
        held = {match["folder"]: members[match[0]] for name in members if (match := _WEIGHTS.fullmatch(name))}
        if not held:
            raise _no_weights(probe, members)
        for folder, member in held.items():
            draft.documents.append(read_document(member, probe.max_memory))
            draft.state[(folder or "model") if len(held) > 1 else "model"] = draft.documents[-1].tree
        draft.place({(key,): f"{key}." * (len(held) > 1) for key in draft.state})
        if len(held) > 1:
            text = "each rank's piece of the model is listed under its name; the pieces are not joined"
            draft.notes.append(Note("ranks_not_joined", text))
        for name in [name for name in members if name.rpartition("/")[2] == _CONFIG][:1]:
            with draft.part("other"):
                draft.config = _read_config(members[name])
        return draft.finish()


def _no_weights(probe: Probe, members: dict[str, Blob]) -> Exception:
    if any(name.startswith("model_weights/") for name in members):
        detail = "its weights are a distributed checkpoint, which cannot be read inside an archive"
        return UnreadableError(probe.path, "unsupported", detail, "Unpack it with `tar xf`, and give model_weights")
    return DamagedError(probe.path, "missing_file", "the archive has no model_weights.ckpt", "Save the model again")


def _read_config(member: Blob) -> dict[str, Any] | None:
    import yaml

    if member.size > MAX_HEADER_BYTES:
        raise over_limit(member.path, f"the size of {_CONFIG}", MAX_HEADER_BYTES)
    try:
        config = to_plain(yaml.safe_load(member.read()))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise corrupt(member.path, f"its {_CONFIG} is not YAML") from error
    return config if isinstance(config, dict) else None


ADAPTER = Nemo()
