"""Where a checkpoint's tensors lie in its state tree, and which other values belong to its models."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ckpttool.adapters.common.role_hints import is_stored_state_dict
from ckpttool.containers.tree_json import Where
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.tensor import Role, Tensor
from ckpttool.model.tree import children, key_text, resolve

Slot = tuple[int, Any]  # The id of a container, and a key in it.


@dataclass(eq=False)
class Holder:
    """A dict that holds weights directly. Their names are its keys after `prefix`."""

    node: dict[Any, Any]
    where: Where
    role: Role
    prefix: str

    @property
    def of_module(self) -> bool:
        return self.where[-1:] in (("_parameters",), ("_buffers",))

    def companions(self) -> list[str]:
        """The keys of what `load_state_dict` wants beside tensors: extra state and packed quantized weights."""
        is_own = is_stored_state_dict(self.node)
        others = [key for key, value in children(self.node) if isinstance(key, str) and not isinstance(value, Tensor)]
        return [key for key in others if key.endswith("_extra_state") or (is_own and "." in key)]


@dataclass
class Layout:
    slots: dict[Where, Slot] = field(default_factory=dict)
    stored: dict[Where, Tensor] = field(default_factory=dict)  # The tree's own object at each place.
    holders: dict[tuple[int, Role], Holder] = field(default_factory=dict)

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Layout:
        layout, root = cls(), resolve(checkpoint.state)
        inner: dict[int, dict[Any, Any]] = {}
        for tensor in checkpoint.tensors:
            parent, node = None, root
            for key in tensor.where:
                if id(node) not in inner:
                    inner[id(node)] = dict(children(node))
                parent, node = node, inner[id(node)].get(key)
            if not isinstance(node, Tensor) or parent is None:
                continue  # An adapter may build a tensor that is nowhere in its tree, as from shards.
            last = tensor.where[-1]
            layout.slots[tensor.where], layout.stored[tensor.where] = (id(parent), last), node
            is_weight = tensor.role in ("model", "ema") and isinstance(parent, dict)
            if is_weight and (id(parent), tensor.role) not in layout.holders and tensor.name.endswith(key_text(last)):
                prefix = tensor.name.removesuffix(key_text(last))
                layout.holders[id(parent), tensor.role] = Holder(parent, tensor.where[:-1], tensor.role, prefix)
        return layout
