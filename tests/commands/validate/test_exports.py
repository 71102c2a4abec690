"""Exports that from_pretrained leaves partly random must fail, and those that it loads whole must pass."""

import hashlib
import json
import shutil
import subprocess

import huggingface_hub
import peft
import pytest
import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file
from support import copy_of, cut_in_half, flip_bit_in, raw_bytes
from support.tiny_llama import edit_json, edit_weights, failures, llama, loads_whole, note_codes

import ckpttool
from ckpttool import validate

WEIGHTS = "model.safetensors"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved") / "llama"
    llama().save_pretrained(folder)
    return folder


@pytest.fixture
def export(original, tmp_path):
    return copy_of(original, tmp_path / "llama")


def without(text):
    return lambda weights: {name: tensor for name, tensor in weights.items() if text not in name}


def renamed(old, new):
    return lambda weights: {name.replace(old, new, 1): tensor for name, tensor in weights.items()}


def flattened(text):
    return lambda weights: {name: t.flatten()[:100].clone() if text in name else t for name, t in weights.items()}


SPOILED = {
    "a matrix": (without("1.mlp.up_proj"), "missing_tensors", "model.layers.1.mlp.up_proj.weight"),
    "a norm": (without("2.input_layernorm"), "missing_tensors", "model.layers.2.input_layernorm.weight"),
    "an attention block": (without("0.self_attn"), "missing_tensors", "model.layers.0.self_attn.k_proj.weight"),
    "the embedding": (without("embed_tokens"), "missing_tensors", "embed_tokens"),
    "one fragment": (flattened("1.self_attn.v_proj"), "shape_mismatch", "model.layers.1.self_attn.v_proj.weight"),
    "all fragments": (flattened(""), "shape_mismatch", "lm_head.weight"),
    "peft's prefix": (renamed("", "base_model.model."), "key_mismatch", "base_model.model.lm_head.weight"),
    "peft's base layers": (renamed("q_proj.", "q_proj.base_layer."), "key_mismatch", "q_proj.base_layer.weight"),
}


@pytest.mark.parametrize("edit, cause, named", SPOILED.values(), ids=SPOILED)
def test_weights_that_would_load_as_random_fail_by_name(export, edit, cause, named):
    edit_weights(export / WEIGHTS, edit)
    assert not loads_whole(export)
    assert any(check.cause == cause and named in check.message for check in validate(export).failures)


def test_one_of_two_layers_is_enough_to_show_what_the_other_lacks(tmp_path):
    llama(layers=2, tie_word_embeddings=True).save_pretrained(tmp_path)
    assert validate(tmp_path) and loads_whole(tmp_path)
    edit_weights(tmp_path / WEIGHTS, without("1.self_attn.o_proj"))
    assert failures(validate(tmp_path)) == [("layers", "missing_tensors")] and not loads_whole(tmp_path)
    assert note_codes(validate(tmp_path / WEIGHTS)) == ["uneven_layers"]


@pytest.mark.parametrize("heads", [2, 8])
def test_a_head_count_that_the_shapes_contradict_fails(export, heads):
    edit_json(export / "config.json", num_attention_heads=heads)
    assert not loads_whole(export)
    assert failures(validate(export)) == [("attention_heads", "config_mismatch")]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "edit, loads",
    [(dict, True), (renamed("base_model.model.", ""), False), (renamed(".weight", ".default.weight"), True)],
)
def test_an_adapter_passes_only_if_peft_finds_its_weights(tmp_path, edit, loads):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(llama(), config).save_pretrained(tmp_path, save_embedding_layers=False)
    edit_weights(tmp_path / "adapter_model.safetensors", lambda weights: edit({n: t + 1 for n, t in weights.items()}))
    saved = next(t for name, t in load_file(tmp_path / "adapter_model.safetensors").items() if "lora_B" in name)
    loaded = peft.PeftModel.from_pretrained(llama(), tmp_path).state_dict()
    assert any(torch.equal(saved, tensor) for tensor in loaded.values()) is loads
    assert failures(validate(tmp_path)) == ([] if loads else [("wrappers", "key_mismatch")])


def test_a_tensor_that_the_index_does_not_list_is_a_note_and_is_read(tmp_path):
    llama().save_pretrained(folder := tmp_path / "sharded", max_shard_size="40KB")
    before, index = ckpttool.inspect(folder, hash=True).fingerprint, folder / "model.safetensors.index.json"
    listed = json.loads(index.read_text())["weight_map"]
    del listed["model.layers.1.mlp.up_proj.weight"]
    edit_json(index, weight_map=listed)
    result = validate(folder)
    assert loads_whole(folder) and result and note_codes(result) == ["not_in_index"]
    ckpttool.convert(folder, tmp_path / "one.safetensors")
    assert ckpttool.inspect(tmp_path / "one.safetensors", hash=True).fingerprint == before


@pytest.mark.parametrize("keeps_the_usual_file", [False, True])
def test_the_weights_that_the_config_names_are_the_model(export, keeps_the_usual_file):
    shutil.copy(export / WEIGHTS, export / "mine.safetensors")
    edit_weights(export / WEIGHTS, without("mlp")) if keeps_the_usual_file else (export / WEIGHTS).unlink()
    edit_json(export / "config.json", transformers_weights="mine.safetensors")
    assert loads_whole(export) and validate(export)
    assert export / "mine.safetensors" in ckpttool.open(export).files


@pytest.mark.parametrize("name", ["consolidated.safetensors", "llama-7b.safetensors", "weights.bin"])
def test_weights_under_an_unusual_name_are_checked_against_the_config_beside_them(export, name):
    if name.endswith(".bin"):
        torch.save(load_file(export / WEIGHTS), export / name)
        (export / WEIGHTS).unlink()
    else:
        (export / WEIGHTS).rename(export / name)
    assert validate(export, strict=True)
    edit_json(export / "config.json", num_hidden_layers=4)
    assert failures(validate(export)) == [("layer_count", "config_mismatch")]


def test_a_config_may_be_toml(export, tmp_path):
    (given := tmp_path / "train.toml").write_text("[model]\nhidden_size = 32  # wide\nn_layers = 3\n")
    assert validate(export, config=given)
    given.write_text("[model]\nhidden_size = 64\n")
    assert failures(validate(export, config=given)) == [("config", "config_mismatch")]
    given.write_text("[model\n")
    assert failures(validate(export, config=given)) == [("config", "malformed_text")]


def test_other_weights_in_the_folder_are_opened_and_named(export):
    other = shutil.copy(export / WEIGHTS, export / "consolidated.safetensors")
    result = validate(export)
    assert result and any(note.code == "not_checked" and other.name in note for note in result.notes)
    cut_in_half(other)
    with pytest.raises(SafetensorError):
        load_file(other)
    (export / "model.onnx").write_bytes(b"")
    assert failures(validate(export)) == [("other_weights", "truncated"), ("other_weights", "empty_file")]


def flip_a_weight(file):
    flip_bit_in(file, raw_bytes(load_file(file)["lm_head.weight"])[:32])


@pytest.mark.skipif(not shutil.which("sha256sum"), reason="sha256sum is the referee")
@pytest.mark.parametrize("flags, name", [([], "SHA256SUMS"), (["--tag"], "SHA256SUMS"), (["-b"], f"{WEIGHTS}.sha256")])
def test_a_list_of_hashes_is_checked_as_sha256sum_does(export, flags, name):
    (export / name).write_bytes(subprocess.check_output(["sha256sum", *flags, f"./{WEIGHTS}"], cwd=export))
    assert [check.status for check in validate(export).checks if check.check == "digest"] == ["pass"]
    flip_a_weight(export / WEIGHTS)
    assert subprocess.run(["sha256sum", "-c", name], cwd=export, capture_output=True).returncode == 1
    assert failures(validate(export)) == failures(validate(export / WEIGHTS)) == [("digest", "digest_mismatch")]
    assert failures(validate(export, quick=True, strict=True))[0] == ("digest", "quick")


def test_a_folder_of_the_hubs_cache_is_its_main_snapshot_and_its_names_are_checksums(export, tmp_path):
    cached = tmp_path / "hub/models--org--name"
    for name in ("blobs", "refs", f"snapshots/{'a' * 40}", f"snapshots/{'b' * 40}"):
        (cached / name).mkdir(parents=True)
    (cached / "refs/main").write_text("b" * 40)
    snapshot = cached / "snapshots" / ("b" * 40)
    for file in export.iterdir():
        data = file.read_bytes()
        name = (
            hashlib.sha256(data) if file.name == WEIGHTS else hashlib.sha1(b"blob %d\0" % len(data) + data)
        ).hexdigest()
        (cached / "blobs" / name).write_bytes(data)
        (snapshot / file.name).symlink_to(f"../../blobs/{name}")
    assert huggingface_hub.try_to_load_from_cache("org/name", WEIGHTS, cached.parent) == str(snapshot / WEIGHTS)
    assert validate(cached, strict=True) and ckpttool.open(cached).path == snapshot
    flip_a_weight(snapshot / WEIGHTS)
    edit_json(snapshot / "config.json", rms_norm_eps=1.0)
    assert failures(validate(cached)) == [("digest", "digest_mismatch")] * 2


def test_the_clip_bounds_of_gemma_4_are_inf_by_design(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Gemma4VisionConfig(
        num_hidden_layers=1, head_dim=8, patch_size=2, position_embedding_size=8, use_clipped_linears=True, **sizes
    )
    transformers.Gemma4VisionModel(config).save_pretrained(tmp_path)
    bound = next(name for name, tensor in load_file(tmp_path / WEIGHTS).items() if tensor.isinf().any())
    assert validate(tmp_path)
    edit_weights(tmp_path / WEIGHTS, lambda weights: weights | {bound: torch.tensor(torch.nan)})
    assert failures(validate(tmp_path)) == [("nonfinite", "nonfinite")]
