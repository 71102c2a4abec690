"""Each scheme's values, against those that its own library gave."""

import json
import pickle

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import copy_of
from support.weights import (
    assert_has,
    cases,
    edit_json,
    expected,
    path_of,
    read_in_pieces,
    truth,
    use_tiny_tiles,
    values,
)

import ckpttool
from ckpttool import Transform

every_case = pytest.mark.parametrize("case", cases("quantized"))


@every_case
def test_values_and_count(case):
    path = path_of("quantized", case)
    assert_has(values(path), truth("quantized", case))
    assert (
        ckpttool.open(path).parameters == ckpttool.inspect(path).parameters == expected("quantized", case)["parameters"]
    )
    assert ckpttool.validate(path, strict=False).failures == ()


@every_case
def test_any_range_of_a_pickled_weight_reads_the_same(case, monkeypatch):
    use_tiny_tiles(monkeypatch)
    wanted = truth("quantized", case)
    weights = [t for t in ckpttool.open(path_of("quantized", case)).logical_tensors if t.name in wanted]
    assert_has({t.name: read_in_pieces(pickle.loads(pickle.dumps(t))) for t in weights}, wanted)


@every_case
def test_a_cast_leaves_the_parts_alone_and_says_so(case, tmp_path):
    path = path_of("quantized", case)
    result = ckpttool.convert(path, tmp_path / "cast", to="hf", transform=Transform(dtype="float8_e4m3fn"))
    assert "quantized_not_cast" in [note.code for note in result.notes]
    assert_has(values(result.path), truth("quantized", case))


def packed(numbers, bits):
    """Rows of numbers as int32 words, lowest bits first."""
    stream = (numbers[..., None] >> np.arange(bits) & 1).astype(np.uint8).reshape(len(numbers), -1)
    return np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little")).view("<i4")


def folder(path, tensors, **settings):
    path.mkdir()
    save_file({name: np.ascontiguousarray(each) for name, each in tensors.items()}, path / "model.safetensors")
    (path / "config.json").write_text(json.dumps({"model_type": "toy", "quantization_config": settings}))
    return path


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
def test_gptq_of_every_width_with_a_module_of_its_own_settings(bits, version, tmp_path, monkeypatch):
    use_tiny_tiles(monkeypatch)
    random = np.random.default_rng(0)
    codes, zeros = random.integers(0, 2**bits, (96, 64)), random.integers(1, 2**bits, (4, 96))
    scales, groups = random.random((4, 96)).astype("f2"), random.permutation(64).astype("i4") // 16
    parts = {
        "fc.qweight": packed(codes, bits).T,
        "fc.qzeros": packed(zeros - (version == "gptq"), bits),
        "fc.scales": scales,
        "fc.g_idx": groups,
    }
    dynamic = {"-:other": {}, "+:f.": {"bits": bits, "group_size": 16}}
    path = folder(tmp_path / "a", parts, quant_method="gptq", bits=4, group_size=128, format=version, dynamic=dynamic)
    assert_has(values(path), {"fc.weight": (codes - zeros[groups].T) * scales[groups].T.astype("f8")})


def test_a_conv1d_layer_is_turned_back(tmp_path, monkeypatch):
    use_tiny_tiles(monkeypatch)
    codes = np.random.default_rng(0).integers(-127, 128, (40, 40), np.int8)
    parts = {"h.0.attn.c_proj.weight": codes, "h.0.attn.c_proj.SCB": np.full(40, 127, "f4")}
    path = folder(tmp_path / "a", parts, quant_method="bitsandbytes")
    edit_json(path / "config.json", model_type="gpt2")
    assert_has(values(path), {"h.0.attn.c_proj.weight": codes.T})


@pytest.mark.parametrize(("name", "scale"), [("e.weight", "e.scale"), ("e.up_proj", "e.up_proj_scale_inv")])
def test_stacked_experts_in_short_blocks_with_exponents_for_scales(name, scale, tmp_path, monkeypatch):
    import torch
    from safetensors.torch import save_file as save_torch

    use_tiny_tiles(monkeypatch)
    path = folder(tmp_path / "a", {}, quant_method="fp8", weight_block_size=[4, 8])
    codes, exponents = torch.randn(3, 10, 20).to(torch.float8_e4m3fn), torch.randint(120, 130, (3, 3, 3))
    save_torch({name: codes, scale: exponents.to(torch.uint8)}, path / "model.safetensors")
    scales = (2.0 ** (exponents - 127)).repeat_interleave(4, 1).repeat_interleave(8, 2)[:, :10, :20]
    assert_has(values(path), {name: (codes.float() * scales).numpy()})


@pytest.mark.parametrize(
    ("case", "changes", "named"),
    [
        ("gptq_4bit", {"quant_method": "hqq"}, "hqq"),
        ("gptq_4bit", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq_4bit", {"pack_dtype": "int16"}, "int16"),
        ("awq_gemm", {"version": "gemv"}, "gemv"),
        ("ct_int4", {"transform_config": {"a": 1}}, "transform_config"),
        ("ct_int4", {"sparsity_config": {"format": "sparse-bitmask"}}, "sparsity_config"),
        ("mlx_4bit", {"mode": "mxfp8"}, "mxfp8"),
    ],
)
def test_an_unknown_scheme_is_refused_by_name(case, changes, named, tmp_path, cli):
    known = path_of("quantized", case)
    path = copy_of(known, tmp_path / "a")
    edit_json(path / "config.json", "quantization_config", **changes)
    out, plain = tmp_path / "out.safetensors", known.parents[1] / "gptq_4bit" / "original"
    for command in (
        ("convert", path, out, "--dequantize"),
        ("convert", path, out, "--dtype", "bfloat16"),
        ("average", path, path, "-o", out),
        ("diff", plain, path),
    ):
        error = cli(*command, "--json").json["error"]
        assert error["cause"] == "unknown_quantization" and named in error["message"]
    assert named in cli("inspect", path).out
    assert (cli("validate", path).code, cli("validate", path, "--strict").code) == (0, 1)
    assert cli("convert", path, tmp_path / "copy", "--to", "hf").code == cli("diff", path, tmp_path / "copy").code == 0


def test_a_weights_file_takes_the_settings_beside_it_and_is_not_guessed_at_without(tmp_path, cli):
    file = path_of("quantized", "gptq_8bit") / "model.safetensors"
    assert_has(values(file), truth("quantized", "gptq_8bit"))
    alone = copy_of(file, tmp_path / "model.safetensors")
    assert (
        cli("convert", alone, tmp_path / "b.pt", "--dequantize", "--json").json["error"]["cause"]
        == "unknown_quantization"
    )


@pytest.mark.parametrize("case", ["bnb_nf4_double", "bnb_int8", "fp8_tensor", "mxfp4_gpt_oss"])
def test_schemes_that_describe_themselves_need_no_config(case, tmp_path):
    alone = ckpttool.convert(path_of("quantized", case), tmp_path / "weights.pt")
    assert_has(values(alone.path), truth("quantized", case))


def test_a_norm_with_a_scale_and_a_script_s_own_setting_are_no_quantization(tmp_path):
    import torch

    model = {"norm.scale": torch.ones(2), "norm.weight": torch.ones(2, 2), "fc.weight_scale": torch.ones(1)}
    torch.save({"model": model, "config": {"quantization": {"bits": 8}}}, tmp_path / "a.pt")
    assert not ckpttool.open(tmp_path / "a.pt").quantization
