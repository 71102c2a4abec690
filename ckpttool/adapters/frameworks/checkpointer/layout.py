"""The names in the folders that `Checkpointer` writes. docs/training.md defines the layout."""

from __future__ import annotations

import re

FORMAT = "checkpointer"
VERSION = 1
# The first key of the state file, whose value is the version. The weights' metadata has it too.
MARK = "ckpttool_checkpointer"
WEIGHTS_FILE = "model.safetensors"
CONFIG_FILE = "config.json"
STATE_FILE = "training_state.pt"
FOLDER = re.compile(r"step_(\d{1,18})")
SUPERSEDED = "superseded"
