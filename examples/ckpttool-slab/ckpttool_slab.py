"""Teaches ckpttool the files of Slab, a made-up trainer.

A save is `step_N.db`: the bytes `SLAB`, the length of a JSON header, the header, and then the arrays.
Beside the saves, `scores.txt` has a step and an error rate on each line, and `RESUME` names the save to go on from.
"""

import json
import struct

from ckpttool.plugin import Adapter, Document, Draft, Goal, History, Log, Pointer, parsing, tensor_at, unsupported

MAGIC = b"SLAB"
START = struct.Struct("<4sI")
SCORES = "scores.txt"


def decode(file):
    """The encoding: a file's bytes as a tree of values and lazy tensors. Only the header is read."""
    with parsing(file.path, "the header"):
        _, length = START.unpack(file.read(0, START.size))
        header = json.loads(file.read(START.size, length))
        if header["version"] != 1:
            raise unsupported(file.path, f"it is of Slab's version {header['version']}, and only 1 can be read")
        arrays = {
            name: tensor_at(file, START.size + length + entry["offset"], entry["dtype"], entry["shape"])
            for name, entry in header["arrays"].items()
        }
        return Document(file.path, "slab", {"ticks": int(header["ticks"]), "arrays": arrays})


class Slab(Adapter):
    """The conventions: which files are Slab's, and what is where in them."""

    name = "slab"
    suffixes = (".db",)  # Without this, runs are not searched for such names.
    pointers = (Pointer("RESUME"),)

    def claims(self, probe):
        return probe.head.startswith(MAGIC)

    def read(self, probe):
        draft = Draft.of_document(probe, decode(probe.blob))
        draft.place({("arrays",): ""})
        draft.step = draft.state["ticks"]
        return draft.finish()

    def history(self, folder, checkpoints):
        if SCORES not in folder.files:
            return None
        log = folder / SCORES
        with parsing(log.path, "a line"):
            lines = [line.split() for line in log.blob.read().splitlines() if line.strip()]
            rows = {int(step): {"misses": float(rate)} for step, rate in lines}
        return History(logs=(Log(log.path, "step", rows),), goals=(Goal("misses", "min"),))
