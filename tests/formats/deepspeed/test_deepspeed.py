import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from support import FIXTURES, MEMORY_BOUND, copy_of, cut_in_half, flip_bit_in, peak_memory, raw_bytes

import ckpttool

ZERO = FIXTURES / "deepspeed"
TRUTH = json.loads((ZERO / "truth.json").read_text())
MODEL_STATES = "mp_rank_00_model_states.pt"


def described(path):
    tensors = ckpttool.open(path).by_role()
    return {name: [t.dtype, list(t.shape), hashlib.sha256(t.read()).hexdigest()] for name, t in tensors.items()}


def values(path, role="model"):
    return {name: tensor.read() for name, tensor in ckpttool.open(path).by_role(role).items()}


def stored(file):
    return {name: raw_bytes(tensor) for name, tensor in torch.load(file)["module"].items()}


def edit(file, **changes):
    torch.save(torch.load(file) | changes, file)


def error_of(cli, path):
    return cli("inspect", path, "--hash", "--json").json["error"]


def tag(stage, tmp_path):
    return copy_of(ZERO / f"zero{stage}/global_step2", tmp_path / "global_step2")


def optim_file(folder, rank):
    return folder / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


def write_tag(folder, shapes, shares, **state):
    """A save with these contents of each rank's optimizer, for layouts that the fixtures' version does not write."""
    folder.mkdir()
    state = {"module": {}, "param_shapes": shapes, "dp_world_size": len(shares), "mp_world_size": 1, **state}
    for rank, share in enumerate(shares):
        torch.save({"optimizer_state_dict": {"partition_count": len(shares), **share}}, optim_file(folder, rank))
        prefix = f"zero_pp_rank_{rank}_" if "fp32_flat_groups" in share else ""
        torch.save(state, folder / f"{prefix}{MODEL_STATES}")
    return folder


@pytest.mark.parametrize("path", TRUTH)
def test_the_model_is_what_zero_to_fp32_gives(path):
    assert described(ZERO / path) == TRUTH[path]


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_shared_parameters_are_one_memory(stage):
    model = ckpttool.open(ZERO / f"zero{stage}/global_step2").by_role()
    assert model["head.weight"].memory == model["embed.weight"].memory


def test_without_zero_the_model_is_the_stored_weights():
    assert values(ZERO / "zero0/global_step2") == stored(ZERO / "zero0/global_step2" / MODEL_STATES)


def test_frozen_weights_that_zero_to_fp32_drops_at_stage_1_are_kept_and_noted():
    folder = ZERO / "zero1/global_step2"
    wanted = stored(folder / MODEL_STATES)
    assert list(values(folder, "other").values()) == [wanted["frozen.weight"], wanted["frozen.bias"]]
    assert any("frozen.weight" in note for note in ckpttool.open(folder).notes)
    assert values(folder / MODEL_STATES) == wanted


def test_the_client_state_and_settings_are_read():
    checkpoint = ckpttool.open(ZERO / "zero2/global_step4")
    assert (checkpoint.step, checkpoint.metrics) == (4, {"val_loss": 0.5})
    assert checkpoint.config["zero_optimization"]["stage"] == 2
    assert [(each.kind, each.learning_rates) for each in checkpoint.optimizers] == [("AdamW", (0.05,))]


def test_with_the_optimizer_files_removed_whole_stored_weights_are_the_model(tmp_path):
    folder = tag(2, tmp_path)
    for rank in range(3):
        optim_file(folder, rank).unlink()
    assert values(folder) == stored(folder / MODEL_STATES)
    assert ckpttool.open(folder).resume_obstacle == "no optimizer state"


def test_placeholders_are_never_weights(cli, tmp_path):
    folder = tag(3, tmp_path)
    for rank in range(3):
        optim_file(folder, rank).unlink()
    renamed = copy_of(folder / f"zero_pp_rank_0_{MODEL_STATES}", tmp_path / "model.pt")
    for path in (folder, folder / f"zero_pp_rank_1_{MODEL_STATES}", renamed):
        outcome = cli("convert", path, tmp_path / "out.safetensors", "--to", "safetensors")
        assert (outcome.code, "placeholder" in outcome.err) == (2, True)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(("damage", "cause"), [(Path.unlink, "missing_shard"), (cut_in_half, "truncated")])
@pytest.mark.parametrize("name", ["*rank_2*optim*", "*rank_0*model*"])
def test_a_damaged_rank_is_named(cli, tmp_path, stage, damage, cause, name):
    folder = tag(stage, tmp_path)
    damage(min(folder.glob(name)))
    assert error_of(cli, folder)["cause"] == cause
    assert cli("validate", folder).code == 1


def test_a_changed_bit_in_a_piece_fails_its_crc(cli, tmp_path):
    folder = tag(3, tmp_path)
    flip_bit_in(optim_file(folder, 1), ckpttool.open(folder).by_role()["embed.weight"].read(12, 20))
    outcome = cli("convert", folder, tmp_path / "out.safetensors", "--to", "safetensors", "--json")
    assert outcome.json["error"]["cause"] == "crc_mismatch"


def test_files_of_different_saves_are_not_merged(cli, tmp_path):
    folder = tag(3, tmp_path)
    stale = shutil.copy(optim_file(folder, 2), optim_file(folder, 3))
    assert error_of(cli, folder)["cause"] == "index_mismatch"
    stale.unlink()
    edit(folder / f"zero_pp_rank_1_{MODEL_STATES}", global_steps=1)
    assert error_of(cli, folder)["cause"] == "index_mismatch"


@pytest.mark.parametrize("key", ["single_partition_of_fp32_groups", "fp32_flat_groups"])
@pytest.mark.parametrize("size", [2, 9])
def test_pieces_that_do_not_add_up_are_refused(cli, tmp_path, key, size):
    folder = write_tag(tmp_path / "tag", [{"a.weight": (2, 4)}], [{key: [torch.ones(4)]}, {key: [torch.ones(size)]}])
    assert error_of(cli, folder)["cause"] == "index_mismatch"


def test_rank_10_follows_rank_9_and_paddings_between_parameters_are_skipped(tmp_path):
    flat = torch.arange(24.0)
    shares = [{"single_partition_of_fp32_groups": [p], "param_alignment_paddings": [[3, 0]]} for p in flat.chunk(12)]
    folder = write_tag(tmp_path / "tag", [{"a": (5,), "b": (3, 5)}], shares, shared_params=[["c", "a"]])
    assert values(folder) == {"a": raw_bytes(flat[:5]), "b": raw_bytes(flat[8:23]), "c": raw_bytes(flat[:5])}


def test_other_kinds_of_parallelism_are_refused_by_name(cli, tmp_path):
    assert "pipeline parallelism" in error_of(cli, ZERO / "pipeline/global_step0")["message"]
    folder = tag(2, tmp_path)
    for name, layout in (("mp_rank_01", "tensor"), ("layer_0_expert_1_mp_rank_00", "expert")):
        extra = copy_of(folder / MODEL_STATES, folder / f"{name}_model_states.pt")
        assert f"{layout} parallelism" in error_of(cli, folder)["message"]
        extra.unlink()
    edit(folder / MODEL_STATES, mp_world_size=2, checkpoint_parallel_dimensions=None)
    assert "tensor parallelism" in error_of(cli, folder)["message"]


def test_prune_keeps_the_tag_that_latest_names(cli, tmp_path):
    run = copy_of(ZERO / "zero2", tmp_path / "run")
    assert len(cli("prune", run, "--keep", 1, "--dry-run", "--json").json["delete"]) == 1
    (run / "latest").write_text("global_step2\r\n")
    assert cli("prune", run, "--keep", 1, "--dry-run", "--json").json["delete"] == []


def test_a_save_past_latest_with_no_optimizer_files_yet_is_unfinished(cli, tmp_path):
    run = copy_of(ZERO / "zero2", tmp_path / "run")
    (run / "latest").write_text("global_step2")
    (run / "global_step6").mkdir()
    for rank in range(3):
        optim_file(run / "global_step4", rank).unlink()
    statuses = [row["status"] for row in cli("ls", run, "--json").json["checkpoints"]]
    assert statuses == ["complete", "incomplete", "incomplete"]


@pytest.mark.parametrize(
    "counter",
    [
        lambda step: {"optimizer_state_dict": {"state": {0: {"step": torch.tensor(step)}}}},
        lambda step: {"base_optimizer_state": {"state": {}, "param_groups": [{"step": step}]}},
        lambda step: {"base_optimizer_state": [[]], "base_optimizer_state_step": step},
    ],
)
def test_the_ranks_must_agree_wherever_their_optimizer_counts(cli, tmp_path, counter):
    for name, steps in {"same": (2, 2), "mixed": (2, 4)}.items():
        shares = [{"single_partition_of_fp32_groups": [torch.ones(2)], **counter(step)} for step in steps]
        write_tag(tmp_path / name, [{"weight": (4,)}], shares)
    assert values(tmp_path / "same") == {"weight": raw_bytes(torch.ones(4))}
    assert "different steps, 2 and 4" in error_of(cli, tmp_path / "mixed")["message"]


def test_the_pieces_of_two_saves_are_not_merged(cli, tmp_path):
    folder = tag(2, tmp_path)
    shutil.copy(optim_file(ZERO / "zero2/global_step4", 1), folder)
    assert error_of(cli, folder)["cause"] == "index_mismatch"
    assert cli("validate", folder).code == 1
    assert cli("convert", folder, tmp_path / "out.safetensors").code == 2


def test_trainer_folders_are_the_checkpoints_of_their_run(cli):
    rows = cli("ls", ZERO / "trainer", "--json").json["checkpoints"]
    assert [(Path(row["path"]).name, row["status"]) for row in rows] == [
        (f"checkpoint-{n}", "complete") for n in (2, 4)
    ]
    assert all("loss" in row["metrics"] for row in rows)


def test_a_trainer_folders_own_weights_are_its_model_unless_they_are_placeholders(tmp_path):
    folder = copy_of(ZERO / "trainer/checkpoint-2", tmp_path / "checkpoint-2")
    save_file({"gain": torch.empty(0), "scale": torch.ones(5)}, folder / "model.safetensors")
    assert described(folder) == TRUTH["trainer/checkpoint-2"]
    save_file({"gain": torch.ones(1)}, folder / "model.safetensors")
    assert values(folder) == {"gain": raw_bytes(torch.ones(1))}
    assert ckpttool.open(folder).resume_obstacle is None
    (folder / "global_step2/mp_rank_01_model_states.pt").touch()
    assert any("tensor parallelism" in note for note in ckpttool.open(folder).notes)


def test_a_lightning_folder_has_lightnings_counters(cli, tmp_path):
    for epoch, step in enumerate((2, 4)):
        outer = tmp_path / f"epoch={epoch}-step={step}.ckpt"
        inner = copy_of(ZERO / f"zero2/global_step{step}", outer / "checkpoint")
        (outer / "latest").write_text("checkpoint")
        client = {"pytorch-lightning_version": "2.6.6", "epoch": epoch, "global_step": step}
        edit(inner / MODEL_STATES, hyper_parameters={"width": 5}, **client)
    assert described(outer) == TRUTH["zero2/global_step4"]
    assert ckpttool.open(outer).config == {"width": 5}
    rows = cli("ls", tmp_path, "--json").json["checkpoints"]
    assert [(Path(row["path"]).suffix, row["step"], row["epoch"]) for row in rows] == [(".ckpt", 2, 0), (".ckpt", 4, 1)]


def test_a_run_with_a_number_in_its_name_is_not_one_checkpoint(cli, tmp_path):
    copy_of(ZERO / "zero2", tmp_path / "epoch_1")
    copy_of(ZERO / "zero3", tmp_path / "resnet_epoch_90")
    rows = cli("ls", tmp_path, "--json").json["checkpoints"]
    assert sorted(Path(row["path"]).name for row in rows) == ["global_step2", "global_step2", "global_step4"]


@pytest.mark.slow
def test_a_large_stage_3_save_converts_in_little_memory(cli, tmp_path):
    weight, out = torch.empty(8192, 9000).uniform_(), tmp_path / "out.safetensors"
    shares = [{"fp32_flat_groups": [part.clone()]} for part in weight.flatten().chunk(4)]
    folder = write_tag(tmp_path / "tag", [{"a.weight": weight.shape}], shares)
    assert peak_memory("convert", folder, out, "--to", "safetensors") < MEMORY_BOUND < weight.nbytes
    [written] = cli("inspect", out, "--hash", "--json").json["tensors"]
    assert written["sha256"] == hashlib.sha256(weight.numpy()).hexdigest()
    shutil.rmtree(tmp_path)
