"""Hugging Face's folders."""

import pytest
import torch
from support import FIXTURES

import ckpttool


@pytest.mark.parametrize("shard_size", ["5GB", "4KB"])
def test_variants_as_transformers_writes_them(tmp_path, shard_size):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(FIXTURES / "hf/llama")
    model.half().save_pretrained(tmp_path, variant="fp16", max_shard_size=shard_size)
    assert {tensor.dtype for tensor in ckpttool.open(tmp_path).tensors} == {"float16"}
    model.bfloat16().save_pretrained(tmp_path, variant="bf16")
    with pytest.raises(ckpttool.RefusedError, match="only variants"):
        ckpttool.open(tmp_path)
    model.float().save_pretrained(tmp_path)
    checkpoint = ckpttool.open(tmp_path)
    assert {tensor.dtype for tensor in checkpoint.tensors} == {"float32"}
    assert "bf16" in checkpoint.notes[0]


def test_a_hub_cache_of_links_and_an_index_by_itself(tmp_path):
    for file in (FIXTURES / "hf/llama").iterdir():
        (tmp_path / file.name).symlink_to(file)
    assert len(ckpttool.open(tmp_path).tensors) == 21
    assert len(ckpttool.open(tmp_path / "model.safetensors.index.json").tensors) == 21
    assert "shard 2 of 3" in ckpttool.open(tmp_path / "model-00002-of-00003.safetensors").notes[0]


def test_a_final_model_has_the_step_of_the_best_weights_that_trainer_reloaded():
    final, best = (ckpttool.inspect(FIXTURES / "hf/trainer" / name, hash=True) for name in (".", "checkpoint-12"))
    assert final.fingerprint == best.fingerprint
    assert (final.checkpoint.step, final.checkpoint.metrics) == (12, best.checkpoint.metrics)


def test_ungathered_placeholders_are_not_passed_off_as_weights(tmp_path):
    torch.save({"fc.weight": torch.zeros(0), "fc.bias": torch.zeros(0)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ckpttool.DamagedError, match="placeholders"):
        ckpttool.open(tmp_path)


def test_a_whole_state_file_under_a_models_name_gives_its_folder_only_the_weights(tmp_path):
    everything = ckpttool.Selection(include="all")
    ckpttool.convert(FIXTURES / "torch/training.pt", tmp_path / "model.safetensors", selection=everything)
    assert [tensor.name for tensor in ckpttool.open(tmp_path).tensors] == ["0.weight", "0.bias", "2.weight", "2.bias"]
