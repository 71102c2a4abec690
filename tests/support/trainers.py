"""The trainers' fixtures, and what their frameworks say is in them."""

import json

import ckpttool
from support import FIXTURES

TRAINERS = FIXTURES / "trainers"
TRUTH = json.loads((TRAINERS / "truth.json").read_text())


def listed(folder, *fields):
    return [tuple(getattr(entry, field) for field in fields) for entry in ckpttool.ls(folder).checkpoints]


def short_digests(path, **selection):
    """The model's weights, as truth.json has them."""
    found = ckpttool.inspect(path, hash=True, selection=ckpttool.Selection(**selection)).to_json()["tensors"]
    return {each["name"]: each["sha256"][:16] for each in found if each["role"] == "model"}
