"""The names in the folders that `Checkpointer` writes. docs/stored-formats.md defines the layout."""

from __future__ import annotations

import re

FORMAT = "checkpointer"
# A save has the lowest version that can hold it, so that older releases read all that they can.
WHOLE_VERSION = 1
NEWEST_VERSION = 2  # It adds `shards/`, and the frozen weights that are left out.
# The first key of the state file, whose value is the version. The weights' metadata has it too.
MARK = "ckpttool_checkpointer"
WEIGHTS_FILE = "model.safetensors"
CONFIG_FILE = "config.json"
STATE_FILE = "training_state.pt"
FOLDER = re.compile(r"step_(\d{1,18})")
SUPERSEDED = "superseded"
TAG = "__ckpttool__"  # In the state file, a dict with this key stands for a value of another type.

SHARDS = "shards"
METADATA_FILE = ".metadata"
SHARDS_METADATA = f"{SHARDS}/{METADATA_FILE}"
SHARDS_TAG = "sharded"
WEIGHTS_KEY, PARTS_KEY = "model", "parts"  # The top of the state dict that the shards hold.
