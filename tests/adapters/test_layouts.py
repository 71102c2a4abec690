"""What is particular to one framework's layout."""

import json
import sys

import pytest
import torch
from support import FIXTURES, copy_of

import ckpttool
from ckpttool.adapters import registry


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


def test_accelerate_with_two_models(tmp_path):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    accelerator.prepare(torch.nn.Linear(2, 3), torch.nn.Linear(3, 1))
    accelerator.save_state(tmp_path)
    checkpoint = ckpttool.open(tmp_path)
    assert checkpoint.parts == ("model", "model_1")
    assert checkpoint.by_role()["model_1.weight"].shape == (1, 3)


def test_a_pipeline_without_one_component_is_damaged(tmp_path):
    folder = copy_of(FIXTURES / "hf/pipeline", tmp_path / "pipeline")
    (folder / "vqvae/diffusion_pytorch_model.safetensors").unlink()
    with pytest.raises(ckpttool.DamagedError, match="vqvae"):
        ckpttool.open(folder)


def test_nnabla_reads_beside_its_index_and_never_through_a_stale_path(tmp_path):
    folder = copy_of(FIXTURES / "nnabla/adam", tmp_path / "run")
    index = json.loads((folder / "checkpoint_5.json").read_text())
    index["params_path"] = str(FIXTURES / "nnabla/adam/params_5.h5")
    index[""]["states_path"] = "C:\\old\\run\\states_5.h5"
    (folder / "checkpoint_5.json").write_text(json.dumps(index))
    assert {file.parent for file in ckpttool.open(folder / "checkpoint_5.json").files} == {folder}
    (folder / "params_5.h5").unlink()
    with pytest.raises(ckpttool.DamagedError, match="missing"):
        ckpttool.open(folder / "checkpoint_5.json")


def test_lightning_with_averaged_weights(tmp_path):
    state = torch.load(FIXTURES / "lightning/version_0/checkpoints/last.ckpt")
    torch.save({**state, "current_model_state": dict(state["state_dict"])}, tmp_path / "averaged.ckpt")
    checkpoint = ckpttool.open(tmp_path / "averaged.ckpt")
    assert list(checkpoint.by_role("model")) == list(state["state_dict"])
    assert "current_model_state/net.0.weight" in checkpoint.by_role("other")
    assert "averaged" in checkpoint.notes[0]


PLUGIN = """
from ckpttool.adapters.base import Adapter
from ckpttool.adapters.draft import Draft

class Toy(Adapter):
    name = "toy"

    def claims(self, probe):
        return probe.head.startswith(b"TOY")

    def read(self, probe):
        return Draft(probe, self.name, files=[probe.path], step=int(probe.head[3:])).finish()
"""


def test_another_package_adds_an_adapter(tmp_path, monkeypatch, request):
    info = tmp_path / "toy-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: toy\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[ckpttool.adapters]\ntoy = toy_adapter:Toy\n")
    (tmp_path / "toy_adapter.py").write_text(PLUGIN)
    (tmp_path / "saved").write_bytes(b"TOY12")
    monkeypatch.syspath_prepend(tmp_path)
    request.addfinalizer(lambda: (registry.all_adapters.cache_clear(), sys.modules.pop("toy_adapter")))
    registry.all_adapters.cache_clear()
    checkpoint = ckpttool.open(tmp_path / "saved")
    assert (checkpoint.format, checkpoint.step) == ("toy", 12)


def test_ungathered_placeholders_are_not_passed_off_as_weights(tmp_path):
    torch.save({"fc.weight": torch.zeros(0), "fc.bias": torch.zeros(0)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ckpttool.DamagedError, match="placeholders"):
        ckpttool.open(tmp_path)


def test_a_whole_state_file_under_a_models_name_gives_its_folder_only_the_weights(tmp_path):
    everything = ckpttool.Selection(include="all")
    ckpttool.convert(FIXTURES / "torch/training.pt", tmp_path / "model.safetensors", selection=everything)
    assert [tensor.name for tensor in ckpttool.open(tmp_path).tensors] == ["0.weight", "0.bias", "2.weight", "2.bias"]
