"""The statistics and the equality of values, with torch in float64 as the referee."""

import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ckpttool import Resources
from ckpttool.ops.diff import diff

NAN, INF = math.nan, math.inf
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, *FLOAT8]
LARGE = 5000  # Enough elements for the float32 kernel.


@pytest.fixture(scope="module")
def entry(tmp_path_factory):
    folder = tmp_path_factory.mktemp("values")

    def compare_tensors(a, b, **options):
        torch.save({"weight": a}, folder / "a.pt")
        torch.save({"weight": b}, folder / "b.pt")
        return diff(folder / "a.pt", folder / "b.pt", **options).tensors[0]

    return compare_tensors


def assert_agrees(found, a, b):
    wide = torch.complex128 if a.is_complex() or b.is_complex() else torch.float64
    a, b = a.to(wide).flatten(), b.to(wide).flatten()
    assert found.changed == int((a != b).sum())
    assert found.max_abs == pytest.approx(float((a - b).abs().max()), rel=1e-6, abs=0)
    if found.changed:
        assert found.rel_l2 == pytest.approx(float((a - b).norm() / a.norm()), rel=1e-5, abs=0)
        cosine = float(torch.vdot(a, b).real / a.norm() / b.norm())
        assert found.cosine == (None if math.isnan(cosine) else pytest.approx(cosine, abs=1e-5))


@settings(max_examples=200)
@given(
    dtypes=st.sampled_from([*FLOATS, torch.complex64, torch.int8, torch.int32, torch.int64]).flatmap(
        lambda first: st.tuples(st.just(first), st.just(first) | st.sampled_from(FLOATS))
    ),
    size=st.sampled_from([1, 7, 513, 4096, 4097, 20_000, 70_001]),
    magnitude=st.sampled_from([1e-36, 1e-20, 1e-6, 0.02, 1, 30, 1e4, 1e19, 1e36]),
    noise=st.sampled_from([1e-7, 1e-3, 0.3, 1, 1e3]),
    share=st.sampled_from([0.001, 0.5, 1]),
    seed=st.integers(0, 1000),
)
def test_statistics_agree_with_float64(entry, dtypes, size, magnitude, noise, share, seed):
    def fitted(values, dtype):
        if dtype.is_complex:
            return torch.complex(fitted(values, torch.float32), fitted(values.flip(0), torch.float32))
        limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        return values.clamp(limits.min / 2, limits.max / 2).to(dtype)

    generator = torch.Generator().manual_seed(seed)
    base, step = torch.randn(2, size, dtype=torch.float64, generator=generator) * magnitude
    moved = base + step * noise * (torch.rand(size, generator=generator) < share)
    a, b = fitted(base, dtypes[0]), fitted(moved, dtypes[1])
    assert_agrees(entry(a, b), a, b)


@given(
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float64]),
    size=st.sampled_from([3, LARGE]),
    atol=st.sampled_from([0, 1e-4, 1e-2, 0.05]),
    rtol=st.sampled_from([0, 1e-3, 0.1, 10]),
    noise=st.sampled_from([1e-5, 1e-3, 1e-2]),
    seed=st.integers(0, 1000),
)
def test_close_means_what_allclose_does(entry, dtype, size, atol, rtol, noise, seed):
    base, step = torch.randn(2, size, generator=torch.Generator().manual_seed(seed))
    a, b = base.to(dtype), (base + noise * step).to(dtype)
    passes = entry(a, b, atol=atol, rtol=rtol).status in ("same", "close")
    assert passes == torch.allclose(a.double(), b.double(), atol=atol, rtol=rtol)


@pytest.mark.parametrize("size", [1, LARGE])
def test_the_edge_of_the_tolerance_is_close(entry, size):
    a, b = torch.full((size,), 1.0), torch.full((size,), 2.0)
    assert entry(a, b, atol=1).status == entry(a, b, rtol=0.5).status == "close"
    assert entry(a, b, atol=1 - 1e-12).status == entry(b, a, rtol=0.5).status == "changed"


def test_long_sums_of_one_value_do_not_drift(entry):
    a, b = torch.full((1 << 20,), 0.1), torch.full((1 << 20,), 0.3)
    assert_agrees(entry(a, b), a, b)


@pytest.mark.parametrize("place", [0, 3_000_000, -1])
def test_equal_chunks_count_towards_the_length(entry, place):
    a = torch.linspace(-1, 3, 5_000_000)  # Two spans of several chunks.
    b = a.clone()
    b[place] += 1000
    assert_agrees(entry(a, b, resources=Resources(jobs=2)), a, b)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, *FLOAT8, torch.float8_e8m0fnu])
def test_every_bit_pattern_is_read_as_torch_reads_it(entry, dtype):
    patterns = torch.arange(1 << 16).to(torch.int16 if dtype.itemsize == 2 else torch.uint8).view(dtype)
    wide = patterns.float()
    assert entry(patterns, wide).changed == 0
    tame = (wide.abs() < 200).nonzero().flatten()  # These take the float32 kernel.
    assert entry(wide[tame].to(dtype), wide[tame]).changed == 0


@pytest.mark.parametrize("scale", [1e308, 1e200, 1e-200, 5e-324])
def test_the_ends_of_float64_neither_overflow_nor_vanish(entry, scale):
    a = torch.full((LARGE,), scale, dtype=torch.float64)
    found = entry(a, -a)
    assert (found.rel_l2, found.cosine, found.changed) == (pytest.approx(2), pytest.approx(-1), LARGE)
    assert found.max_abs == 2 * scale


def test_a_tiny_change_beside_huge_values_is_found(entry):
    a, b = torch.full((2, LARGE), 1e30).unbind()
    a[0], b[0] = 1e-44, 0
    assert_agrees(entry(a, b), a, b)


@given(st.integers(-(2**63), 2**63 - 1), st.integers(0, 2**64 - 1), st.integers(-2, 2))
def test_integers_compare_exactly(entry, signed, unsigned, step):
    near = max(min(signed + step, 2**63 - 1), -(2**63))
    found = entry(torch.tensor([signed, 5]), torch.tensor([near, 5]), atol=10, rtol=1)
    assert (found.status, found.max_abs) == ("same" if near == signed else "changed", abs(near - signed))
    found = entry(torch.tensor([signed]), torch.tensor([unsigned], dtype=torch.uint64))
    assert found.max_abs == abs(signed - unsigned)
    if signed:
        assert found.rel_l2 == pytest.approx(float(abs(Fraction(signed - unsigned, signed))))


def test_an_integer_beyond_2_53_is_not_the_float_beside_it(entry):
    found = entry(torch.tensor([2**53 + 1]), torch.tensor([2.0**53], dtype=torch.float64))
    assert (found.changed, found.max_abs) == (1, 1)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("size", [4, LARGE])
def test_nan_and_inf(entry, dtype, size):
    def tensor(*start):
        return torch.cat([torch.tensor(start), torch.ones(size)]).to(dtype)

    assert entry(tensor(NAN, INF, -INF), tensor(-NAN, INF, -INF)).status == "same"
    found = entry(tensor(NAN, INF, 1.0), tensor(NAN, INF, 3.0))
    assert (found.changed, found.max_abs, found.new_nan) == (1, 2, 0)
    assert found.rel_l2 == pytest.approx(2 / math.sqrt(size + 1))

    found = entry(tensor(1.0, NAN), tensor(NAN, 1.0), atol=1e30)
    assert (found.status, found.changed, found.new_nan) == ("changed", 2, 1)
    assert math.isnan(found.max_abs)
    found = entry(tensor(1.0, INF), tensor(INF, -INF), rtol=1e30)
    assert (found.status, found.changed, found.new_inf, found.max_abs) == ("changed", 2, 2, INF)


def test_zeros_are_equal_whatever_their_sign(compare):
    result = compare({"w": torch.zeros(LARGE)}, {"w": -torch.zeros(LARGE)})
    assert result.verdict == "identical"
    assert "sign of a zero" in result.notes[0]


def test_a_zero_tensor_has_no_cosine(entry):
    found = entry(torch.zeros(3), torch.ones(3))
    assert (found.rel_l2, found.cosine) == (INF, None)


def test_bools_and_empty_tensors(entry):
    assert entry(torch.tensor([True, False]), torch.tensor([True, True])).changed == 1
    assert entry(torch.zeros(0, 3), torch.zeros(0, 3)).status == "same"
    assert entry(torch.zeros(0, 3), torch.zeros(0, 4)).status == "reshaped"


def test_a_transposed_view_equals_its_copy(entry):
    view = torch.arange(12.0).reshape(3, 4).T
    assert entry(view, view.contiguous()).status == "same"


def test_raw_bits_are_counted_and_not_measured(entry):
    a, b = (torch.tensor(each, dtype=torch.uint8) for each in ([1, 2, 3, 4], [1, 2, 9, 9]))
    found = entry(a.view(torch.bits16), b.view(torch.bits16), atol=100)
    assert (found.status, found.changed, found.max_abs, found.rel_l2) == ("changed", 1, None, None)
    assert entry(a.view(torch.bits8), a.view(torch.bits8)).status == "same"
    assert entry(a.view(torch.bits8), a).status == "changed"


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_quantized_tensors_compare_by_value(entry):
    def quantized(integers, scale, dtype=torch.int8):
        return torch._make_per_tensor_quantized_tensor(torch.tensor(integers, dtype=dtype), scale, 0)

    a, b = quantized([1, 2, 3], 0.5), quantized([1, 2, 3], 0.25)
    assert entry(a, a).status == "same"
    assert entry(a, b).status == "changed"
    assert_agrees(entry(a, b), a.dequantize(), b.dequantize())
    assert entry(a, a.dequantize()).status == "cast"
    assert entry(quantized([2**30], 1.0, torch.int32), quantized([2**30 + 1], 1.0, torch.int32)).status == "changed"


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_sparse_tensors_compare_as_dense(entry):
    a, b = torch.eye(5), torch.eye(5).flip(0)
    assert entry(a.to_sparse(), a).status == entry(a.to_sparse(), a.to_sparse_csr()).status == "same"
    assert_agrees(entry(a.to_sparse(), b.to_sparse()), a, b)


@pytest.mark.parametrize("narrow", FLOATS[1:])
def test_a_cast_must_be_exact(entry, narrow):
    wide = torch.randn(LARGE, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    wide[0] = NAN
    cast = wide.to(narrow)
    assert entry(wide, cast).status == entry(cast, wide).status == "cast"
    cast.view(torch.uint8)[-narrow.itemsize] ^= 1
    assert entry(wide, cast).status == entry(cast, wide).status == "changed"


def test_a_cast_goes_one_way_through_the_whole_tensor(entry):
    a, b = torch.zeros(600_000, dtype=torch.float16), torch.zeros(600_000, dtype=torch.bfloat16)
    a[0], b[0] = 1 + 2**-10, 1  # Only A cast to bfloat16 explains this.
    assert entry(a, b).status == "cast"
    b[-1] = 1e-20  # Only B cast to float16 explains this.
    assert entry(a, b).status == "changed"


def test_casts_between_kinds_of_number(entry):
    positions = torch.arange(512)
    assert entry(positions, positions.int()).status == entry(positions, positions.bfloat16()).status == "cast"
    assert entry(positions, positions.to(torch.int8)).status == "changed"
    assert entry(torch.full((3,), 0.4), torch.zeros(3, dtype=torch.int32)).status == "changed"
    number = torch.tensor([0.1 + 0.2j], dtype=torch.complex128)
    assert entry(number, number.to(torch.complex64)).status == "cast"
