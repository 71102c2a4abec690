"""numpy's `.npz`, which scripts use for weights and for data alike, and `.npy`, which is one array."""

from __future__ import annotations

from typing import Any

from ckpttool.adapters.base import Adapter
from ckpttool.adapters.common.array_trees import Leaf, is_progress, learn_from_scalars, look_like_weights, placed
from ckpttool.adapters.draft import Draft
from ckpttool.adapters.probe import Probe
from ckpttool.containers.detect import ZIP_MAGIC
from ckpttool.model.checkpoint import Checkpoint
from ckpttool.model.tensor import Role, Tensor
from ckpttool.model.tree import key_text

# A key's first part gives these roles. The writer of .npz files uses them too.
ROLE_PREFIXES: dict[str, Role] = {
    "params": "model", "ema": "ema", "ema_params": "ema", "optimizer": "optimizer", "opt": "optimizer",
    "opt_state": "optimizer", "scheduler": "scheduler", "rng": "rng",
}  # fmt: skip
_OPTIM_TARGET = "opt/target/"  # flax.optim kept the weights in the optimizer.


class Numpy(Adapter):
    name = "numpy"
    priority = 10  # Its first bytes are unmistakable, and other adapters parse a file to decide.
    suffixes = (".npz",)  # Without .npy, so runs are not searched for those: one array is no model.
    is_export = True

    def claims(self, probe: Probe) -> bool:
        return probe.head.startswith(b"\x93NUMPY") or _first_member(probe.head).endswith(b".npy")

    def read(self, probe: Probe) -> Checkpoint:
        from ckpttool.containers.numpy import read_npy, read_npz

        is_archive = probe.head.startswith(ZIP_MAGIC)
        document = (read_npz if is_archive else read_npy)(probe.blob, probe.max_memory)
        draft = Draft(probe, document.encoding, document.tree, [probe.path], documents=[document])
        if is_archive:
            _place_members(draft)
        else:  # `np.save` of a dict pickles it, and that is read as any pickle is.
            draft.place()
            draft.learn(draft.state)
        return draft.finish()


def _first_member(head: bytes) -> bytes:
    """The name in a zip's first header, which is there even if the directory was never written."""
    return head[30 : 30 + int.from_bytes(head[26:28], "little")] if head.startswith(ZIP_MAGIC) else b""


def _place_members(draft: Draft) -> None:
    from ckpttool.containers.tree_json import tensor_leaves

    leaves = [_by_prefix(where, tensor) for where, tensor in tensor_leaves(draft.state)]
    is_declared = any(leaf.role == "model" for leaf in leaves)
    leaves = leaves if is_declared else _rest_as_model(leaves)
    draft.tensors = placed(leaves)
    taken = {leaf.where[0] for leaf in leaves if leaf.role != "other"}
    learn_from_scalars(draft, {key: value for key, value in draft.state.items() if key not in taken})
    has_optimizer = any(leaf.role == "optimizer" for leaf in leaves)
    draft.loose = not (is_declared or has_optimizer or look_like_weights(draft.tensors))


def _rest_as_model(leaves: list[Leaf]) -> list[Leaf]:
    """Arrays inside an object array are the weights only where no member is an array itself."""
    rest = [leaf for leaf in leaves if leaf.role == "other" and not is_progress(leaf.name, leaf.tensor)]
    is_flat = any(len(leaf.where) == 1 and leaf.tensor.shape for leaf in rest)
    weights = {leaf.where for leaf in rest if len(leaf.where) == 1 or not is_flat}
    return [leaf._replace(role="model") if leaf.where in weights else leaf for leaf in leaves]


def _by_prefix(where: tuple[Any, ...], tensor: Tensor) -> Leaf:
    key = "/".join(map(key_text, where))
    if key.startswith(_OPTIM_TARGET):
        return Leaf("model", key.removeprefix(_OPTIM_TARGET), where, tensor)
    first, _, rest = key.partition("/")
    role = ROLE_PREFIXES.get(first, "other") if rest else "other"
    return Leaf(role, rest if role in ("model", "ema") else key, where, tensor)


ADAPTER = Numpy()
