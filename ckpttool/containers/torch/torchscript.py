"""TorchScript objects, rearranged into the state that a pickled `nn.Module` has."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from ckpttool.containers.pickle.machine import Builder
from ckpttool.containers.zip import Member, read_small
from ckpttool.model.tree import Global, PickledObject

BUILDERS: dict[str, Builder] = {
    f"torch.jit._pickle.{name}": lambda value, *tag: value
    for name in ("build_intlist", "build_doublelist", "build_boollist", "build_tensorlist", "restore_type_tag")
}
_MODULE_CLASS = re.compile(
    r"^class (\w+)\(Module\):\n  __parameters__ = \[(.*)\]\n(?:  __buffers__ = \[(.*)\]\n)?", re.MULTILINE
)


def as_module(root: Any, members: Mapping[str, Member], folder: str) -> Any:
    """Sort each module's attributes into parameters, buffers and submodules, which only the code's text tells."""
    declared: dict[Global, tuple[list[str], list[str]]] = {}
    prefix = f"{folder}code/"
    for name, member in members.items():
        if name.startswith(prefix) and name.endswith(".py"):
            module = name.removeprefix(prefix).removesuffix(".py").replace("/", ".")
            for cls, parameters, buffers in _MODULE_CLASS.findall(read_small(member).decode("utf-8", "replace")):
                declared[Global(module, cls)] = _names(parameters), _names(buffers)

    def is_module(node: Any) -> bool:
        return isinstance(node, PickledObject) and isinstance(node.callee, Global) and node.callee in declared

    pending, done = [root] if is_module(root) else [], set()
    while pending:
        record = pending.pop()
        if record in done or not isinstance(record.state, dict):
            continue
        done.add(record)
        parameters, buffers = declared[record.callee]
        rest = dict(record.state)
        record.state = {
            "_parameters": {name: rest.pop(name) for name in parameters if name in rest},
            "_buffers": {name: rest.pop(name) for name in buffers if name in rest},
            "_modules": {name: rest.pop(name) for name in list(rest) if is_module(rest[name])},
            **rest,
        }
        pending += record.state["_modules"].values()
    return root


def _names(listed: str) -> list[str]:
    return list(json.loads(f"[{listed.rstrip(', ')}]"))
