"""Megatron's rank folders, and its distributed format."""

import shutil
from argparse import Namespace

import pytest
import torch
from safetensors.torch import load_file
from support import copy_of
from support.run_folders import names, save
from support.trainers import TRAINERS, listed

import ckpttool
from ckpttool import Policy


def megatron(folder, steps, ranks, tracked):
    arguments = Namespace(tensor_model_parallel_size=ranks, pipeline_model_parallel_size=1)
    for step in steps:
        for rank in range(ranks):
            save(folder / f"iter_{step:07}/mp_rank_{rank:02}/model_optim_rng.pt", step, iteration=step, args=arguments)
    (folder / "latest_checkpointed_iteration.txt").write_text(str(tracked))


@pytest.mark.parametrize(("ranks", "first"), [(1, "fc.weight"), (2, "mp_rank_00.model.fc.weight")])
def test_a_megatron_save_is_all_of_its_ranks(tmp_path, ranks, first):
    megatron(tmp_path, (10, 20, 30), ranks, tracked=20)
    assert listed(tmp_path, "step", "status") == [(10, "complete"), (20, "complete"), (30, "incomplete")]
    newest = ckpttool.open(f"{tmp_path}@latest")
    assert (newest.step, next(iter(newest.by_role())), newest.parameters) == (20, first, 64 * ranks)
    ckpttool.prune(tmp_path, Policy(keep=0, delete_broken=True), apply=True)
    assert names(tmp_path) == ["iter_0000020", "iter_0000030", "latest_checkpointed_iteration.txt"]


@pytest.mark.parametrize("lose", [shutil.rmtree, lambda rank: (rank / "model_optim_rng.pt").unlink()])
def test_a_megatron_save_that_lacks_a_rank(tmp_path, lose):
    megatron(tmp_path, (10, 20), 2, tracked=20)
    lose(tmp_path / "iter_0000020/mp_rank_01")
    assert listed(tmp_path, "status") == [("complete",), ("damaged",)]
    assert ckpttool.prune(tmp_path, Policy(keep=1)).delete == []


JOINED = ckpttool.Selection(join_ranks=True)
PIPELINE = TRAINERS / "megatron_pipeline"


def whole_model():
    """Megatron's own resharding stacks the layers, and calls the norms by the layers that they come before."""
    renames = {
        "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
        "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
    }
    whole = {}
    for name, value in load_file(PIPELINE / "stacked.safetensors").items():
        for old, new in renames.items():
            name = name.replace(old, new)
        layers = {name.replace("layers.", f"layers.{number}."): layer for number, layer in enumerate(value)}
        whole |= layers if "layers." in name else {name: value}
    return {name: value.tolist() for name, value in whole.items()}


def exported(source, tmp_path):
    ckpttool.convert(source, tmp_path / "out.pt", selection=JOINED)
    return {name: value.tolist() for name, value in torch.load(tmp_path / "out.pt").items() if value is not None}


def rewrite(folder, change):
    for rank, file in enumerate(sorted(folder.glob("*/*.pt"))):
        state = torch.load(file, weights_only=False)
        change(state, rank)
        torch.save(state, file)
    return folder


def test_tensor_and_pipeline_ranks_join_as_megatron_joins_them(tmp_path):
    assert exported(PIPELINE / "iter_0000002", tmp_path) == whole_model()


def test_virtual_stages_are_interleaved(tmp_path):
    for stage in range(2):
        chunks = {f"model{v}": {"decoder.layers.0.norm.weight": torch.tensor([2.0 * v + stage])} for v in range(2)}
        (folder := tmp_path / f"iter_0000001/mp_rank_00_{stage:03}").mkdir(parents=True)
        torch.save(chunks, folder / "model_optim_rng.pt")
    assert exported(folder.parent, tmp_path) == {f"decoder.layers.{n}.norm.weight": [n] for n in range(4)}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda state, rank: state["model"].update({"mixer.in_proj.weight": torch.ones(2, 2)}), "mixer.in_proj"),
        (lambda state, rank: state["model"].update({"mixer.dt_bias": torch.ones(2) * rank}), "mixer.dt_bias"),
        (lambda state, rank: setattr(state["args"], "num_layers", 6), "arguments say 6"),
        (lambda state, rank: state.update(checkpoint_version=1.0), "attention heads"),
    ],
)
def test_what_cannot_be_placed_is_refused(tmp_path, change, words):
    folder = rewrite(copy_of(PIPELINE / "iter_0000002", tmp_path / "iter_0000002"), change)
    with pytest.raises(ckpttool.RefusedError, match=words):
        ckpttool.inspect(folder, selection=JOINED)
    assert ckpttool.validate(folder).ok


@pytest.mark.parametrize("flags", [[], ["--join-ranks"]])
def test_a_healthy_save_passes_either_way(cli, flags):
    save = TRAINERS / "megatron_ranks/iter_0001500"
    assert cli("validate", save, *flags).code == 0
    notes = cli("inspect", save, "--json", *flags).json["notes"]
    assert any("--join-ranks" in note for note in notes) is (not flags)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_chained_optimizers_and_the_common_state_of_the_distributed_format(tmp_path):
    import torch.distributed.checkpoint as dcp

    state = {
        "decoder.weight": torch.ones(2, 4),
        "chained_0.optimizer.state.exp_avg.decoder.weight": torch.ones(2, 4),
        "chained_1.optimizer.distributed.dp_group_idx_0.gbuf_idx_0.param": torch.ones(8),
        "common_state/shard_0_1": [{"args": Namespace(hidden_size=4), "iteration": 70}],
    }
    dcp.save(state, checkpoint_id=tmp_path, planner=dcp.DefaultSavePlanner(flatten_state_dict=False), no_dist=True)
    checkpoint = ckpttool.open(tmp_path)
    assert [tensor.role for tensor in checkpoint.tensors] == ["model", "optimizer", "optimizer"]
    assert (checkpoint.step, checkpoint.config) == (70, {"hidden_size": 4})
