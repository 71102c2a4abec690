"""What a framework held in memory when it wrote a fixture, as the fixture's make.py recorded it."""

import hashlib
import json

import ckpttool
from support import FIXTURES


def recorded(family):
    """Pairs of a checkpoint's path and its weights, for `pytest.mark.parametrize`."""
    return list(json.loads((FIXTURES / family / "truth.json").read_text()).items())


def weights_in(path):
    return {
        f"{t.role} {t.name}": [str(t.dtype), list(t.shape), hashlib.sha256(t.read()).hexdigest()[:16]]
        for t in ckpttool.open(path).tensors
        if t.role in ("model", "ema")
    }


def failures(cli, path):
    return {check["cause"] for check in cli("validate", path, "--json").json["checks"] if check["status"] == "fail"}


def listed(cli, run):
    """Each checkpoint's name, status and step."""
    found = cli("ls", run, "--json").json["checkpoints"]
    return [(each["path"].replace("\\", "/").rpartition("/")[2], each["status"], each["step"]) for each in found]
