"""Stores that TensorStore writes with settings that Orbax's small checkpoints never reach."""

import json

import numpy as np
import pytest
from support import MEMORY_BOUND, peak_memory

import ckpttool
from ckpttool.containers.cursor import Budget
from ckpttool.containers.orbax.ocdbt import OcdbtStore

ts = pytest.importorskip("tensorstore")
ZSTD = {"id": "zstd", "level": 1}


def save(folder, array, driver="zarr", **metadata):
    """A tree with the one array `params.w`."""
    store = {"driver": "ocdbt", "base": f"file://{folder.as_posix()}", "path": "params.w"}
    spec = {"driver": driver, "kvstore": store, "metadata": metadata}
    ts.open(spec, create=True, dtype=array.dtype, shape=array.shape, fill_value=0).result().write(array).result()
    keys = [{"key": "params", "key_type": 2}, {"key": "w", "key_type": 2}]
    leaf = {"key_metadata": keys, "value_metadata": {"value_type": "jax.Array", "skip_deserialize": False}}
    (folder / "_METADATA").write_text(json.dumps({"tree_metadata": {"w": leaf}}))
    return ckpttool.open(folder).by_role()["w"]


@pytest.mark.parametrize("compression", [None, {"id": "zstd"}])
def test_a_tree_of_several_levels_and_versions(tmp_path, compression):
    config = {"max_decoded_node_bytes": 200, "max_inline_value_bytes": 20, "compression": compression}
    store = ts.KvStore.open({"driver": "ocdbt", "base": f"file://{tmp_path.as_posix()}", "config": config}).result()
    chance = np.random.default_rng(0)
    for version in range(20):
        with ts.Transaction() as transaction:
            for number in chance.integers(400, size=15):
                store.with_transaction(transaction)[f"params.layer{number % 7}/{number}"] = chance.bytes(version * 2)
    assert ts.ocdbt.dump(store.base).result()["versions"][-1]["root_height"] > 1
    ours = OcdbtStore(tmp_path, Budget(tmp_path, 1 << 30))
    assert {key: ours.get(key).read() for key in ours.keys()} == {  # noqa: SIM118
        key.decode(): store[key] for key in store.list().result()
    }


def version_3(chunk, inner=None, endian="little"):
    codecs = [{"name": "bytes", "configuration": {"endian": endian}}, {"name": "zstd"}]
    if inner:
        codecs = [{"name": "sharding_indexed", "configuration": {"chunk_shape": inner, "codecs": codecs}}]
    return {
        "driver": "zarr3",
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk}},
        "codecs": codecs,
    }


@pytest.mark.parametrize(
    "settings",
    [
        {"chunks": [4, 3, 2], "compressor": ZSTD},
        {"chunks": [9, 2, 5], "compressor": None, "dimension_separator": "/"},
        {"chunks": [5, 5, 5], "compressor": ZSTD, "order": "F"},
        version_3([4, 4, 4], endian="big"),
        version_3([6, 4, 6], [2, 2, 3]),
    ],
)
def test_chunks_that_overhang_or_hold_only_zeros(tmp_path, settings):
    array = np.random.default_rng(0).normal(size=(9, 7, 5)).astype("f4")
    array[:6, :5] = 0
    tensor = save(tmp_path, array, **settings)
    assert tensor.read() == array.tobytes()
    assert tensor.read(200, 300) + tensor.read(3, 9) == array.ravel()[np.r_[200:300, 3:9]].tobytes()


def test_four_bit_integers_read_as_their_numbers(tmp_path):
    numbers = np.arange(-8, 8, dtype="i1")
    tensor = save(tmp_path, numbers.astype(ts.int4.numpy_dtype), compressor=ZSTD)
    assert (tensor.dtype, tensor.read()) == ("int4", numbers.tobytes())


def test_another_compressor_is_named(tmp_path):
    with pytest.raises(ckpttool.UnreadableError, match="blosc"):
        save(tmp_path, np.ones(4), compressor={"id": "blosc"})


@pytest.mark.parametrize("shape", [[3], [5]])
@pytest.mark.parametrize("dtype", ["<f4", "<i4"])
def test_a_frame_of_another_size_than_its_chunk_is_damage(cli, tmp_path, shape, dtype):
    save(tmp_path, np.ones(4, dtype), compressor=ZSTD)
    store = ts.KvStore.open({"driver": "ocdbt", "base": f"file://{tmp_path.as_posix()}"}).result()
    store["params.w/.zarray"] = json.dumps({**json.loads(store["params.w/.zarray"]), "shape": shape, "chunks": shape})
    outcome = cli("validate", tmp_path)
    assert (outcome.code, "decodes to" in outcome.out) == (1, True)


@pytest.mark.slow
@pytest.mark.parametrize("columns", [8192, 128])
def test_a_large_array_streams(tmp_path, columns):
    array = np.random.default_rng(0).integers(0, 1 << 30, (8192, 8192), "u4").view("f4")
    save(tmp_path / "tree", array, chunks=[8192, columns], compressor=ZSTD)
    assert peak_memory("convert", tmp_path / "tree", tmp_path / "out.npz") < MEMORY_BOUND
    assert np.array_equal(np.load(tmp_path / "out.npz")["w"], array)
