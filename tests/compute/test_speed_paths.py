"""The fast paths give what the plain ones give."""

import sys
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import raw_bytes

import ckpttool
from ckpttool.compute.bands import BAND_COLUMNS, in_bands
from ckpttool.compute.cast import cast_into
from ckpttool.compute.cores import quota_cores
from ckpttool.model.dtypes import DType
from ckpttool.sources import simd_casts
from ckpttool.sources.dense import in_stored_order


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


@pytest.mark.parametrize("installed", [True, False])
def test_narrowing_to_bfloat16_is_torchs_on_and_beside_every_tie(monkeypatch, request, installed):
    if not installed:
        monkeypatch.setitem(sys.modules, "numkong", None)
    simd_casts._rounds_to_even.cache_clear()
    request.addfinalizer(simd_casts._rounds_to_even.cache_clear)
    bits = (np.arange(1 << 16, dtype="u4")[:, None] << 16 | np.array([0, 0x7FFF, 0x8000, 0x8001], "u4")).ravel()
    found = np.empty(len(bits), "i2")
    cast_into(bits.data.cast("B"), DType.FLOAT32, DType.BFLOAT16, found.data.cast("B"))
    expected = torch.from_numpy(bits.view("f4")).bfloat16().view(torch.int16).numpy()
    assert (found == np.where(np.isnan(bits.view("f4")), 0x7FC0, expected)).all()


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


@pytest.fixture
def wide(tmp_path):
    """One matrix of two bands and a bit, in both orders, and another that differs from it in the last band only."""
    matrix = torch.randn(2 * BAND_COLUMNS + 5, 300, generator=torch.Generator().manual_seed(0)).T
    other = matrix.contiguous()
    other[7:, -3:] += 1
    for name, tensor in {"turned": matrix, "plain": matrix.contiguous(), "other": other}.items():
        torch.save({"first.weight": torch.ones(3), "wide.weight": tensor}, tmp_path / f"{name}.pt")
    assert len(in_bands(ckpttool.open(tmp_path / "turned.pt").by_role()["wide.weight"])) == 3
    return matrix, other


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_matrix_written_in_bands_has_torchs_values_and_a_sound_crc(cli, tmp_path, wide, dtype):
    for name, load in (("out.pt", torch.load), ("out.safetensors", load_file)):
        assert cli("convert", tmp_path / "turned.pt", tmp_path / name, "--dtype", dtype, "--verify").code == 0
        assert torch.equal(load(tmp_path / name)["wide.weight"], wide[0].to(getattr(torch, dtype)))
    with zipfile.ZipFile(tmp_path / "out.pt") as archive:
        assert archive.testzip() is None


def test_a_matrix_compared_in_bands_is_measured_whole(tmp_path, wide):
    assert ckpttool.diff(tmp_path / "turned.pt", tmp_path / "plain.pt").verdict == "identical"
    found = ckpttool.diff(tmp_path / "turned.pt", tmp_path / "other.pt").tensors[-1]
    a, b = (each.double() for each in wide)
    assert (found.changed, found.rel_l2) == ((a != b).sum(), pytest.approx(float((a - b).norm() / a.norm())))


def test_a_matrix_averaged_in_bands_has_torchs_values(cli, tmp_path, wide):
    assert cli("average", tmp_path / "turned.pt", tmp_path / "other.pt", "-o", tmp_path / "out.pt").code == 0
    expected = ((wide[0].double() + wide[1].double()) / 2).float()
    assert torch.equal(torch.load(tmp_path / "out.pt")["wide.weight"], expected)


@pytest.mark.parametrize("damaged", ["turned.pt", "plain.pt"])
def test_damage_is_found_in_a_matrix_read_in_bands(tmp_path, wide, damaged):
    data = bytearray((tmp_path / damaged).read_bytes())
    data[len(data) // 2] ^= 1
    (tmp_path / damaged).write_bytes(data)
    with pytest.raises(ckpttool.CheckpointError) as raised:
        ckpttool.diff(tmp_path / "turned.pt", tmp_path / "plain.pt")
    assert raised.value.cause == "crc_mismatch"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e5m2, torch.int16, torch.bool])
def test_statistics_from_a_tally_of_bit_patterns_agree_with_float64(tmp_path, dtype):
    values = (torch.randn(600_000, generator=torch.Generator().manual_seed(0)) * 9 + 2).round(decimals=1)
    if dtype.is_floating_point:
        values[:3], values[3:10] = torch.nan, -torch.inf
    torch.save({"w": values.to(dtype)}, tmp_path / "a.pt")
    found = ckpttool.inspect(tmp_path / "a.pt", stats=True).groups[0].statistics
    exact = values.to(dtype).double().numpy()
    finite = exact[np.isfinite(exact)]
    counts = len(finite), (exact == 0).sum(), np.isnan(exact).sum(), np.isinf(exact).sum()
    assert (found.finite, found.zeros, found.nan, found.inf) == counts
    assert [found.min, found.max, found.mean, found.std] == pytest.approx(
        [finite.min(), finite.max(), finite.mean(), finite.std()], rel=1e-12
    )
    assert found.histogram == tuple(np.histogram(finite, 10)[0])


def test_values_that_a_long_pickle_uses_twice_are_still_found(tmp_path):
    state = {f"layers.{index}.proj.weight": torch.full((2,), float(index)) for index in range(2100)}
    state["head.weight"] = state["layers.2000.proj.weight"]
    torch.save({"model": state, "ema": state}, tmp_path / "a.pt")
    found = ckpttool.open(tmp_path / "a.pt")
    assert found.by_role()["head.weight"].memory == found.by_role("ema")["layers.2000.proj.weight"].memory
    assert found.by_role()["head.weight"].numpy().tolist() == [2000, 2000]


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/jobs/one", {"jobs/cpu.max": "300000 100000", "jobs/one/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, None),
        (
            "3:cpu,cpuacct:/docker/f0",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            1,
        ),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_a_containers_cpu_quota_is_counted_in_cores(tmp_path, groups, files, cores):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert quota_cores(tmp_path) == cores
