"""What each command says of quantized weights."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import FIXTURES, copy_of
from support.weights import assert_has, check_named, edit_json, edit_tensors, path_of, truth, values

import ckpttool

GPTQ, ORIGINAL = path_of("quantized", "gptq_4bit"), FIXTURES / "quantized" / "gptq_4bit" / "original"
DOWN = "model.layers.0.mlp.down_proj"


def test_inspect_shows_the_scheme_and_keeps_the_stored_tensors(cli):
    screen = cli("inspect", GPTQ).out
    assert (
        "7 weights in GPTQ 4-bit: 5.35 bits a weight" in screen
        and "lm_head.weight, model.embed_tokens.weight" in screen
    )
    found = cli("inspect", GPTQ, "--stats", "--json").json
    assert found["quantization"]["schemes"] == {"GPTQ 4-bit": 18432}
    stats = {row["name"]: row["stats"] for row in found["tensors"]}
    assert stats.keys() == load_file(GPTQ / "model.safetensors").keys()
    assert stats[f"{DOWN}.qweight"]["std"] == pytest.approx(truth("quantized", "gptq_4bit")[f"{DOWN}.weight"].std())
    assert stats[f"{DOWN}.scales"] is None


def test_a_glob_of_inspect_may_name_the_weight_or_a_part(cli):
    by_weight = cli("inspect", GPTQ, "--select", f"{DOWN}.weight", "--json").json
    assert (len(by_weight["tensors"]), by_weight["parameters"]) == (4, 2048)
    assert len(cli("inspect", GPTQ, "--select", "*.g_idx", "--json").json["tensors"]) == 7
    assert cli("inspect", GPTQ, "--select", "nothing").code == 2


@pytest.mark.parametrize("flag", ["--dequantize", "--densify"])
@pytest.mark.parametrize("case", ["gptq_8bit", "fp8_tensor", "mlx_4bit"])
def test_a_dequantized_folder_is_plain_and_in_the_config_s_dtype(case, flag, tmp_path, cli):
    source, out = path_of("quantized", case), tmp_path / "plain"
    assert cli("convert", source, out, "--to", "hf", flag, "--verify").code == 0
    config, tensors = json.loads((out / "config.json").read_text()), load_file(out / "model.safetensors")
    assert not {"quantization_config", "quantization"} & config.keys() and not (out / "quantize_config.json").exists()
    assert all(name.endswith(".weight") for name in tensors)
    for name, wanted in truth("quantized", case).items():
        assert torch.equal(tensors[name], torch.from_numpy(wanted).to(getattr(torch, config["dtype"])))
    assert cli("diff", source, out, "--allow", "cast").code == 0


def test_the_whole_state_is_dequantized_in_place_in_its_tree(tmp_path, cli):
    torch.save(
        {"model": load_file(path_of("quantized", "bnb_fp4") / "model.safetensors"), "step": 3}, tmp_path / "a.pt"
    )
    assert cli("convert", tmp_path / "a.pt", tmp_path / "b.pt", "--include", "all", "--dequantize").code == 0
    state = torch.load(tmp_path / "b.pt")
    assert state["step"] == 3 and all(name.endswith(".weight") for name in state["model"])
    assert_has({name: each.numpy() for name, each in state["model"].items()}, truth("quantized", "bnb_fp4"))
    assert cli("convert", GPTQ, tmp_path / "c.pt", "--include", "all", "--dequantize").code == 0
    assert torch.load(tmp_path / "c.pt")["model"].keys() == load_file(ORIGINAL / "model.safetensors").keys()


def test_quantized_weights_keep_their_settings_under_another_config(tmp_path, cli):
    assert cli("convert", GPTQ, tmp_path / "a", "--to", "hf", "--config", ORIGINAL).code == 0
    assert_has(values(tmp_path / "a"), truth("quantized", "gptq_4bit"))


def test_nothing_spoils_the_source_or_its_parts(tmp_path, cli):
    source = copy_of(GPTQ, tmp_path / "a")
    refused = cli("convert", source, source, "--to", "hf", "--dequantize", "--force", "--json")
    assert refused.json["error"]["cause"] == "would_lose_source"
    transposed = cli("convert", source, tmp_path / "b.pt", "--transpose", "*.qweight", "--json")
    assert transposed.json["error"]["cause"] == "cannot_transpose"


def test_diff_gives_the_scheme_the_error_and_the_worst_layer(cli):
    original, quantized = values(ORIGINAL), values(GPTQ)
    gaps = {name: np.linalg.norm(each.astype("f8") - quantized[name]) for name, each in original.items()}
    errors = {name: gap / np.linalg.norm(original[name].astype("f8")) for name, gap in gaps.items()}
    worst, result = max(errors, key=errors.get), ckpttool.diff(ORIGINAL, GPTQ)
    assert {row.name: row.rel_l2 for row in result.tensors} == pytest.approx(errors, rel=1e-4)
    assert result.summary == f"B is GPTQ 4-bit: 11% error over 7 quantized weights, at worst 11% in {worst}"
    gate = "diff", ORIGINAL, GPTQ, "--json", "--max-rel-l2"
    assert cli(*gate, errors[worst] * 1.01).json["verdict"] == cli(*gate, 1, "--quick").json["verdict"] == "close"
    failed = cli(*gate, errors[worst] * 0.999)
    assert (failed.code, [row["name"] for row in failed.json["tensors"] if row["status"] == "changed"]) == (1, [worst])
    assert cli(*gate, -1).code == 2


@pytest.mark.parametrize("other", [torch.tensor([100.0, float("nan")]), torch.tensor([100, 101])])
def test_a_distance_never_excuses_a_nan_or_an_integer(other, tmp_path):
    save_file({"w": torch.tensor([100, 100]).to(other.dtype)}, tmp_path / "a.safetensors")
    save_file({"w": other}, tmp_path / "b.safetensors")
    assert not ckpttool.diff(tmp_path / "a.safetensors", tmp_path / "b.safetensors", max_rel_l2=0.5).ok


def test_two_quantized_models_can_differ_in_their_activations_alone(tmp_path):
    source = path_of("quantized", "fp8_tensor")
    changed = copy_of(source, tmp_path / "a")
    edit_tensors(changed / "model.safetensors", lambda tensors: tensors[f"{DOWN}.activation_scale"].add_(1))
    assert [row.name for row in ckpttool.diff(source, changed).tensors if row.changed] == [f"{DOWN}.activation_scale"]


@pytest.mark.slow
def test_report_maps_the_error(tmp_path):
    page = ckpttool.report(ORIGINAL, GPTQ, destination=tmp_path / "a.html", max_rel_l2=0.2)
    text = (tmp_path / "a.html").read_text()
    assert "close: B is GPTQ 4-bit" in page.summary and "Where it changed" in text and "qweight" not in text


def cut(name):
    return lambda tensors: tensors.update({name: tensors[name][:, :-1]})


@pytest.mark.parametrize(
    ("case", "edit", "cause"),
    [
        ("gptq_4bit", lambda tensors: tensors.pop(f"{DOWN}.scales"), "missing_part"),
        ("gptq_4bit", lambda tensors: tensors.pop(f"{DOWN}.qweight"), "missing_part"),
        ("gptq_4bit", cut(f"{DOWN}.qzeros"), "quantization_mismatch"),
        ("gptq_4bit", lambda tensors: tensors[f"{DOWN}.g_idx"].fill_(7), "quantization_mismatch"),
        ("gptq_4bit", lambda tensors: tensors[f"{DOWN}.scales"].fill_(float("nan")), "nonfinite"),
        ("gptq_4bit", {"checkpoint_format": "gptq_v2"}, "config_mismatch"),
        ("gptq_4bit", {"bits": 8}, "quantization_mismatch"),
        ("gptq_4bit", {"group_size": "all"}, "config_mismatch"),
        ("gptq_4bit", {"dynamic": {"(": {}}}, "config_mismatch"),
        ("gptq_4bit", {"quant_method": "awq"}, "quantization_mismatch"),
        ("gptq_4bit", {"quant_method": "fp8"}, "config_mismatch"),
        ("fp8_tensor", lambda tensors: tensors.pop(f"{DOWN}.weight_scale_inv"), "missing_part"),
        ("fp8_block", {"weight_block_size": [64, 64]}, "quantization_mismatch"),
        ("ct_nvfp4", lambda tensors: tensors[f"{DOWN}.weight_global_scale"].fill_(float("inf")), "nonfinite"),
        ("ct_int4_asymmetric", lambda tensors: tensors.pop(f"{DOWN}.weight_zero_point"), "missing_part"),
        ("ct_int4", {"config_groups": [1]}, "corrupt"),
        ("bnb_fp4", {"bnb_4bit_quant_type": "nf4"}, "config_mismatch"),
        (
            "bnb_fp4",
            lambda tensors: tensors[f"{DOWN}.weight.quant_state.bitsandbytes__fp4"].zero_(),
            "quantization_mismatch",
        ),
        ("mxfp4_gpt_oss", lambda t: t["model.layers.0.mlp.experts.down_proj_scales"].fill_(255), "nonfinite"),
    ],
)
def test_validate_finds_parts_that_do_not_fit(case, edit, cause, tmp_path):
    path = copy_of(path_of("quantized", case), tmp_path / "a")
    if callable(edit):
        edit_tensors(path / "model.safetensors", edit)
    else:
        edit_json(path / "config.json", "quantization_config", **edit)
    check = check_named(ckpttool.validate(path), "quantization")
    assert (check.status, check.cause) == ("fail", cause)


def test_validate_fails_plain_weights_under_a_quantized_config(tmp_path):
    path = copy_of(ORIGINAL, tmp_path / "a")
    copy_of(GPTQ / "config.json", path / "config.json")
    assert check_named(ckpttool.validate(path), "quantization").cause == "config_mismatch"


def test_average_takes_the_values_and_only_when_asked(tmp_path, cli):
    paths = [tmp_path / "a.safetensors", tmp_path / "b.safetensors"]
    for path, codes, scale in zip(paths, ([100, -100], [10, 20]), (0.01, 0.1), strict=True):
        save_file(
            {"fc.weight": torch.tensor([codes], dtype=torch.int8), "fc.weight_scale": torch.tensor([scale])}, path
        )
    out = tmp_path / "mean.safetensors"
    assert cli("average", *paths, "-o", out, "--json").json["error"]["cause"] == "cannot_average"
    assert cli("average", *paths, "-o", out, "--dequantize").code == 0
    assert {name: each.tolist() for name, each in load_file(out).items()} == {"fc.weight": [pytest.approx([1.0, 0.5])]}


@pytest.mark.filterwarnings("ignore:.*quantize", "ignore:TypedStorage")
def test_torch_s_own_scheme_takes_the_same_flags(tmp_path, cli):
    weight = torch.randn(4, 8)
    quantized = torch.quantize_per_channel(
        weight, torch.full((4,), 0.05), torch.zeros(4, dtype=torch.long), 0, torch.qint8
    )
    torch.save({"fc.weight": weight}, tmp_path / "a.pt")
    torch.save({"fc.weight": quantized}, tmp_path / "b.pt")
    assert "affine per channel" in cli("inspect", tmp_path / "b.pt").out
    assert cli("diff", tmp_path / "a.pt", tmp_path / "b.pt", "--max-rel-l2", 0.1).code == 0
    assert cli("convert", tmp_path / "b.pt", tmp_path / "c.safetensors", "--dequantize").code == 0
    assert torch.equal(load_file(tmp_path / "c.safetensors")["fc.weight"], quantized.dequantize())
