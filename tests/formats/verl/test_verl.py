"""verl's folders."""

from support import copy_of
from support.trainers import TRAINERS, listed

import ckpttool


def test_a_save_past_the_tracker_is_incomplete():
    assert listed(TRAINERS / "verl", "step", "status") == [(20, "complete"), (40, "complete"), (60, "incomplete")]


def test_the_actor_converts_to_a_model_that_transformers_loads(tmp_path):
    from transformers import AutoModelForCausalLM

    ckpttool.convert(f"{TRAINERS / 'verl'}@latest", tmp_path / "out", to="hf")
    _, report = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())


def test_with_a_critic_there_are_two_models(tmp_path):
    save = copy_of(TRAINERS / "verl/global_step_40", tmp_path / "global_step_40")
    copy_of(save / "actor", save / "critic")
    assert ckpttool.open(save).parts == ("actor", "critic")
    assert ckpttool.diff(save, save / "actor", selection=ckpttool.Selection(part="critic")).verdict == "identical"
    assert ckpttool.validate(save).ok
