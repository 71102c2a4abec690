import pytest
import torch
from support import flip_bit_in, raw_bytes

import ckpttool
from ckpttool.compute.scan import scan
from ckpttool.model.dtypes import DType

FLOATS = [dtype for dtype in DType if dtype.category in ("float", "complex")]


def scanned(path):
    checkpoint = ckpttool.open(path)
    return scan(checkpoint, checkpoint.tensors, ckpttool.Resources())


def counts(tmp_path, state):
    torch.save(state, tmp_path / "a.pt")
    return {tensor.name: (nan, inf) for tensor, nan, inf in scanned(tmp_path / "a.pt").nonfinite}


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", FLOATS)
def test_counts_agree_with_torch_on_every_exponent(tmp_path, dtype):
    patterns = torch.arange(1 << 16).to(torch.int16)
    noise = torch.randint(0, 1 << 16, (1 << 19,), generator=torch.Generator().manual_seed(0)).to(torch.int16)
    values = torch.cat([patterns, noise]).view(getattr(torch, dtype))
    wide = values.to(torch.complex128 if dtype.category == "complex" else torch.float64)
    nan, inf = wide.isnan(), wide.isinf() & ~wide.isnan()
    finite = values.view(torch.uint8).reshape(len(values), -1)[wide.isfinite()].view(values.dtype)
    assert counts(tmp_path, {"a.weight": values, "b.weight": finite}) == {"a.weight": (nan.sum(), inf.sum())}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e5m2])
@pytest.mark.parametrize("value", ["inf", "-inf", "nan", "-nan"])
def test_one_value_at_the_end_of_many_chunks(tmp_path, dtype, value):
    values = torch.ones(1_100_000)
    values[0], values[-1] = -1, float(value)
    assert counts(tmp_path, {"a.weight": values.to(dtype)}) == {"a.weight": (1, 0) if "nan" in value else (0, 1)}


def test_tied_sparse_quantized_and_empty_tensors(tmp_path):
    bad = torch.tensor([1.0, torch.nan])
    scales = torch.tensor([1.0, torch.inf], dtype=torch.float64)
    state = {
        "a.weight": bad,
        "tied.weight": bad,
        "slice.weight": bad[:1],
        "empty.weight": bad[:0],
        "sparse.weight": torch.sparse_coo_tensor([[5], [7]], [torch.inf], (10**6, 10**6), check_invariants=True),
        "q.weight": torch._make_per_channel_quantized_tensor(torch.ones(2, 3).char(), scales, torch.zeros(2).long(), 0),
    }
    expected = {"a.weight": (1, 0), "tied.weight": (1, 0), "sparse.weight": (0, 1), "q.weight": (0, 3)}
    assert counts(tmp_path, state) == expected


@pytest.mark.parametrize("name", ["a.weight", "a.steps"])
def test_a_flipped_bit_is_found_in_floats_and_in_integers(tmp_path, name):
    state = {"a.weight": torch.arange(1.0, 50.0), "a.steps": torch.arange(1000, 1050)}
    torch.save(state, tmp_path / "a.pt")
    flip_bit_in(tmp_path / "a.pt", raw_bytes(state[name]))
    (error,) = scanned(tmp_path / "a.pt").crc_errors
    assert error.cause == "crc_mismatch" and name in error.detail
