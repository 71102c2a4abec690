"""Stable-Baselines3's zip: a `torch.save` file for the policy and for each optimizer, and its settings as JSON."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from ckpttool.adapters.base import Adapter
from ckpttool.adapters.common.logs import general_history
from ckpttool.adapters.draft import Draft
from ckpttool.adapters.probe import Probe
from ckpttool.containers.detect import HEAD_BYTES, ZIP_MAGIC, read_document
from ckpttool.containers.document import Document
from ckpttool.containers.text.files import decode_text, parse_json
from ckpttool.containers.zip import Member, read_directory, read_small
from ckpttool.model.checkpoint import Checkpoint, PickleUse
from ckpttool.model.errors import CheckpointError, DamagedError, corrupt
from ckpttool.model.history import Goal, History
from ckpttool.model.limits import require_memory
from ckpttool.model.plain_values import number_in
from ckpttool.storage.blobs import MemoryBlob

_SETTINGS, _VERSION = "data", "_stable_baselines3_version"
_PROGRESS = ("num_timesteps", "start_time")


class StableBaselines(Adapter):
    name = "stable-baselines3"
    priority = -50
    companions = ("replay_buffer", "vecnormalize")

    def claims(self, probe: Probe) -> bool:
        if probe.head.startswith(ZIP_MAGIC) and probe.document_or_none() is None:
            with suppress(CheckpointError):
                members = read_directory(probe.blob)
                if _SETTINGS in members:
                    return _VERSION in members or b'"policy_class"' in members[_SETTINGS].read(0, HEAD_BYTES)
        return False

    def read(self, probe: Probe) -> Checkpoint:
        draft, members = Draft(probe, self.name, files=[probe.path]), read_directory(probe.blob)
        if "policy.pth" not in members:
            detail = "the archive has no policy.pth, so the save probably failed"
            raise DamagedError(probe.path, "missing_file", detail, "Use an earlier checkpoint, or save the model again")
        if _VERSION not in members:
            draft.unfinished = f"it has no {_VERSION}, which is written after the optimizers"
        for name, member in members.items():
            if name.endswith(".pth"):
                if member.sequential:  # Zipped again with compression, which allows no reading by range.
                    inflated = sum(each.size for each in members.values() if each.sequential)
                    require_memory(probe.path, "the compressed archive", inflated, probe.max_memory)
                    member.verify()
                blob = MemoryBlob(probe.path, member.read()) if member.sequential else member
                draft.documents.append(read_document(blob, probe.max_memory))
                draft.state[name.removesuffix(".pth")] = draft.documents[-1].tree
        draft.place({("policy",): ""})
        use = PickleUse(probe.path, (), (), "its settings hold further pickles, which Stable-Baselines3's loader runs")
        draft.documents.append(Document(probe.path, "zip", None, pickle=use, checksummed=(members[_SETTINGS],)))
        with draft.part("other"):
            _read_settings(draft, members[_SETTINGS])
        return draft.finish()

    def history(self, folder: Probe, checkpoints: Sequence[Checkpoint]) -> History:
        from ckpttool.adapters.common.logs.evaluations import MEAN_REWARD

        history = general_history(folder, checkpoints)
        is_evaluated = any(MEAN_REWARD in log.metrics for log in history.logs)
        return replace(history, goals=(Goal(MEAN_REWARD, "max"),)) if is_evaluated else history


def _read_settings(draft: Draft, record: Member) -> None:
    settings = parse_json(record.path, decode_text(record.path, read_small(record)))
    if not isinstance(settings, dict):
        raise corrupt(record.path, f"its record {_SETTINGS} is not a JSON object")
    draft.step = number_in(settings.get("num_timesteps"))
    # The objects among the settings are pickles in base64, which stay unread.
    draft.config = {
        key: value
        for key, value in settings.items()
        if key[:1] != "_" and key not in _PROGRESS and not (isinstance(value, dict) and ":serialized:" in value)
    }


ADAPTER = StableBaselines()
