"""The torch target and the whole training state, refereed by torch.load."""

import argparse
import collections
import enum
import pathlib
import random
import warnings
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import FIXTURES, MEMORY_BOUND, peak_memory
from support.trees import assert_same_tree, refusal, safe_load, saved

import ckpttool
from ckpttool.compute.selection import Selection
from ckpttool.ops.convert.operation import convert

ALL = ("--include", "all")
Point = collections.namedtuple("Point", "x y")


class Colour(enum.Enum):
    RED = "red"


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = torch.nn.Embedding(7, 4), torch.nn.BatchNorm1d(4)
        self.drop, self.head = torch.nn.Dropout(0.3), torch.nn.Linear(4, 7)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.drop(self.norm(self.embed(tokens))))


def there_and_back(cli, source, *flags):
    middle, end = source.with_name("middle.safetensors"), source.with_name("end.pt")
    assert cli("convert", source, middle, *ALL, "--verify").code == 0
    outcome = cli("convert", middle, end, *ALL, "--verify", *flags, "--json")
    assert outcome.code == 0, outcome.err
    return end, outcome


def test_weights_load_with_ties_and_module_versions(cli, tmp_path):
    state = Net().state_dict()
    source = saved(tmp_path / "a.pt", {"net": state, "epoch": 3})
    assert cli("convert", source, tmp_path / "b.pt").code == 0
    loaded = safe_load(tmp_path / "b.pt")
    assert_same_tree(loaded, state)
    assert loaded["head.weight"].data_ptr() == loaded["embed.weight"].data_ptr()
    assert all(tensor.data_ptr() % 64 == 0 for tensor in loaded.values())
    assert zipfile.ZipFile(tmp_path / "b.pt").testzip() is None


@pytest.mark.parametrize("flags", [("--unwrap",), ("--strip-prefix", "module."), ("--part", "module")])
@pytest.mark.parametrize("include", ["model", "all"])
def test_module_versions_are_renamed_with_the_tensors(cli, tmp_path, flags, include):
    net = Net()
    source = saved(tmp_path / "a.pt", torch.nn.ModuleDict({"module": net}).state_dict())
    assert cli("convert", source, tmp_path / "b.pt", *flags, "--include", include).code == 0
    assert_same_tree(safe_load(tmp_path / "b.pt"), net.state_dict())


def test_every_dtype_and_layout(cli, tmp_path):
    names = ["float64", "bfloat16", "float8_e4m3fn", "float8_e8m0fnu", "uint16", "uint64", "complex128", "int8"]
    tree = {name: torch.arange(48, dtype=torch.uint8).view(getattr(torch, name)) for name in names}
    matrix = torch.randn(4, 6).relu()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tree |= {
            "bool": matrix > 0, "scalar": torch.tensor(2.5), "empty": torch.zeros(0, 3), "view": matrix.T[1::2],
            "conj": torch.randn(3, dtype=torch.complex64).conj(), "meta": torch.empty(2, 3, device="meta"),
            "coo": matrix.to_sparse(), "csr": matrix.to_sparse_csr(), "bsc": matrix.to_sparse_bsc((2, 2)),
            "q": torch.quantize_per_tensor(matrix, 0.1, 3, torch.quint8),
            "q4": torch.quantize_per_tensor(matrix, 0.2, 1, torch.quint4x2),
            "qc": torch.quantize_per_channel(matrix, torch.rand(4) + 0.1, torch.arange(4), 0, torch.qint8),
            "parameter": torch.nn.Parameter(matrix.clone()), "buffer": torch.nn.Buffer(torch.ones(2)),
        }  # fmt: skip
        outcome = cli("convert", saved(tmp_path / "a.pt", tree), tmp_path / "b.pt", *ALL, "--verify", "--json")
        assert outcome.json["objects"] == []
        loaded = safe_load(tmp_path / "b.pt")
    assert_same_tree(loaded, tree)
    assert loaded["coo"].is_coalesced() and isinstance(loaded["buffer"], torch.nn.Buffer)


@pytest.mark.filterwarnings("ignore")
def test_a_dynamically_quantized_model_keeps_its_packed_weights(cli, tmp_path):
    def quantized():
        return torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(4, 3)), {torch.nn.Linear})

    model, other = quantized(), quantized()
    outcome = cli("convert", saved(tmp_path / "a.pt", {"model": model.state_dict()}), tmp_path / "b.pt", "--json")
    assert outcome.json["omitted"] == []
    other.load_state_dict(safe_load(tmp_path / "b.pt"))
    assert torch.equal(other(torch.ones(1, 4)), model(torch.ones(1, 4)))
    flat = ("convert", tmp_path / "a.pt", tmp_path / "c.safetensors", "--json")
    assert cli(*flat).json["error"]["cause"] == "cannot_hold"
    assert cli(*flat, "--densify").code == 0
    weight = ckpttool.open(tmp_path / "c.safetensors").state_dict()["0._packed_params._packed_params.0"]
    assert torch.equal(weight, model[0].weight().dequantize())


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.binary(min_size=1)
keys = st.text(max_size=3) | st.integers() | st.none() | st.tuples(st.integers(), st.text(max_size=2))
tensors = st.builds(
    lambda shape, dtype: torch.randn(shape).mul(9).to(dtype),
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool]),
)
trees = st.recursive(
    scalars | tensors | st.sets(st.integers(), max_size=3) | st.complex_numbers(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(keys, inner, max_size=3)
        | st.dictionaries(keys, inner, max_size=3).map(collections.OrderedDict)
    ),
    max_leaves=12,
)


@settings(max_examples=40)
@given(trees)
def test_any_tree_comes_back_the_same(tmp_path, tree):
    tree = {"model": {"a.weight": torch.ones(2)}, "rest": tree}
    options = {"selection": Selection(include="all"), "force": True}
    convert(saved(tmp_path / "a.pt", tree), tmp_path / "b.safetensors", **options)
    convert(tmp_path / "b.safetensors", tmp_path / "c.pt", **options)
    assert_same_tree(safe_load(tmp_path / "c.pt"), tree)


def test_shared_references_cycles_and_torch_values_come_back(cli, tmp_path):
    shared, loop = [1], []
    loop.append(loop)
    tree = {
        "w": torch.ones(2), "a": shared, "b": shared, "loop": loop, "size": torch.Size([2]), "dtype": torch.half,
        "device": torch.device("cpu"), "count": collections.Counter({3: 1}), "raw": bytearray(b"\xff"), "big": 7**99,
    }  # fmt: skip
    end, outcome = there_and_back(cli, saved(tmp_path / "a.pt", tree))
    loaded = safe_load(end)
    assert_same_tree(loaded, tree)
    assert loaded["a"] is loaded["b"] and outcome.json["objects"] == []


def test_training_resumes_bit_for_bit(cli, tmp_path):
    def build():
        net = Net()
        optimizer = torch.optim.AdamW(net.parameters(), 0.05)
        return net, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])

    def train(net, optimizer, scheduler):
        losses = []
        for _ in range(4):
            tokens = torch.randint(7, (8,))
            loss = torch.nn.functional.cross_entropy(net(tokens), tokens) * (random.random() + np.random.rand())
            optimizer.zero_grad(), loss.backward(), optimizer.step(), scheduler.step()
            losses.append(loss.item())
        return losses

    first, second, names = build(), build(), ("model", "optimizer", "scheduler")
    train(*first)
    tree = {name: part.state_dict() for name, part in zip(names, first, strict=True)}
    tree["rng"] = torch.get_rng_state(), random.getstate(), np.random.get_state()
    source = saved(tmp_path / "a.pt", tree)
    wanted = train(*first)
    loaded = safe_load(there_and_back(cli, source)[0])
    assert loaded["model"]["head.weight"].data_ptr() == loaded["model"]["embed.weight"].data_ptr()
    for name, part in zip(names, second, strict=True):
        part.load_state_dict(loaded[name])
    torch.set_rng_state(loaded["rng"][0]), random.setstate(loaded["rng"][1]), np.random.set_state(loaded["rng"][2])
    assert train(*second) == wanted
    assert_same_tree(second[0].state_dict(), first[0].state_dict())


def foreign_tree():
    return {
        "model": {"a.weight": torch.ones(2)}, "args": argparse.Namespace(lr=0.1, out=pathlib.PurePosixPath("a/b")),
        "score": np.float32(0.5), "array": np.arange(3), "colour": Colour.RED, "point": Point(1, 2), "cls": Net,
        "frozen": frozenset({1}), "lists": collections.defaultdict(list, a=[1]), "queue": collections.deque([1], 4),
        "large": np.arange(200_000.0), "empty": b"",
    }  # fmt: skip


def test_objects_become_plain_data_and_are_reported(cli, tmp_path):
    end, outcome = there_and_back(cli, saved(tmp_path / "a.pt", foreign_tree()))
    plain = {
        "args": {"lr": 0.1, "out": "a/b"}, "score": 0.5, "array": torch.arange(3), "colour": "red", "point": (1, 2),
        "cls": f"{Net.__module__}.Net", "frozen": {1}, "lists": {"a": [1]}, "queue": [1],
        "large": torch.arange(200_000.0, dtype=torch.float64),
    }  # fmt: skip
    assert_same_tree(safe_load(end), {**foreign_tree(), **plain})
    assert {each["where"] for each in outcome.json["objects"]} == {*plain, "args/out"}


def test_keep_objects_writes_them_back_with_a_warning(cli, tmp_path):
    end, outcome = there_and_back(cli, saved(tmp_path / "a.pt", foreign_tree()), "--keep-objects")
    assert_same_tree(torch.load(end, weights_only=False), foreign_tree())
    assert "weights_only=False" in outcome.err


def test_a_pickled_module_and_its_optimizer_stay_joined(cli, tmp_path):
    net = Net().eval()
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.arange(3)).sum().backward(), optimizer.step()
    end, _ = there_and_back(cli, saved(tmp_path / "a.pt", {"net": net, "optimizer": optimizer}), "--keep-objects")
    loaded = torch.load(end, weights_only=False)
    assert torch.equal(loaded["net"](torch.arange(3)), net(torch.arange(3)))
    assert loaded["optimizer"].param_groups[0]["params"][0] is loaded["net"].head.weight
    assert_same_tree(loaded["optimizer"].state_dict(), optimizer.state_dict())


def test_graphcore_gets_its_config_back_as_an_object(cli, tmp_path):
    source = FIXTURES / "graphcore/run/step_8/training_state.pt"
    assert cli("convert", source, tmp_path / "state.pt", *ALL, "--keep-objects").code == 0
    assert_same_tree(torch.load(tmp_path / "state.pt", weights_only=False), torch.load(source, weights_only=False))


@pytest.mark.parametrize(
    ("roles", "parts"),
    [("model,optimizer,scheduler", 3), ("model,optimizer", 2), ("optimizer", 1), ("scheduler", 1), ("model,rng", 2)],
)
def test_include_picks_the_parts_and_keeps_the_counters(cli, tmp_path, roles, parts):
    outcome = cli("convert", FIXTURES / "torch/training.pt", tmp_path / "a.pt", "--include", roles, "--json")
    loaded, original = safe_load(tmp_path / "a.pt"), torch.load(FIXTURES / "torch/training.pt", weights_only=False)
    kept = [key for key, value in loaded.items() if isinstance(value, dict)]
    assert sorted(kept) == sorted(roles.split(",")) and len(kept) == parts
    assert loaded["global_step"] == original["global_step"]
    for key in set(kept) - {"rng"}:
        assert_same_tree(loaded[key], original[key])
    assert {"args", "scaler"} <= {each["name"] for each in outcome.json["omitted"]}


def test_ema_takes_the_models_place_in_the_tree(cli, tmp_path):
    tree = {"model": Net().state_dict(), "model_ema": Net().state_dict(), "step": 4}
    assert cli("convert", saved(tmp_path / "a.pt", tree), tmp_path / "b.pt", *ALL, "--ema").code == 0
    assert_same_tree(safe_load(tmp_path / "b.pt"), {"model": tree["model_ema"], "step": 4})


def test_one_of_several_models_with_the_rest_of_the_state(cli, tmp_path):
    tree = {"G": Net().state_dict(), "D": Net().state_dict(), "step": 4}
    source = saved(tmp_path / "a.pt", tree)
    assert cli("convert", source, tmp_path / "b.pt", *ALL, "--part", "D").code == 0
    assert_same_tree(safe_load(tmp_path / "b.pt")["D"], tree["D"])
    assert refusal(cli("convert", source, tmp_path / "c.pt", *ALL, "--rename", "^G=H", "--json"))[0] == "cannot_hold"


def rewrite(path, change):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors, metadata)
    save_file(tensors, path, metadata)


def test_a_manifest_that_no_longer_fits_is_not_believed(cli, tmp_path):
    path = tmp_path / "b.safetensors"
    cli("convert", saved(tmp_path / "a.pt", {"model": Net().state_dict()}), path, *ALL)
    rewrite(path, lambda tensors, _: tensors["head.weight"].add_(1))
    assert refusal(cli("convert", path, tmp_path / "c.pt", "--json"))[0] == "corrupt"
    rewrite(path, lambda tensors, _: tensors.pop("embed.weight"))
    assert "is ignored" in ckpttool.open(path).notes[0]
    rewrite(path, lambda _, metadata: metadata.update(ckpttool='{"version": 2}'))
    assert refusal(cli("inspect", path, "--json"))[0] == "unsupported"
    rewrite(path, lambda _, metadata: metadata.update(ckpttool='{"version": 1, "tensors": [3]}'))
    assert refusal(cli("inspect", path, "--json"))[0] == "corrupt"


@pytest.mark.slow
def test_past_4_gib_in_bounded_memory(tmp_path):
    size = (4 << 30) + 4096
    header = (
        f'{{"big":{{"dtype":"U8","shape":[{size}],"data_offsets":[0,{size}]}},'
        f'"after":{{"dtype":"U8","shape":[3],"data_offsets":[{size},{size + 3}]}}}}'
    ).encode()
    with (tmp_path / "a.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header + b"\x07")
        file.seek(size - 2, 1)
        file.write(b"\x09\x01\x02\x03")
    try:
        assert peak_memory("convert", tmp_path / "a.safetensors", tmp_path / "b.pt") < MEMORY_BOUND
        loaded = safe_load(tmp_path / "b.pt")
        assert (loaded["big"].numel(), loaded["big"][0], loaded["big"][-1]) == (size, 7, 9)
        assert loaded["after"].tolist() == [1, 2, 3]
        assert zipfile.ZipFile(tmp_path / "b.pt").testzip() is None
    finally:
        for path in tmp_path.iterdir():
            path.unlink()
