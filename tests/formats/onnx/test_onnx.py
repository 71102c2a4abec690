"""Models that the onnx package writes, against its own reader and its reference evaluator."""

import numpy as np
import pytest
from support import FIXTURES, MEMORY_BOUND, copy_of, peak_memory
from support.recorded_truth import failures
from support.run_folders import aged

import ckpttool

onnx = pytest.importorskip("onnx")
helper, numpy_helper, Proto = onnx.helper, onnx.numpy_helper, onnx.TensorProto
CHANCE = np.random.default_rng(0)


def model_of(tensors, nodes=()):
    tensors = [numpy_helper.from_array(each[1], each[0]) if isinstance(each, tuple) else each for each in tensors]
    outputs = [helper.make_empty_tensor_value_info(node.output[0]) for node in nodes]
    return helper.make_model(helper.make_graph(nodes, "net", [], outputs, tensors))


def opened(folder, model):
    onnx.save(model, folder / "model.onnx")
    return ckpttool.open(folder / "model.onnx")


@pytest.mark.parametrize("count", [0, 15, 70_001])
@pytest.mark.parametrize("kind", [*range(1, 8), *range(9, 27)], ids=Proto.DataType.Name)
def test_every_type_raw_and_in_its_typed_field(tmp_path, kind, count):
    dtype = helper.tensor_dtype_to_np_dtype(kind)
    array = CHANCE.integers(-100 if dtype.name[0] in "ifbc" and kind != 24 else 1, 100, count).astype(dtype)
    if dtype.name in ("int64", "uint64"):
        array[:1] = np.iinfo(dtype).max
    model = model_of([("raw", array), helper.make_tensor("typed", kind, [count], array)])
    for tensor, proto in zip(opened(tmp_path, model).tensors, model.graph.initializer, strict=True):
        truth = numpy_helper.to_array(proto)
        truth = truth.astype("i1") if dtype.name in ("int4", "int2") else truth
        assert (tensor.dtype, tensor.shape, tensor.read()) == (dtype.name, (count,), truth.tobytes())
        assert tensor.read(count * 2 // 3 + bool(count)) == truth[count * 2 // 3 + 1 :].tobytes()


def test_constants_and_subgraphs():
    checkpoint = ckpttool.open(FIXTURES / "onnx/constants_subgraphs.onnx")
    assert list(checkpoint.by_role()) == ["fc.weight", "fc.bias", "head.weight", "head.weight#2", "then.table"]
    assert len(checkpoint.by_role("other")) == 2


def test_what_cannot_be_read_is_listed_and_not_passed(cli, tmp_path):
    model = model_of([Proto(name="new", data_type=99, dims=[4], raw_data=b"abc")])
    values, places = (numpy_helper.from_array(np.array([1], kind), "sparse") for kind in ("f4", "i8"))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [3, 3]))
    assert [(t.name, t.shape, t.has_data) for t in opened(tmp_path, model).tensors] == [
        ("new", (4,), False),
        ("sparse", (3, 3), False),
    ]
    assert "99" in cli("inspect", tmp_path / "model.onnx").out


@pytest.mark.parametrize(
    ("kind", "scales", "settings"),
    [
        (Proto.UINT8, (), {}),
        (Proto.INT8, (4,), {"axis": 0}),
        (Proto.INT4, (6,), {}),
        (Proto.UINT4, (5,), {"axis": -1}),
        (Proto.INT4, (4, 3, 5), {"axis": 1, "block_size": 2}),
        (Proto.UINT8, (4, 6, 3), {"axis": 2, "block_size": 2}),
        (Proto.INT2, (2, 6, 5), {"axis": 0, "block_size": 2}),
        (Proto.FLOAT8E4M3FN, (6,), {}),
        (Proto.FLOAT4E2M1, (6,), {}),
    ],
)
def test_dequantize_linear(tmp_path, kind, scales, settings):
    from onnx.reference import ReferenceEvaluator

    dtype = helper.tensor_dtype_to_np_dtype(kind)
    codes, zero = (CHANCE.integers(-7, 7, shape).astype(dtype) for shape in ((4, 6, 5), scales))
    parts = [("w_quantized", codes), ("s", np.array(CHANCE.random(scales), "f4")), ("z", np.array(zero))]
    parts = parts[:2] if "float" in dtype.name else parts
    model = model_of(parts, [helper.make_node("DequantizeLinear", [name for name, _ in parts], ["y"], **settings)])
    checkpoint = opened(tmp_path, model)
    (weight,) = checkpoint.logical_tensors
    assert (weight.name, checkpoint.parameters) == ("w", 120)
    np.testing.assert_array_equal(weight.numpy(), ReferenceEvaluator(model).run(None, {})[0])


def test_integer_operators_are_grouped_by_their_names(tmp_path):
    codes, scale = CHANCE.integers(0, 255, (3, 3), "u1"), CHANCE.random(3, "f4")
    parts = [("w_quantized", codes), ("w_scale", scale), ("w_zero_point", np.full(3, 9, "u1"))]
    model = model_of(parts, [helper.make_node("MatMulInteger", ["x", "w_quantized"], ["y"])])
    np.testing.assert_array_equal(opened(tmp_path, model).logical_tensors[0].numpy(), (codes - np.float32(9)) * scale)


def test_blocks_of_mat_mul_n_bits(tmp_path):
    codes, scale = CHANCE.integers(0, 16, (3, 32), "u1"), CHANCE.random((3, 2), "f4")
    parts = [("b", (codes[:, ::2] | codes[:, 1::2] << 4).reshape(3, 2, 8)), ("s", scale.ravel())]
    node = helper.make_node("MatMulNBits", ["x", "b", "s"], ["y"], K=30, N=3, bits=4, block_size=16)
    truth = ((codes - np.float32(8)) * scale.repeat(16, axis=1))[:, :30]
    np.testing.assert_array_equal(opened(tmp_path, model_of(parts, [node])).logical_tensors[0].numpy(), truth)


@pytest.mark.parametrize(
    ("scale", "cause"), [(np.ones(4, "f4"), "quantization_mismatch"), (np.ones(3, "c8"), "unknown_quantization")]
)
def test_scales_that_do_not_fit_are_an_error(tmp_path, scale, cause):
    parts = [("w", np.ones((2, 3), "i1")), ("s", scale)]
    checkpoint = opened(tmp_path, model_of(parts, [helper.make_node("DequantizeLinear", ["w", "s"], ["y"])]))
    assert [error.cause for error in checkpoint.quantization.errors] == [cause]


def test_a_cut_at_any_byte_is_noticed(tmp_path):
    whole = model_of([("w", np.ones(3, "f4"))]).SerializeToString()
    for size in range(len(whole)):
        (tmp_path / "model.onnx").write_bytes(whole[:size])
        with pytest.raises(ckpttool.DamagedError):
            ckpttool.open(tmp_path / "model.onnx")


def test_external_data(cli, tmp_path):
    path = copy_of(FIXTURES / "onnx/external", tmp_path / "external") / "model.onnx"
    truth = [numpy_helper.to_array(each).tobytes() for each in onnx.load(path).graph.initializer]
    assert [tensor.read() for tensor in ckpttool.open(path).tensors] == truth
    assert ckpttool.open(path.parent).files == (path, path.with_name("model.onnx_data"))
    path.with_name("model.onnx_data").unlink()
    assert failures(cli, path) == {"missing_file"}


@pytest.mark.parametrize("location", ["../data", "/data", "C:\\data", "a/../../data"])
def test_data_outside_the_folder_is_refused(cli, tmp_path, location):
    tensor = Proto(
        name="w", data_type=1, dims=[1], data_location=1, external_data=[{"key": "location", "value": location}]
    )
    (tmp_path / "model.onnx").write_bytes(model_of([tensor]).SerializeToString())
    assert cli("inspect", tmp_path / "model.onnx", "--json").json["error"]["cause"] == "external_reference"


def test_prune_takes_data_files_along_unless_another_model_names_them(cli, tmp_path):
    first, change = CHANCE.normal(size=(2, 40, 40)).astype("f4")
    for step in (1, 2, 3, 4):
        model = model_of([("fc.weight", first + np.float32(step / 20) * change)])
        name = f"step_{step}.onnx"
        onnx.save(model, tmp_path / name, save_as_external_data=True, location=f"{name}.data")
    copy_of(tmp_path / "step_1.onnx", tmp_path / "deployed.onnx")
    aged(tmp_path)
    assert cli("prune", tmp_path, "--keep", 1, "--yes").code == 0
    assert not list(tmp_path.glob("step_[23]*"))
    assert failures(cli, tmp_path / "deployed.onnx") == failures(cli, tmp_path / "step_4.onnx") == set()


@pytest.mark.parametrize("export", ["onnx/constants_subgraphs.onnx", "numpy/weights.npz"])
def test_exports_beside_checkpoints_are_left_alone(cli, tmp_path, export):
    run, final, ending = copy_of(FIXTURES / "torch/epochs", tmp_path / "run"), tmp_path / "final", export.split(".")[1]
    final.mkdir()
    for path in (run / "epoch_1", run / "epoch_2", run / "epoch_3", final / "model"):
        copy_of(FIXTURES / export, path.with_suffix(f".{ending}"))
    assert ckpttool.open(copy_of(run / "epoch_1.pt", final / "model.pt").parent).format == "torch"
    aged(run)
    assert cli("prune", run, "--keep", 1, "--yes").code == 0
    assert ((run / "epoch_2.pt").exists(), len(list(run.glob(f"epoch_*.{ending}")))) == (False, 3)


@pytest.mark.slow
def test_inline_weights_stay_in_the_file(tmp_path):
    onnx.save(model_of([("w", np.ones((8192, 8192), "f4"))]), tmp_path / "model.onnx")
    assert peak_memory("validate", tmp_path / "model.onnx") < MEMORY_BOUND
