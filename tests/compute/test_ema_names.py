"""`--ema` gives what the model can load, or refuses."""

import pytest
import torch
from safetensors.torch import save_file
from support.trainers import TRAINERS

import ckpttool

EMA = ckpttool.Selection(ema=True)


def filled(value, **shapes):
    return {name.replace("_", "."): torch.full(shape, float(value)) for name, shape in shapes.items()}


def exported(state, tmp_path, selection=EMA):
    torch.save(state, tmp_path / "in.pt")
    ckpttool.convert(tmp_path / "in.pt", tmp_path / "out.pt", selection=selection)
    return torch.load(tmp_path / "out.pt")


def levels(weights):
    return {name: value.max().item() for name, value in weights.items()}


@pytest.mark.parametrize("name", ["wrapper", "wrapper_alone", "wrapper_inside", "shadow_params"])
def test_the_average_is_what_its_library_loads(tmp_path, name):
    ckpttool.convert(TRAINERS / f"ema/{name}.pt", tmp_path / "out.pt", selection=EMA)
    assert ckpttool.diff(tmp_path / "out.pt", TRAINERS / f"ema/{name}.safetensors").verdict == "identical"


LATENT = {
    **filled(1, model_in_weight=(2, 3), model_out_weight=(3, 2), vae_weight=(2, 2)),
    "model_ema.decay": torch.tensor(0.9),
    "model_ema.inweight": torch.full((2, 3), 2.0),
    "model_ema.outweight": torch.full((3, 2), 2.0),
}


def test_an_average_inside_the_state_dict_replaces_its_twins(tmp_path):
    found = levels(exported({"state_dict": LATENT}, tmp_path))
    assert found == {"model.in.weight": 2, "model.out.weight": 2, "vae.weight": 1}
    assert ckpttool.open(tmp_path / "in.pt").parameters == 16


@pytest.mark.parametrize("ema", [False, True])
def test_with_all_roles_the_tree_keeps_its_form(tmp_path, ema):
    tree = exported({"state_dict": LATENT, "step": 3}, tmp_path, ckpttool.Selection(include="all", ema=ema))
    wanted = {"model.in.weight": 2, "model.out.weight": 2, "vae.weight": 1} if ema else levels(LATENT)
    assert (levels(tree["state_dict"]), tree["step"]) == (wanted, 3)


def test_the_name_tells_which_of_two_like_networks_is_averaged(tmp_path):
    state = filled(1, g_fc_weight=(2, 2), d_fc_weight=(2, 2)) | {"g_ema.fc.weight": torch.full((2, 2), 2.0)}
    assert levels(exported(state, tmp_path)) == {"g.fc.weight": 2, "d.fc.weight": 1}


def test_a_layer_that_is_called_ema_stays_in_the_model(tmp_path):
    state = filled(1, block_conv_weight=(2, 2), block_ema_weight=(2, 2), block_ema_gate_weight=(1, 2))
    torch.save(state | filled(1, head_weight=(2, 2), head_ema_weight=(2, 2)), tmp_path / "model.pt")
    assert {tensor.role for tensor in ckpttool.open(tmp_path / "model.pt").tensors} == {"model"}


def test_a_list_skips_frozen_weights_where_the_shapes_tell(tmp_path):
    state = {"model": filled(1, a_weight=(2, 3), b_weight=(3, 3)), "ema": {"shadow_params": [torch.full((3, 3), 2.0)]}}
    assert levels(exported(state, tmp_path)) == {"a.weight": 1, "b.weight": 2}


@pytest.mark.parametrize(("shape", "words"), [((3, 3), "do not tell which"), ((4, 4), "not those of the model")])
def test_a_list_that_cannot_be_placed_is_refused_with_a_remedy_that_works(cli, tmp_path, shape, words):
    state = {"model": filled(1, a_weight=(3, 3), b_weight=(3, 3)), "ema": {"shadow_params": [torch.ones(shape)]}}
    with pytest.raises(ckpttool.RefusedError, match=f"{words}.*--include ema"):
        exported(state, tmp_path)
    assert cli("convert", tmp_path / "in.pt", tmp_path / "out.safetensors", "--include", "ema").code == 0


def test_a_list_is_not_laid_over_names_that_safetensors_has_sorted(tmp_path):
    (folder := tmp_path / "step_1").mkdir()
    save_file(filled(1, z_weight=(3, 3), a_weight=(3, 3)), folder / "model.safetensors")
    torch.save({"shadow_params": [torch.ones(3, 3), torch.zeros(3, 3)]}, folder / "ema.pt")
    with pytest.raises(ckpttool.RefusedError, match="order"):
        ckpttool.inspect(folder, selection=EMA)
