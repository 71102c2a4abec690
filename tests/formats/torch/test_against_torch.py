"""torch.load is the referee for everything that torch.save writes."""

import io
import itertools
import math
import pickle
import warnings
import zipfile
from collections import OrderedDict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import FIXTURES, raw_bytes

import ckpttool
from ckpttool.containers.torch import weights_only
from ckpttool.model.dtypes import BY_NAME
from ckpttool.model.numbers import decode
from ckpttool.model.ties import tied_groups
from ckpttool.model.tree import resolve
from ckpttool.sources import sparse, strided
from ckpttool.sources.quantized import dequantized

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning", "ignore::FutureWarning")

CLASSIC = ["float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "complex64"]
NEWER = ["complex128", "uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "complex32"]


def deflate(path):
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in reversed(old.namelist()):
            new.writestr(name, old.read(name))


def save(value, path, form="zip", protocol=2):
    if form == "pickle":
        path.write_bytes(pickle.dumps(value, protocol))
    else:
        torch.save(value, path, pickle_protocol=protocol, _use_new_zipfile_serialization=form != "legacy")
    if form == "deflated":
        deflate(path)
    return ckpttool.open(path)


@st.composite
def views(draw, dtypes=CLASSIC):
    dtype = getattr(torch, draw(st.sampled_from(dtypes)))
    shape = draw(st.lists(st.integers(0, 5), max_size=4))
    strides = [draw(st.sampled_from([0, 1, 2, 3, 5, 7, 25, 300])) for _ in shape]
    offset = draw(st.integers(0, 9))
    count = offset + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True)) + 1
    generator = torch.Generator().manual_seed(count)
    storage = torch.randint(0, 256, (count * dtype.itemsize,), dtype=torch.uint8, generator=generator)
    return storage.view(dtype).as_strided(shape, strides, offset)


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
keys = st.text(max_size=5) | st.integers() | st.tuples(st.integers(), st.text(max_size=2))
trees = st.recursive(
    views() | scalars | st.sets(st.integers(), max_size=3),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.lists(inner, max_size=4).map(tuple)
        | st.dictionaries(keys, inner, max_size=4)
        | st.dictionaries(keys, inner, max_size=4).map(OrderedDict)
    ),
    max_leaves=12,
)


def assert_same(ours, theirs):
    """Gives the number of tensors compared."""
    ours = resolve(ours)
    if isinstance(theirs, torch.Tensor):
        assert (f"torch.{ours.dtype}", ours.shape) == (str(theirs.dtype), tuple(theirs.shape))
        assert ours.read() == raw_bytes(theirs)
        return 1
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs)
        return sum(assert_same(ours[key], value) for key, value in theirs.items())
    assert type(ours) is type(theirs)
    if isinstance(theirs, (list, tuple)):
        return sum(assert_same(a, b) for a, b in zip(ours, theirs, strict=True))
    assert ours == theirs
    return 0


@given(trees, st.sampled_from(["zip", "deflated", "legacy", "pickle"]), st.integers(2, 5))
def test_generated_trees(tmp_path, tree, form, protocol):
    path = tmp_path / "tree.pt"
    checkpoint = save([tree], path, form, protocol)
    loaded = pickle.loads(path.read_bytes()) if form == "pickle" else torch.load(path, weights_only=False)
    assert assert_same(checkpoint.state, loaded) == len(checkpoint.tensors)
    assert len({(tensor.role, tensor.name) for tensor in checkpoint.tensors}) == len(checkpoint.tensors)


@given(views(CLASSIC + NEWER), st.sampled_from(["zip", "deflated"]), st.data())
def test_any_range_of_any_view_through_a_tiny_window(tmp_path, monkeypatch, view, form, data):
    monkeypatch.setattr(strided, "_WINDOW_BYTES", data.draw(st.sampled_from([16, 64, 4096])))
    monkeypatch.setattr(strided, "_SKIPPABLE_GAP_BYTES", data.draw(st.sampled_from([0, 8, 4096])))
    (tensor,) = save({"w": view}, tmp_path / "view.pt", form).tensors
    start = data.draw(st.integers(0, view.numel()))
    stop = data.draw(st.integers(start, view.numel()))
    size = view.element_size()
    assert pickle.loads(pickle.dumps(tensor)).read(start, stop) == raw_bytes(view)[start * size : stop * size]


def test_every_dtype_that_torch_has_is_known():
    names = {str(value).removeprefix("torch.") for value in vars(torch).values() if isinstance(value, torch.dtype)}
    assert {name: BY_NAME[name].itemsize for name in names} == {name: getattr(torch, name).itemsize for name in names}


@pytest.mark.parametrize("name", [name for name, dtype in BY_NAME.items() if dtype.category == "float"][2:])
def test_every_bit_pattern_decodes_as_in_torch(name):
    dtype = getattr(torch, name)
    raw = np.arange(256**dtype.itemsize, dtype=f"<u{dtype.itemsize}").tobytes()
    expected = torch.frombuffer(bytearray(raw), dtype=dtype).float().numpy()
    np.testing.assert_array_equal(decode(raw, BY_NAME[name]).astype(np.float32), expected)


def test_conjugate_and_negative_flags(tmp_path):
    z = torch.randn(3, 4, dtype=torch.complex64)
    state = {"z": z, "conj": z.conj().T, "neg": z.conj().imag.clone()._neg_view(), "both": z.conj()._neg_view()}
    checkpoint = save(state, tmp_path / "flags.pt")
    assert_same(checkpoint.state, state)
    assert tied_groups(checkpoint.tensors) == []


@pytest.mark.parametrize("form", ["zip", "legacy"])
def test_only_the_same_memory_is_tied(tmp_path, form):
    w = torch.ones(4, 4)
    state = {"a.weight": w, "b.weight": w.view(4, 4), "equal.weight": w.clone(), "t.weight": w.T, "row.weight": w[0]}
    checkpoint = save(state, tmp_path / "tied.pt", form)
    assert [[tensor.name for tensor in group] for group in tied_groups(checkpoint.tensors)] == [
        ["a.weight", "b.weight"]
    ]
    assert checkpoint.parameters == 16 * 3 + 4


def sparse_tensors():
    generator = torch.Generator().manual_seed(0)
    dense = torch.randn(6, 8, generator=generator) * (torch.rand(6, 8, generator=generator) > 0.6)
    batched, hybrid = torch.stack([dense, dense * 2]), torch.stack([dense, dense * 2], dim=-1)
    repeats = torch.tensor([[3, 0, 3, 3]])
    return {
        "coo": dense.to_sparse(),
        "hybrid coo": hybrid.to_sparse(2),
        "empty": torch.zeros(3, 3).to_sparse(),
        "repeats": torch.sparse_coo_tensor(repeats, torch.tensor([1.0, 2, 3, 4]), (5,)),
        "bfloat16 repeats": torch.sparse_coo_tensor(repeats, torch.tensor([1.5, 2, 3, 4]).bfloat16(), (5,)),
        "bfloat16": dense.bfloat16().to_sparse(),
        "csr": dense.to_sparse_csr(),
        "csc": dense.to_sparse_csc(),
        "bsr": dense.to_sparse_bsr((2, 4)),
        "bsc": dense.to_sparse_bsc((3, 2)),
        "batched csr": batched.to_sparse_csr(),
        "hybrid csc": hybrid.to_sparse_csc(dense_dim=1),
    }


@pytest.mark.parametrize("name", sparse_tensors())
def test_sparse_tensors_read_as_to_dense(tmp_path, monkeypatch, name):
    monkeypatch.setattr(sparse, "_BLOCK", 5)
    original = sparse_tensors()[name]
    (tensor,) = save({"w": original}, tmp_path / "sparse.pt").tensors
    assert f"torch.{tensor.layout}" == str(original.layout)
    pieces = [tensor.read(start, min(start + 7, tensor.numel)) for start in range(0, tensor.numel, 7)]
    np.testing.assert_array_equal(decode(b"".join(pieces), tensor.dtype), original.to_dense().float().flatten())


def test_quantized_tensors_give_their_integers_and_their_values(tmp_path):
    values = torch.randn(4, 5, 3, generator=torch.Generator().manual_seed(0))
    scales, zeros = torch.rand(5, dtype=torch.float64) / 10 + 0.01, torch.arange(5)
    state = {
        "qint8": torch.quantize_per_tensor(values, 0.037, -3, torch.qint8),
        "quint8": torch.quantize_per_tensor(values, 0.011, 100, torch.quint8).transpose(0, 2),
        "qint32": torch.quantize_per_tensor(values, 1e-4, 7, torch.qint32),
        "channel": torch.quantize_per_channel(values, scales, zeros, 1, torch.qint8),
        "float zero points": torch.quantize_per_channel(values, scales.float(), zeros.float() / 3, 1, torch.quint8),
        "4 bits": torch.quantize_per_tensor(values, 0.3, 8, torch.quint4x2),
        "2 bits": torch.quantize_per_tensor(values, 0.9, 2, torch.quint2x4),
    }
    for name, tensor in save(state, tmp_path / "q.pt").by_role().items():
        if "bits" not in name:
            assert tensor.read() == raw_bytes(state[name].int_repr())
        assert dequantized(tensor).read(7, 50) == raw_bytes(state[name].dequantize())[28:200], name


@pytest.mark.parametrize("protocol", range(6))
def test_numpy_arrays_and_scalars(tmp_path, protocol):
    base = np.arange(24_000, dtype=np.float32).reshape(20, 30, 40)
    arrays = {
        "c": base,
        "fortran": np.asfortranarray(base),
        "permuted": base.transpose(1, 0, 2),
        "big": base.astype(">f8")[0],
        "complex": (base[0] * 1j).astype(">c8"),
        "flags": base[0] > 9,
        "none": np.zeros((0, 3), np.uint16),
    }
    state = {"model": arrays, "step": np.int64(7), "val_loss": np.float32(0.25), "words": np.array(["a"])}
    checkpoint = save(state, tmp_path / "arrays.pkl", "pickle", protocol)
    assert (checkpoint.step, checkpoint.metrics) == (7, {"val_loss": 0.25})
    for name, array in arrays.items():
        tensor = checkpoint.by_role()[name]
        assert (tensor.shape, tensor.read()) == (array.shape, array.astype(array.dtype.newbyteorder("<")).tobytes())


def test_a_python_2_pickle_has_text_keys_and_raw_data(tmp_path):
    dtype = b"cnumpy\ndtype\nU\x02f4K\x00K\x01\x87R(K\x03U\x01<NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
    data = np.array([1.0, -2.5], "<f4").tobytes()
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01K\x02\x85"
    path = tmp_path / "old.pkl"
    path.write_bytes(b"\x80\x02}U\x09fc.weight" + array + dtype + b"\x89U\x08" + data + b"tbs.")
    expected = pickle.loads(path.read_bytes(), encoding="latin1")
    assert ckpttool.open(path).by_role()["fc.weight"].read() == expected["fc.weight"].tobytes()


def test_big_endian_storages_are_swapped(tmp_path):
    state = {"f": torch.randn(3, 2).T, "c": torch.randn(3, dtype=torch.complex64), "h": torch.randn(3).bfloat16()}
    buffer, path = io.BytesIO(), tmp_path / "big.pt"
    torch.save(state, buffer)
    with zipfile.ZipFile(buffer) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            data = old.read(name)
            if "/data/" in name:
                data = np.frombuffer(data, "u2" if name.endswith("2") else "u4").byteswap().tobytes()
            new.writestr(name, b"big" if name.endswith("byteorder") else data)
    assert_same(ckpttool.open(path).state, torch.load(path))


def test_zip64_fields(tmp_path, monkeypatch):
    state, path = {"w": torch.randn(40)}, tmp_path / "wide.pt"
    torch.save(state, path)
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 8)
    deflate(path)
    assert_same(ckpttool.open(path).state, state)


@pytest.mark.parametrize("form", ["zip", "legacy"])
def test_a_whole_module_has_the_names_of_its_state_dict(tmp_path, form):
    embed, norm, head = torch.nn.Embedding(5, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 5, bias=False)
    head.weight = embed.weight
    net = torch.nn.Sequential(embed, torch.nn.Sequential(norm, head), norm)
    net.register_buffer("cache", torch.ones(2), persistent=False)
    net.loose = torch.zeros(4)
    checkpoint = save(net, tmp_path / "module.pt", form)
    assert_same(checkpoint.by_role(), net.state_dict())
    assert sorted(checkpoint.by_role("other")) == ["_buffers/cache", "loose"]


def test_torchscript_weights():
    path = FIXTURES / "torch/scripted.pt"
    assert_same(ckpttool.open(path).by_role(), torch.jit.load(path).state_dict())


def test_meta_lazy_and_nested_tensors(tmp_path):
    parts = [torch.randn(2, 3), torch.randn(4, 3)]
    state = {"fc.weight": torch.empty(2, 3, device="meta"), "ragged": torch.nested.nested_tensor(parts)}
    checkpoint = save(state, tmp_path / "odd.pt")
    meta = checkpoint.by_role()["fc.weight"]
    assert (meta.layout, meta.shape, meta.has_data) == ("meta", (2, 3), False)
    with pytest.raises(ckpttool.CheckpointError, match="no values"):
        meta.read()
    assert [tensor.read() for tensor in checkpoint.by_role("other").values()] == list(map(raw_bytes, parts))
    lazy = save({"model": torch.nn.LazyLinear(3).state_dict()}, tmp_path / "lazy.pt")
    assert [tensor.has_data for tensor in lazy.tensors] == [False, False]


def test_files_without_checksums_say_so(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        assert "without checksums" in save({"w": torch.ones(3)}, tmp_path / "none.pt").notes[0]
    finally:
        torch.serialization.set_crc32_options(True)
    with torch.serialization.skip_data():
        torch.save({"w": torch.ones(3)}, tmp_path / "holes.pt")
    assert "never have been written" in ckpttool.open(tmp_path / "holes.pt").notes[0]


def test_the_weights_only_table_is_torchs():
    from torch._weights_only_unpickler import _get_allowed_globals

    assert set(_get_allowed_globals()) == weights_only.ALLOWED_NAMES


@pytest.mark.parametrize(
    ("extra", "protocol"),
    list(
        itertools.product([1, {1}, frozenset(), b"", b"x", np.float32(1), torch.Size([1]), 2**4000, math.inf], [2, 4])
    ),
    ids=lambda value: type(value).__name__,
)
def test_weights_only_is_predicted(tmp_path, extra, protocol):
    path = tmp_path / "extra.pt"
    (use,) = save({"w": torch.ones(1), "extra": extra}, path, protocol=protocol).pickles
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            loads = bool(torch.load(path, weights_only=True))
    except pickle.UnpicklingError:
        loads = False
    assert use.loads_weights_only == loads


@pytest.mark.parametrize("protocol", [2, 4])
def test_values_that_are_used_again_after_thousands_of_others(tmp_path, protocol):
    first = {f"t{index}": torch.full((1,), index) for index in range(600)}
    state = {"first": first, "again": [first[f"t{index}"] for index in range(0, 600, 7)]}
    assert assert_same(save(state, tmp_path / "many.pt", protocol=protocol).state, state) == 686
