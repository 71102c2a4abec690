"""The short ways to a mean give the bits of the long one, and pass over no damage."""

import sys
import zipfile

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import flip_bit_in, raw_bytes

import ckpttool
from ckpttool.sources import simd_casts
from ckpttool.storage.local.blob import FileBlob


def saved(path, state):
    (save_file if path.suffix == ".safetensors" else torch.save)(state, path)
    return path


def exact_mean(tensors, weights, dtype):
    first, *others = (tensor.double() * weight for tensor, weight in zip(tensors, weights, strict=True))
    return (sum(others, first) / sum(weights)).to(dtype)


def noise(seed, *shape, dtype=torch.bfloat16):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


@pytest.fixture(params=["with numkong", "without"])
def kernels(request, monkeypatch):
    if request.param == "without":
        monkeypatch.setitem(sys.modules, "numkong", None)
    probes = simd_casts._blends_exactly, simd_casts._is_exact, simd_casts._rounds_to_even
    for probe in probes:
        probe.cache_clear()
        request.addfinalizer(probe.cache_clear)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_mean_of_two_is_that_of_float64_for_tiny_huge_and_tied_sums(tmp_path, kernels, dtype):
    words = torch.int32 if dtype is torch.float32 else torch.int16
    limits, generator = torch.iinfo(words), torch.Generator().manual_seed(0)
    bits = torch.randint(limits.min, limits.max, (1 << 18,), generator=generator).to(words)
    tiny = bits & (limits.min | 0xFF)
    pairs = {
        "far": (bits, bits.flip(0)),
        "near": (bits, bits ^ 1),
        "tiny": (tiny, tiny.flip(0)),
        "opposite": (bits, bits ^ limits.min),
        "odd length": (bits[:5001], bits[1:5002]),
    }
    a, b = ({name: pair[side].view(dtype).nan_to_num(1, 2, 3) for name, pair in pairs.items()} for side in (0, 1))
    ckpttool.average([saved(tmp_path / "a.pt", a), saved(tmp_path / "b.pt", b)], tmp_path / "out.safetensors")
    for name, found in load_file(tmp_path / "out.safetensors").items():
        assert raw_bytes(found) == raw_bytes(exact_mean([a[name], b[name]], [1, 1], dtype)), name


def test_a_mask_of_inf_is_kept(tmp_path, kernels):
    states = [{"fc.weight": noise(seed, 4, 4), "attn_mask": noise(seed, 512, 512)} for seed in (0, 1)]
    for state in states:
        state["attn_mask"][7, 100:] = -torch.inf
    ckpttool.average([saved(tmp_path / f"{n}.pt", state) for n, state in enumerate(states)], tmp_path / "out.pt")
    expected = exact_mean([state["attn_mask"] for state in states], [1, 1], torch.bfloat16)
    assert torch.equal(torch.load(tmp_path / "out.pt")["attn_mask"], expected)


@pytest.mark.parametrize("weights", [None, [1, 3]])
def test_large_sound_weights_are_read_once(tmp_path, monkeypatch, weights):
    paths = [saved(tmp_path / f"{seed}.safetensors", {"fc.weight": noise(seed, 1100, 1000)}) for seed in (0, 1)]
    checkpoints, sizes, gather = list(map(ckpttool.open, paths)), [], FileBlob.gather
    monkeypatch.setattr(FileBlob, "gather", lambda *arguments: (sizes.append(len(arguments[-1])), gather(*arguments)))
    ckpttool.average(checkpoints, tmp_path / "out.safetensors", weights=weights)
    assert sum(sizes) == 2 * 1100 * 1000 * 2


@pytest.mark.parametrize("weights", [None, [1, 3]])
@pytest.mark.parametrize("shape", [(1100, 1000), (30, 100)])
@pytest.mark.parametrize("damage", ["NaN", "Inf", "a hole of zeros", "only zeros"])
def test_damage_in_one_weight_leaves_the_destination_as_it_was(tmp_path, damage, shape, weights):
    count = 2 if shape[0] > 1000 else 20
    a, b = ({f"layers.{n}.weight": noise(n + seed, *shape) for n in range(count)} for seed in (0, 100))
    values = b["layers.1.weight"].view(-1)
    place = {"a hole of zeros": slice(-2550, -30), "only zeros": slice(None)}.get(damage, -1)
    values[place] = {"NaN": torch.nan, "Inf": torch.inf}.get(damage, 0)
    paths, out = [saved(tmp_path / "a.pt", a), saved(tmp_path / "b.pt", b)], tmp_path / "out.pt"
    out.write_bytes(b"before")
    with pytest.raises(ckpttool.CheckpointError, match=f"{damage} in layers.1.weight") as raised:
        ckpttool.average(paths, out, weights=weights, force=True)
    assert (raised.value.cause, raised.value.path) == ("unsound", paths[1])
    assert out.read_bytes() == b"before" and sorted(tmp_path.iterdir()) == [*paths, out]


def experts(seed, dtype=torch.bfloat16):
    """More than one step of a cast reads, in rows that do not divide it."""
    state = {f"experts.{n}.weight": noise(1000 * seed + n, 70, 90, dtype=dtype) for n in range(40)}
    return state | {"tied.weight": state["experts.3.weight"], "count": torch.tensor(seed)}


@pytest.mark.parametrize("dtype", [None, "float32", "float16"])
@pytest.mark.parametrize("weights", [[1, 1], [0.3, 0, 2], [1, 1, 1]])
def test_many_small_means_are_rounded_once_and_stay_tied(tmp_path, weights, dtype):
    states = [experts(seed, torch.float16 if seed == 2 else torch.bfloat16) for seed in range(len(weights))]
    states[0] = dict(reversed(states[0].items()))
    paths, out = [saved(tmp_path / f"{n}.pt", state) for n, state in enumerate(states)], tmp_path / "out.pt"
    ckpttool.average(paths, out, weights=weights, transform=ckpttool.Transform(dtype=dtype), verify=True)
    found = torch.load(out)
    assert zipfile.ZipFile(out).testzip() is None and found.pop("count") == len(weights) - 1
    assert found["tied.weight"].data_ptr() == found["experts.3.weight"].data_ptr() and len(found) == 41
    for name, tensor in found.items():
        wanted = getattr(torch, dtype) if dtype else states[-1][name].dtype
        assert raw_bytes(tensor) == raw_bytes(exact_mean([state[name] for state in states], weights, wanted))


@pytest.mark.parametrize("damaged", [0, 1])
def test_a_flipped_bit_in_one_of_many_small_weights_is_found(tmp_path, damaged):
    paths = [saved(tmp_path / f"{seed}.pt", experts(seed)) for seed in (0, 1)]
    flip_bit_in(paths[damaged], raw_bytes(experts(damaged)["experts.30.weight"]))
    with pytest.raises(ckpttool.CheckpointError) as raised:
        ckpttool.average(paths, tmp_path / "out.pt")
    assert (raised.value.cause, raised.value.path) == ("crc_mismatch", paths[damaged])


def test_many_small_weights_take_few_reads(tmp_path, monkeypatch):
    checkpoints = [ckpttool.open(saved(tmp_path / f"{seed}.pt", experts(seed))) for seed in (0, 1)]
    reads, gather = [], FileBlob.gather
    monkeypatch.setattr(FileBlob, "gather", lambda *arguments: (reads.append(1), gather(*arguments)))
    ckpttool.average(checkpoints, tmp_path / "out.safetensors")
    assert len(reads) < 30


def test_an_overflow_among_many_small_casts_names_its_tensor(tmp_path):
    state = experts(0)
    state["experts.9.weight"][1, 1] = 1e6
    with pytest.raises(ckpttool.CheckpointError, match=r"too large for float16, in experts\.9\.weight\."):
        ckpttool.convert(saved(tmp_path / "a.pt", state), tmp_path / "b.pt", transform=ckpttool.Transform(dtype="f16"))
