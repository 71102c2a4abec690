"""The fast paths give what the plain ones give."""

import sys

import numpy as np
import pytest
import torch
from support import raw_bytes

import ckpttool
from ckpttool.compute import simd_casts
from ckpttool.compute.cast import cast_into
from ckpttool.containers.sources import in_stored_order
from ckpttool.model.dtypes import DType


@pytest.mark.parametrize("installed", [True, False])
def test_narrowing_to_float16_is_torchs_on_and_beside_every_16_bit_pattern(monkeypatch, request, installed):
    if not installed:
        monkeypatch.setitem(sys.modules, "numkong", None)
    simd_casts._is_exact.cache_clear()
    request.addfinalizer(simd_casts._is_exact.cache_clear)
    with np.errstate(all="ignore"):
        exact = np.arange(1 << 16, dtype="u2").view("f2").astype("f4")
        halfway = ((exact[:-1].astype("f8") + exact[1:]) / 2).astype("f4").view("u4")
    bits = np.concatenate([exact.view("u4"), halfway - 1, halfway, halfway + 1, np.arange(1 << 16, dtype="u4") << 16])
    found = np.empty(len(bits), "f2")
    cast_into(bits.data.cast("B"), DType.FLOAT32, DType.FLOAT16, found.data.cast("B"))
    expected = torch.from_numpy(bits.view("f4")).half().numpy()
    assert ((found.view("u2") == expected.view("u2")) | (np.isnan(found) & np.isnan(expected))).all()


def test_only_views_turned_alike_are_read_in_stored_order(tmp_path):
    a, b = torch.randn(2, 3, 4), torch.randn(2, 3, 4)
    views = {
        "a": a.permute(2, 0, 1),
        "b": b.permute(2, 0, 1),
        "other way": b.view(4, 3, 2).permute(0, 2, 1),
        "gaps": a.permute(2, 0, 1)[::2],
    }
    torch.save(views, tmp_path / "views.pt")
    found = ckpttool.open(tmp_path / "views.pt").by_role()
    assert [each.read() for each in in_stored_order(found["a"], found["b"])] == [raw_bytes(a), raw_bytes(b)]
    assert in_stored_order(found["a"], found["other way"]) == (found["a"], found["other way"])
    assert in_stored_order(found["gaps"]) == (found["gaps"],)


@pytest.mark.parametrize("change", ["a few last bits", "unrelated", "signs of zeros", "tiny", "huge", "constant"])
def test_the_bfloat16_path_of_diff_agrees_with_float64(tmp_path, change):
    generator = torch.Generator().manual_seed(0)
    a, noise = (torch.randn(3 << 18, generator=generator) for _ in range(2))
    a = {"tiny": a * 1e-30, "huge": a * 1e30, "constant": torch.full_like(a, 0.7)}.get(change, a).bfloat16()
    b = noise.bfloat16() if change == "unrelated" else a.clone()
    b.view(torch.int16)[:: 1 if change == "constant" else 1000] += 1
    if change == "signs of zeros":
        a[1:500], b[1:500] = 0.0, -0.0
    for name, tensor in (("a.pt", a), ("b.pt", b)):
        torch.save({"w": tensor}, tmp_path / name)
    (found,) = ckpttool.diff(tmp_path / "a.pt", tmp_path / "b.pt").tensors
    a, b = a.double(), b.double()
    expected = [(a - b).abs().max(), (a - b).norm() / a.norm(), a.dot(b) / a.norm() / b.norm()]
    assert [found.max_abs, found.rel_l2, found.cosine] == pytest.approx(
        list(map(float, expected)), rel=1e-5, abs=1e-7 * (change == "unrelated")
    )
    assert found.changed == (a != b).sum()
