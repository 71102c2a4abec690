"""diffusers' pipelines, and the saves of its training scripts."""

import shutil

import pytest
from support import FIXTURES, copy_of
from support.trainers import TRAINERS

import ckpttool


def test_a_pipeline_without_one_component_is_damaged(tmp_path):
    folder = copy_of(FIXTURES / "hf/pipeline", tmp_path / "pipeline")
    (folder / "vqvae/diffusion_pytorch_model.safetensors").unlink()
    with pytest.raises(ckpttool.DamagedError, match="vqvae"):
        ckpttool.open(folder)


def test_a_scripts_save_has_its_model_and_its_average_in_subfolders():
    save = TRAINERS / "diffusers_unet/checkpoint-1000"
    assert ckpttool.diff(save, save / "unet_ema", selection=ckpttool.Selection(ema=True)).verdict == "identical"
    assert ckpttool.open(save).config == ckpttool.open(save / "unet").config


def test_a_save_with_only_the_average_has_no_model(tmp_path):
    save = copy_of(TRAINERS / "diffusers_unet/checkpoint-1000", tmp_path / "checkpoint-1000")
    shutil.rmtree(save / "unet")
    with pytest.raises(ckpttool.DamagedError, match="no model weights"):
        ckpttool.open(save)
