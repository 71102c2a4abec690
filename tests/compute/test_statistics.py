"""Tallies, bin edges and batches give the figures that a plain pass over each tensor gives."""

import numpy as np
import pytest
import torch
from support import flip_bit_in, raw_bytes

import ckpttool
from ckpttool.compute import batches, histograms, statistics
from ckpttool.model.resources import DEFAULT_RESOURCES
from ckpttool.storage.local.blob import FileBlob


def noise(seed, size):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed))


def opened(path, tensors):
    torch.save({f"layers.{number}.weight": tensor for number, tensor in enumerate(tensors)}, path)
    return ckpttool.open(path).tensors


@pytest.mark.parametrize(
    ("low", "high"), [(-0.3, 0.7), (0, 10), (-3e38, 3e38), (-1e-44, 3e-44), (1, 1.0000005), (2, 2), (-5, -0.0)]
)
def test_a_float32_on_or_beside_an_edge_is_in_the_bin_that_float64_gives(low, high):
    low, high = float(np.float32(low)), float(np.float32(high))
    edges = np.linspace(low, high, 11).astype("f4")
    near = np.concatenate([edges, np.nextafter(edges, np.float32("inf")), np.nextafter(edges, np.float32("-inf"))])
    values = np.resize(near.clip(low, high), 1 << 16)
    expected = np.bincount(histograms.bins_of(values, low, high), minlength=10)
    assert histograms.count_in_bins(values, None, low, high).tolist() == expected.tolist()


@pytest.mark.parametrize("room", [0, 32])
def test_a_group_of_several_types_and_sizes_has_one_histogram(tmp_path, monkeypatch, room):
    monkeypatch.setattr(statistics, "_MOST_TALLIES", room)
    kinds = [(torch.bfloat16, 300_000), (torch.float8_e4m3fn, 300_001), (torch.float32, 70_000), (torch.bfloat16, 9)]
    tensors = [(noise(n, size) * (n + 1)).to(dtype) for n, (dtype, size) in enumerate(kinds * 2)]
    (found,) = statistics.describe([opened(tmp_path / "a.pt", [*tensors, torch.empty(0)])], DEFAULT_RESOURCES)
    exact = torch.cat([tensor.double() for tensor in tensors]).numpy()
    assert (found.finite, found.zeros) == (len(exact), (exact == 0).sum())
    assert (found.mean, found.std) == pytest.approx((exact.mean(), exact.std()), rel=1e-12)
    assert found.histogram == tuple(np.histogram(exact, 10)[0])


def test_a_large_tensor_of_a_narrow_type_is_read_once(tmp_path, monkeypatch):
    (tensor,), sizes, gather = opened(tmp_path / "a.pt", [noise(0, 600_000).bfloat16()]), [], FileBlob.gather
    monkeypatch.setattr(FileBlob, "gather", lambda *arguments: (sizes.append(len(arguments[-1])), gather(*arguments)))
    assert sum(statistics.describe([[tensor]], DEFAULT_RESOURCES)[0].histogram) == tensor.numel
    assert tensor.nbytes <= sum(sizes) < 1.01 * tensor.nbytes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.float8_e5m2])
@pytest.mark.parametrize("group_size", [1, 7])
def test_small_tensors_together_give_the_bits_that_each_gives_alone(tmp_path, monkeypatch, dtype, group_size):
    values = [noise(n, 5000 + n % 2) for n in range(70)] + [noise(70, 3)]
    values[1][4], values[2][:9], values[3][:], values[4][:], values[5][:] = torch.nan, torch.inf, torch.nan, 0, 2.5
    tensors = opened(tmp_path / "a.pt", [each.to(dtype) for each in values])
    groups = [tensors[first : first + group_size] for first in range(0, len(tensors), group_size)]
    assert batches.in_batches([tensors], DEFAULT_RESOURCES)[0]
    together = statistics.describe(groups, DEFAULT_RESOURCES)
    monkeypatch.setattr(batches, "_FEWEST_TENSORS", 10**9)
    assert repr(together) == repr(statistics.describe(groups, DEFAULT_RESOURCES))


def test_a_flipped_bit_in_one_of_many_small_tensors_is_found(tmp_path):
    tensors = [noise(n, 100) for n in range(40)]
    opened(tmp_path / "a.pt", tensors)
    flip_bit_in(tmp_path / "a.pt", raw_bytes(tensors[30]))
    with pytest.raises(ckpttool.CheckpointError) as raised:
        ckpttool.inspect(tmp_path / "a.pt", stats=True)
    assert raised.value.cause == "crc_mismatch"
