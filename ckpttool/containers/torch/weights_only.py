"""What `torch.load(weights_only=True)` accepts, as of torch 2.13. It is reported to users and never guards a read."""

from __future__ import annotations

import pickle

from ckpttool.containers.pickle.machine import PickleMachine
from ckpttool.containers.torch.tensors import STORAGE_DTYPES
from ckpttool.model.checkpoint import PickleUse
from ckpttool.model.dtypes import DType

_TENSOR_TYPES = ("BFloat16", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")
_REBUILDERS = (
    "tensor", "tensor_v2", "tensor_v3", "parameter", "parameter_with_state", "qtensor", "sparse_tensor",
    "nested_tensor", "meta_tensor_no_storage", "wrapper_subclass", "device_tensor_from_numpy",
    "device_tensor_from_cpu_tensor",
)  # fmt: skip
_SCHEMES = (
    "per_tensor_affine", "per_tensor_symmetric", "per_channel_affine", "per_channel_symmetric",
    "per_channel_affine_float_qparams",
)  # fmt: skip
_TYPED_STORAGES = [name for name in STORAGE_DTYPES if name != "UntypedStorage"]

_NOT_IN_TORCH = {DType.FLOAT4_E2M1FN, *(dtype for dtype in DType if dtype.startswith("float6_"))}
ALLOWED_NAMES = frozenset({
    "collections.OrderedDict", "collections.Counter", "_codecs.encode", "builtins.set", "builtins.bytearray",
    "builtins.complex", "torch.Size", "torch.Tensor", "torch.device", "torch.nn.parameter.Parameter",
    "torch.serialization._get_layout", "torch._tensor._rebuild_from_type_v2", "torch.storage.TypedStorage",
    "torch.storage.UntypedStorage", "torch.BoolTensor", "torch.cuda.BoolTensor",
    *(f"torch._utils._rebuild_{name}" for name in _REBUILDERS),
    *(f"torch.{name}" for name in (*_SCHEMES, *_TYPED_STORAGES)),
    *(f"torch.cuda.{name}" for name in _TYPED_STORAGES if not name.startswith("Q")),
    *(f"torch{sub}.{kind}Tensor" for kind in _TENSOR_TYPES for sub in ("", ".cuda", ".sparse", ".cuda.sparse")),
    *(f"torch.{dtype}" for dtype in DType if dtype.block == 1 and dtype not in _NOT_IN_TORCH),
})  # fmt: skip
ALLOWED_OPCODES = frozenset({
    pickle.PROTO, pickle.STOP, pickle.MARK, pickle.GLOBAL, pickle.REDUCE, pickle.NEWOBJ, pickle.BUILD, pickle.BINPERSID,
    pickle.NONE, pickle.NEWTRUE, pickle.NEWFALSE, pickle.BININT, pickle.BININT1, pickle.BININT2, pickle.LONG1,
    pickle.BINFLOAT, pickle.BINUNICODE, pickle.SHORT_BINSTRING, pickle.EMPTY_TUPLE, pickle.TUPLE, pickle.TUPLE1,
    pickle.TUPLE2, pickle.TUPLE3, pickle.EMPTY_LIST, pickle.APPEND, pickle.APPENDS, pickle.EMPTY_DICT, pickle.SETITEM,
    pickle.SETITEMS, pickle.EMPTY_SET, pickle.BINPUT, pickle.LONG_BINPUT, pickle.BINGET, pickle.LONG_BINGET,
})  # fmt: skip


def pickle_use(machine: PickleMachine, obstacle: str | None = None) -> PickleUse:
    modern = tuple(sorted({name.replace("__builtin__.", "builtins.", 1) for name in machine.names}))
    if obstacle is None and machine.opcodes - ALLOWED_OPCODES:
        obstacle = "it uses pickle opcodes that the restricted loader lacks, as protocols other than 2 do"
    refused = tuple(name for name in modern if name not in ALLOWED_NAMES)
    return PickleUse(machine.path, modern, refused, obstacle, tuple(dict.fromkeys(machine.calls)))
