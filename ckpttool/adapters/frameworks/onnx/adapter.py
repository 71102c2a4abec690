"""An ONNX model, with the files of external data that it names."""

from __future__ import annotations

import re

from ckpttool.adapters.base import Adapter
from ckpttool.adapters.probe import Probe
from ckpttool.model.checkpoint import Checkpoint

# There is no magic number. Writers put the IR version first, and then the producer, the domain or the graph.
_START = re.compile(rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a]")
_ANY_FIRST_FIELD = (b"\x08", b"\x12", b"\x3a", b"\x42")


class Onnx(Adapter):
    name = "onnx"
    priority = -60  # After every format that has a surer mark.
    suffixes = (".onnx",)
    is_export = True

    def claims(self, probe: Probe) -> bool:
        is_named = probe.name.lower().endswith(self.suffixes) and probe.head.startswith(_ANY_FIRST_FIELD)
        return (is_named or _START.match(probe.head) is not None) and probe.document_or_none() is None

    def read(self, probe: Probe) -> Checkpoint:
        from ckpttool.adapters.frameworks.onnx.weights import read_model

        return read_model(probe, self.name)


ADAPTER = Onnx()
