"""Many small tensors are read together, and give the answers that each would give alone."""

import dataclasses
import pickle
import tracemalloc
import zipfile
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

import ckpttool
from ckpttool.compute import batches
from ckpttool.storage.local.blob import FileBlob

COUNT = 40
SUFFIXES = pytest.mark.parametrize("suffix", [".safetensors", ".pt"])


def experts(dtype=torch.bfloat16, count=COUNT, seed=0):
    """Two forms by turns, so that those of one batch are not neighbours."""
    generator, state = torch.Generator().manual_seed(seed), {}
    for number in range(count):
        state[f"experts.{number}.weight"] = torch.randn(24, 32, generator=generator).to(dtype)
        state[f"experts.{number}.gain"] = torch.randn(3, generator=generator)
    return state


def saved(state, path):
    (save_file if path.suffix == ".safetensors" else torch.save)(state, path)
    return path


def one_by_one(monkeypatch):
    monkeypatch.setattr(batches, "_FEWEST_TENSORS", 10**9)


def with_odd_ones(state):
    """Every kind of pair that a vectorised pass must hand on, or must not miss."""
    changed = {name: (tensor.float() * 1.25).to(tensor.dtype) for name, tensor in state.items()}
    weights = [changed[f"experts.{number}.weight"] for number in range(6)]
    for number in range(5):
        weights[number].copy_(state[f"experts.{number}.weight"])
    weights[1][3, 3], weights[2][-1, -1], weights[3][0, 0] = float("nan"), 3.0, float("inf")
    state["experts.4.weight"][0, 0], weights[4][0, 0] = 0.0, -0.0
    weights[5].zero_()
    return changed


@SUFFIXES
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float8_e5m2, torch.float64])
def test_a_diff_agrees_with_torch(tmp_path, suffix, dtype):
    a, b = experts(dtype), experts(dtype, seed=1)
    found = ckpttool.diff(saved(a, tmp_path / "a.safetensors"), saved(b, tmp_path / f"b{suffix}"))
    assert len(found.tensors) == len(a)
    for entry in found.tensors:
        x, y = a[entry.name].double().flatten(), b[entry.name].double().flatten()
        assert (entry.status, entry.changed, entry.max_abs) == ("changed", (x != y).sum(), (x - y).abs().max())
        assert entry.rel_l2 == pytest.approx(float((x - y).norm() / x.norm()), rel=1e-12)
        assert entry.cosine == pytest.approx(float(x @ y / x.norm() / y.norm()), abs=1e-12)


@pytest.mark.parametrize("options", [{}, {"rtol": 0.3}, {"atol": 1.0}, {"max_rel_l2": 0.3}])
@pytest.mark.parametrize("types", ["bfloat16 bfloat16", "float16 float16", "float32 bfloat16", "float16 float32"])
def test_a_diff_of_odd_values_is_as_it_is_one_by_one(tmp_path, monkeypatch, types, options):
    type_a, type_b = (getattr(torch, name) for name in types.split())
    a = experts(type_a)
    b = {name: tensor.to(type_b) for name, tensor in with_odd_ones(a).items()}
    paths = saved(a, tmp_path / "a.pt"), saved(b, tmp_path / "b.safetensors")
    together = ckpttool.diff(*paths, **options)
    one_by_one(monkeypatch)
    alone = ckpttool.diff(*paths, **options)
    assert (together.summary, together.notes, together.compared) == (alone.summary, alone.notes, alone.compared)
    assert len({entry.status for entry in alone.tensors}) > 1
    for ours, theirs in zip(together.tensors, alone.tensors, strict=True):
        assert (ours.status, ours.new_nan, ours.new_inf) == (theirs.status, theirs.new_nan, theirs.new_inf)
        assert ours.figures[:4] == pytest.approx(theirs.figures[:4], abs=1e-9, nan_ok=True)


def test_an_entry_is_still_a_dataclass_of_its_figures(tmp_path):
    entry = ckpttool.diff(*(saved(experts(seed=seed), tmp_path / f"{seed}.pt") for seed in (0, 1))).tensors[0]
    fields = dataclasses.asdict(pickle.loads(pickle.dumps(entry)))
    assert (fields["role"], fields["rel_l2"], fields["compared"]) == ("model", entry.rel_l2, 24 * 32)


def test_a_quick_diff_stops_in_a_batch(tmp_path):
    paths = [saved(experts(seed=seed), tmp_path / f"{seed}.safetensors") for seed in (0, 1)]
    found = ckpttool.diff(*paths, quick=True)
    assert (found.verdict, found.complete) == ("different", False)


@SUFFIXES
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.complex64])
def test_validate_names_the_one_with_nan(tmp_path, suffix, dtype):
    state = experts(dtype)
    state["experts.17.weight"][5, 5] = float("nan")
    (failed,) = [c for c in ckpttool.validate(saved(state, tmp_path / f"a{suffix}")).checks if c.status == "fail"]
    assert (failed.cause, failed.message) == ("nonfinite", "NaN in 1 tensor: experts.17.weight")


def test_validate_finds_a_hole_in_one(tmp_path):
    state = experts(torch.float32)
    state["experts.9.weight"].view(-1)[100:500] = 0
    (failed,) = [c for c in ckpttool.validate(saved(state, tmp_path / "a.safetensors")).checks if c.status == "fail"]
    assert failed.cause == "zeroed" and "experts.9.weight" in failed.message


@pytest.mark.parametrize("damage", ["values", "header"])
def test_one_flipped_bit_stops_every_command(tmp_path, cli, damage):
    state = experts()
    whole, path = saved(state, tmp_path / "whole.pt"), saved(state, tmp_path / "a.pt")
    data = bytearray(path.read_bytes())
    in_values = data.index(state["experts.20.weight"].view(torch.uint8).numpy().tobytes())
    data[in_values if damage == "values" else zipfile.ZipFile(path).getinfo("a/data/40").header_offset + 31] ^= 1
    path.write_bytes(data)
    cause = "crc_mismatch" if damage == "values" else "corrupt"
    assert cause in [check["cause"] for check in cli("validate", path, "--json").json["checks"]]
    for command in (["diff", whole, path], ["diff", whole, path, "--quick"], ["convert", path, tmp_path / "out.pt"]):
        assert cli(*command, "--json").json["error"]["cause"] == cause
    assert not (tmp_path / "out.pt").exists()


@SUFFIXES
@pytest.mark.parametrize("target", [".safetensors", ".pt"])
@pytest.mark.parametrize("dtype", [None, "float16"])
def test_what_is_written_loads(tmp_path, suffix, target, dtype):
    state, out = experts(), tmp_path / f"out{target}"
    ckpttool.convert(saved(state, tmp_path / f"a{suffix}"), out, transform=ckpttool.Transform(dtype=dtype))
    assert target != ".pt" or zipfile.ZipFile(out).testzip() is None
    wanted = {name: tensor.half() if dtype else tensor for name, tensor in state.items()}
    torch.testing.assert_close(dict((torch.load if target == ".pt" else load_file)(out)), wanted, rtol=0, atol=0)


@SUFFIXES
def test_neighbours_are_taken_in_one_read(tmp_path, monkeypatch, suffix):
    checkpoint, reads = ckpttool.open(saved(experts(count=500), tmp_path / f"a{suffix}")), []
    gather = FileBlob.gather
    monkeypatch.setattr(FileBlob, "gather", lambda *arguments: (reads.append(1), gather(*arguments)))
    assert ckpttool.validate(checkpoint)
    assert 0 < len(reads) < 30


@SUFFIXES
def test_a_record_is_small_in_memory_and_when_pickled(tmp_path, suffix):
    state = experts(count=2000)
    path = saved(state, tmp_path / f"a{suffix}")
    first = ckpttool.open(path)
    tracemalloc.start()
    second = ckpttool.open(path)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 300 * len(second.tensors)
    tensor = first.by_role()["experts.7.gain"]
    assert len(pickle.dumps(tensor)) < 2000
    copy = pickle.loads(pickle.dumps(tensor))
    assert (copy.memory, copy.where) == (tensor.memory, tensor.where)
    assert copy.read() == state["experts.7.gain"].numpy().tobytes()


@pytest.mark.parametrize("command", ["convert --dtype fp16", "average", "average --dtype fp16"])
@pytest.mark.parametrize("target", ["out.pt", "out.safetensors --tied once"])
def test_ties_outlast_a_computation_on_tensors_that_are_all_small(tmp_path, cli, command, target):
    states = [{f"layers.{number}.weight": torch.randn(4, 5) for number in range(COUNT)} for _ in "ab"]
    paths = [
        saved(state | {"head.weight": state["layers.0.weight"]}, tmp_path / f"{n}.pt") for n, state in enumerate(states)
    ]
    (verb, *flags), (name, *packaging) = command.split(), target.split()
    inputs = paths[:1] if verb == "convert" else [*paths, "-o"]
    cli(verb, *inputs, tmp_path / name, *flags, *packaging)
    assert ckpttool.open(tmp_path / name).parameters == COUNT * 20
    if name == "out.pt":
        written = torch.load(tmp_path / name)
        assert written["head.weight"].data_ptr() == written["layers.0.weight"].data_ptr()


def test_results_can_be_copied_compared_and_hashed(tmp_path):
    a = experts()
    b = with_odd_ones(a)
    first, second = ckpttool.open(saved(a, tmp_path / "a.pt")), ckpttool.open(saved(b, tmp_path / "b.pt"))
    entries = ckpttool.diff(first, second).tensors
    assert set(entries) == set(ckpttool.diff(first, second).tensors) and len(set(entries)) == len(a)
    assert f"max_abs={entries[1].max_abs}" in repr(entries[1])
    conversion = ckpttool.convert(first, tmp_path / "out.pt")
    assert replace(conversion) in {conversion}
