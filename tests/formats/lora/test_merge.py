"""Merging an adapter, against what peft's `merge_and_unload` gave."""

import json

import pytest
import torch
from safetensors.torch import load_file
from support import FIXTURES, copy_of
from support.weights import (
    assert_has,
    cases,
    check_named,
    edit_json,
    edit_tensors,
    expected,
    path_of,
    truth,
    use_tiny_tiles,
    values,
)

import ckpttool
from ckpttool import Transform

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


def pair(case):
    return path_of("lora", case), path_of("lora", case).with_name("base")


@pytest.fixture
def copied(tmp_path):
    def copy(case="plain"):
        folder = copy_of(path_of("lora", case).parent, tmp_path / "case")
        return folder / "adapter", folder / "base"

    return copy


def cause_of(cli, adapter, base, tmp_path, *flags):
    error = cli("convert", adapter, tmp_path / "out", "--to", "hf", "--base", base, *flags, "--json").json["error"]
    assert not (tmp_path / "out").exists()
    return error["cause"], error["message"]


@pytest.mark.parametrize("case", cases("lora"))
def test_the_merge_is_peft_s(case, tmp_path, monkeypatch):
    use_tiny_tiles(monkeypatch)
    (adapter, base), facts = pair(case), expected("lora", case)
    result = ckpttool.convert(adapter, tmp_path / "out", to="hf", base=base)
    assert_has(values(result.path), truth("lora", case), facts["rtol"])
    assert {tensor.dtype for tensor in result.tensors if tensor.dtype.category == "float"} == {facts["dtype"]}
    config = json.loads((base / "config.json").read_text()) | facts.get("config_changes", {})
    assert {key: json.loads((result.path / "config.json").read_text())[key] for key in config} == config
    assert (
        ckpttool.inspect(adapter, base=base).parameters == ckpttool.open(result.path).parameters == facts["parameters"]
    )
    assert ckpttool.validate(result.path).ok
    assert ckpttool.diff(adapter, result.path, base=base).verdict == "identical"
    assert ("tied_update" in [note.code for note in result.notes]) == case.endswith("_tied")


def test_diff_against_the_base_shows_what_the_adapter_changes():
    adapter, base = pair("plain")
    changed = {row.name for row in ckpttool.diff(base, adapter, base=base).tensors if row.status != "same"}
    assert changed == truth("lora", "plain").keys()


def test_an_adapter_is_never_passed_off_as_a_whole_model(tmp_path, cli):
    adapter, base = pair("plain")
    refused = cli("convert", adapter, tmp_path / "out", "--to", "hf", "--config", base, "--json")
    assert refused.json["error"]["cause"] == "adapter_not_merged"
    fake = copy_of(base, tmp_path / "fake")
    copy_of(adapter / "adapter_model.safetensors", fake / "model.safetensors")
    assert "adapter_not_merged" in [check.cause for check in ckpttool.validate(fake).failures]


def test_a_run_s_best_is_released_with_the_adapter_s_tokenizer(tmp_path, cli, copied):
    adapter, base = copied()
    for name in ("vocab.json", "merges.txt", "tokenizer_config.json"):
        (base / name).write_text("{}")
    history = [{"step": 1, "eval_loss": 1.0}, {"step": 2, "eval_loss": 2.0}]
    (tmp_path / "case" / "run").mkdir()
    for step in (1, 2):
        save = copy_of(adapter, tmp_path / "case" / "run" / f"checkpoint-{step}")
        (save / "trainer_state.json").write_text(json.dumps({"global_step": step, "log_history": history[:step]}))
        (save / "tokenizer.json").write_text(json.dumps({"step": step}))
    run, ship = tmp_path / "case" / "run", tmp_path / "ship"
    assert cli("convert", f"{run}@best", ship, "--to", "hf", "--merge-lora", "--dtype", "bfloat16").code == 0
    assert sorted(path.name for path in ship.iterdir()) == ["config.json", "model.safetensors", "tokenizer.json"]
    assert json.loads((ship / "tokenizer.json").read_text()) == {"step": 1}
    assert json.loads((ship / "config.json").read_text())["dtype"] == "bfloat16"
    assert_has(values(ship), truth("lora", "plain"), 2**-8)
    assert cli("best", run, "--out", tmp_path / "a.safetensors", "--base", base).code == 0
    assert json.loads((tmp_path / "a.config.json").read_text())["model_type"] == "llama"
    assert cli("best", run, "--out", tmp_path / "fake", "--to", "hf", "--config", base).code == 2
    weights = run / "checkpoint-1" / "adapter_model.safetensors"
    edit_tensors(weights, lambda tensors: tensors[f"{QUERY}.lora_A.weight"].fill_(float("nan")))
    assert cli("best", run, "--out", tmp_path / "b.pt", "--base", base, "--json").json["error"]["cause"] == "unsound"


def test_the_named_base_is_taken_from_the_hub_s_cache_and_never_downloaded(tmp_path, cli, copied, monkeypatch):
    adapter, base = copied()
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="someone/model")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    error = cli("inspect", adapter, "--merge-lora", "--json").json["error"]
    assert error["cause"] == "no_base" and "hf download someone/model" in error["message"]
    repository = tmp_path / "hub" / "models--someone--model"
    copy_of(base, repository / "snapshots" / "abc")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("abc")
    assert ckpttool.convert(adapter, tmp_path / "a.pt", merge_lora=True).base == repository / "snapshots" / "abc"


@pytest.mark.parametrize(
    "change",
    [
        {"peft_type": "IA3"},
        {"init_lora_weights": "pissa_niter_4"},
        {"init_lora_weights": "olora"},
        {"init_lora_weights": "tomorrow"},
        {"target_parameters": ["experts"]},
        {"layer_replication": [[0, 1]]},
        {"use_tomorrow": True},
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(change, tmp_path, cli, copied):
    adapter, base = copied()
    edit_json(adapter / "adapter_config.json", **change)
    cause, message = cause_of(cli, adapter, base, tmp_path)
    assert cause == "cannot_merge" and next(iter(change)) in message


@pytest.mark.parametrize(
    ("case", "edit", "cause"),
    [
        ("plain", lambda t: t.pop(f"{QUERY}.lora_B.weight"), "cannot_merge"),
        ("plain", lambda t: t.update({f"{QUERY}.lora_E": torch.ones(4)}), "cannot_merge"),
        ("plain", lambda t: t.update({f"{QUERY}.lora_magnitude_vector": torch.ones(16)}), "cannot_merge"),
        ("plain", lambda t: t.update({f"{QUERY}.lora_A.weight": torch.ones(4, 5)}), "shape_mismatch"),
        ("plain", lambda t: t.update({name.replace(".0.", ".7."): t.pop(name) for name in list(t)}), "key_mismatch"),
        ("resized_vocabulary", lambda t: t.pop("base_model.model.lm_head.weight"), "cannot_merge"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused_and_fails_validation(case, edit, cause, tmp_path, cli, copied):
    adapter, base = copied(case)
    edit_tensors(adapter / "adapter_model.safetensors", edit)
    assert cause_of(cli, adapter, base, tmp_path)[0] == cause
    assert check_named(ckpttool.validate(adapter, base=base), "base").cause == cause


def test_a_setting_of_the_wrong_type_is_an_error_and_no_crash(tmp_path, cli, copied):
    adapter, base = copied("modules_to_save_unties")
    edit_json(adapter / "adapter_config.json", modules_to_save=1)
    assert cause_of(cli, adapter, base, tmp_path)[0] == "corrupt"


def test_validate_reads_the_merged_values(cli, copied):
    adapter, base = copied()
    assert cli("validate", adapter, "--base", base, "--against", base).code == 0
    edit_tensors(base / "model.safetensors", lambda tensors: tensors["model.norm.weight"].fill_(float("nan")))
    assert (cli("validate", adapter).code, cli("validate", adapter, "--base", base).code) == (0, 1)


def test_a_square_conv1d_is_transposed_whatever_flag_peft_saved_last(tmp_path, copied):
    adapter, base = copied("gpt2_conv1d")
    edit_json(adapter / "adapter_config.json", fan_in_fan_out=False)
    assert_has(values(ckpttool.convert(adapter, tmp_path / "a.pt", base=base).path), truth("lora", "gpt2_conv1d"), 1e-5)


def test_a_multimodal_base_keeps_the_names_of_its_files(tmp_path, copied):
    adapter, base = copied()
    edit_tensors(base / "model.safetensors", lambda t: t.update({f"language_model.{n}": t.pop(n) for n in list(t)}))
    live = ".model.layers.", ".model.language_model.layers."
    edit_tensors(
        adapter / "adapter_model.safetensors", lambda t: t.update({n.replace(*live): t.pop(n) for n in list(t)})
    )
    wanted = {f"language_model.{name}": each for name, each in truth("lora", "plain").items()}
    assert_has(values(ckpttool.convert(adapter, tmp_path / "a.pt", base=base).path), wanted, 1e-5)


def test_the_base_is_never_written_over(tmp_path, cli, copied):
    adapter, base = copied()
    refused = cli("convert", adapter, base, "--to", "hf", "--base", base, "--force", "--json")
    assert refused.json["error"]["cause"] == "would_lose_source"
    assert cause_of(cli, base, base, tmp_path)[0] == "not_an_adapter"
    assert cause_of(cli, adapter, adapter, tmp_path)[0] == "usage"


@pytest.mark.parametrize("base", [path_of("quantized", "bnb_fp4"), path_of("gguf", "split")])
def test_a_quantized_base_is_merged_only_once_dequantized(base, tmp_path, cli, copied):
    adapter, _ = copied()
    plain = ckpttool.convert(base, tmp_path / "plain", to="hf", transform=Transform(dequantize=True, dtype="float32"))
    name = "model.layers.0.self_attn.q_proj.weight"
    weight = load_file(plain.path / "model.safetensors")[name]
    down, up = torch.randn(4, weight.shape[1]), torch.randn(weight.shape[0], 4)
    factors = {f"{QUERY}.lora_A.weight": down, f"{QUERY}.lora_B.weight": up}
    edit_tensors(adapter / "adapter_model.safetensors", lambda tensors: tensors.clear() or tensors.update(factors))
    assert cause_of(cli, adapter, base, tmp_path)[0] == "quantized_base"
    out = tmp_path / "out"
    assert cli("convert", adapter, out, "--to", "hf", "--base", base, "--dequantize", "--dtype", "float32").code == 0
    assert_has(values(out), values(plain.path) | {name: (weight + 6 / 4 * up @ down).numpy()})
    assert "quantization_config" not in (out / "config.json").read_text() and ckpttool.validate(out).ok


def test_the_fixture_of_a_trainer_s_adapter_is_still_written_as_an_adapter(tmp_path):
    result = ckpttool.convert(FIXTURES / "hf" / "lora", tmp_path / "a", to="hf")
    assert (result.path / "adapter_model.safetensors").exists()
