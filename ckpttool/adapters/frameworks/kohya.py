"""The safetensors files of kohya's sd-scripts, whose header records the training."""

from __future__ import annotations

import re

from ckpttool.adapters.base import Adapter
from ckpttool.adapters.frameworks.torch import PLAIN_DICT_PRIORITY, draft_of
from ckpttool.adapters.probe import Probe
from ckpttool.model.checkpoint import Checkpoint

# The header also has the data sets, with every tag's count, and what changes from save to save.
_SETTINGS = (
    "seed", "learning_rate", "unet_lr", "text_encoder_lr", "optimizer", "lr_scheduler", "num_epochs", "max_train_steps",
    "network_module", "network_dim", "network_alpha", "base_model_version", "sd_model_name",
)  # fmt: skip
_WHOLE, _DECIMAL = re.compile(r"\d{1,18}"), re.compile(r"\d+(\.\d+)?(e-?\d+)?")


class Kohya(Adapter):
    name = "kohya"
    priority = PLAIN_DICT_PRIORITY

    def claims(self, probe: Probe) -> bool:
        document = probe.document_or_none()
        return document is not None and not {"ss_steps", "ss_epoch"}.isdisjoint(document.metadata)

    def read(self, probe: Probe) -> Checkpoint:
        draft = draft_of(probe)
        header = {key.removeprefix("ss_"): _typed(text) for key, text in draft.metadata.items() if key[:3] == "ss_"}
        step, epoch = header.get("steps"), header.get("epoch")
        draft.step, draft.epoch = step if isinstance(step, int) else None, epoch if isinstance(epoch, int) else None
        draft.config = {name: header[name] for name in _SETTINGS if name in header} or None
        return draft.finish()


def _typed(text: str) -> str | int | float:
    """A safetensors header holds only text."""
    return int(text) if _WHOLE.fullmatch(text) else float(text) if _DECIMAL.fullmatch(text) else text


ADAPTER = Kohya()
