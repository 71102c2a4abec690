import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from support import raw_bytes

from ckpttool.compute.cast import LARGEST, Overflowed, cast_into, cast_tensor
from ckpttool.model.dtypes import BY_NAME
from ckpttool.model.tensor import Tensor
from ckpttool.sources.dense import Contiguous
from ckpttool.storage.blobs import MemoryBlob

FLOATS = [str(dtype) for dtype in LARGEST]


def hard_values(name):
    """Every value of a narrow type; for a wide one, every tie of the narrow types with its neighbours."""
    dtype = getattr(torch, name)
    if dtype.itemsize <= 2:
        return torch.from_numpy(np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}")).view(dtype)
    lower = np.array([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    singles = torch.from_numpy(((np.arange(1 << 16, dtype=np.uint32) << 16)[:, None] | lower).view("f4").ravel())
    if dtype == torch.float32:
        return singles
    doubles = singles[::3].double()
    return torch.cat([doubles, doubles * (1 + 2**-40), doubles * (1 - 2**-40), doubles * (1 + 2**-24), doubles**9])


def lazy(values):
    dtype = BY_NAME[str(values.dtype).removeprefix("torch.")]
    return Tensor(dtype, tuple(values.shape), Contiguous(MemoryBlob(Path("x"), raw_bytes(values)), 0, dtype.itemsize))


def loaded(tensor):
    return torch.frombuffer(bytearray(tensor.read()), dtype=getattr(torch, str(tensor.dtype)))


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(FLOATS, 2)))
def test_rounds_bit_for_bit_as_torch_does(source, target):
    values = hard_values(source)
    want, got = values.to(getattr(torch, target)), loaded(cast_tensor(lazy(values), BY_NAME[target]))
    is_number = ~want.double().isnan()
    assert torch.equal(~got.double().isnan(), is_number)
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[want.itemsize]
    assert torch.equal(got.view(bits)[is_number], want.view(bits)[is_number])
    out = bytearray(want.nbytes)
    cast_into(memoryview(raw_bytes(values)), BY_NAME[source], BY_NAME[target], memoryview(out))
    assert out == raw_bytes(got)


def test_overflow_is_refused_only_where_rounding_leaves_the_range():
    fits = torch.tensor([65519.9, -65519.9, float("inf"), float("nan")])
    assert raw_bytes(fits.half())[:6] == cast_tensor(lazy(fits), BY_NAME["float16"], on_overflow="refuse").read(0, 3)
    with pytest.raises(Overflowed):
        cast_tensor(lazy(torch.tensor([float("nan"), -65520.0])), BY_NAME["float16"], on_overflow="refuse").read()


@pytest.mark.parametrize("target", ["float32", "float16", "bfloat16", "float8_e5m2"])
def test_clamping_keeps_the_infinities_that_were_there(target):
    values = torch.tensor([1e300, -1e300, float("inf"), 1.0], dtype=torch.float64)
    largest = torch.finfo(getattr(torch, target)).max
    got = loaded(cast_tensor(lazy(values), BY_NAME[target], on_overflow="clamp"))
    assert got.double().tolist() == [largest, -largest, float("inf"), 1.0]
