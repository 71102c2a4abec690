"""`prune --keep-optimizer`: which saves are stripped, and what they are afterwards."""

import argparse
import hashlib
import os
import shutil

import pytest
import torch
from support import FIXTURES
from support.run_folders import aged, contents, names
from support.stripping import listed, resumable
from support.trainings import RUINS, Walk, series, write

import ckpttool
from ckpttool import Policy


def strip(folder, count=1, trash=None, **rules):
    return ckpttool.prune(folder, Policy(keep_optimizer=count, **rules), recursive=True, trash=trash, apply=True)


def beside(folder, numbers, state="optimizer_{}.pt"):
    walk = Walk()
    for number in numbers:
        write(folder / f"model_step{number}.pt", {"model": walk.advance(), "step": number})
        write(folder / state.format(f"step{number}"), walk.optimizer())


def test_alone_it_strips_all_but_the_newest_and_deletes_nothing(tmp_path, cli):
    series(tmp_path, "epoch_{}.pt", range(4))
    (tmp_path / "epoch_0.pt").chmod(0o640)
    before, size = listed(tmp_path), ckpttool.ls(tmp_path).to_json()["bytes"]

    shown = cli("prune", tmp_path, "--keep-optimizer", 2, "--dry-run").out
    assert shown.count("  strip ") == 2 and len(resumable(tmp_path)) == 4
    assert cli("prune", tmp_path, "--keep-optimizer", 2).code == 2  # There is no terminal to ask on.
    done = cli("prune", tmp_path, "--keep-optimizer", 2, "--yes", "--json").json

    assert (len(done["keep"]), len(done["strip"]), done["delete"]) == (4, 2, [])
    assert done["bytes"] == size - ckpttool.ls(tmp_path).to_json()["bytes"]
    assert listed(tmp_path) == before and resumable(tmp_path) == ["epoch_2.pt", "epoch_3.pt"]
    assert names(tmp_path) == [f"epoch_{number}.pt" for number in range(4)]
    assert (tmp_path / "epoch_0.pt").stat().st_mode & 0o777 == 0o640
    assert list(torch.load(tmp_path / "epoch_0.pt")) == ["model", "args", "epoch"]
    assert cli("ls", tmp_path).out.count("stripped") == 2
    assert not strip(tmp_path, 2).strip


@pytest.mark.parametrize(
    "name",
    [
        *("emmental/three-files", "graphcore", "keras/run", "lightning", "hf/trainer"),
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("burn", "nnabla", "checkpointer", "trainers/verl")),
    ],
)
def test_a_framework_s_run_is_listed_as_before(tmp_path, name):
    run = shutil.copytree(FIXTURES / name, tmp_path / "run", symlinks=True)
    before = listed(run)
    plan = strip(run, 0)
    assert plan.strip and listed(run) == before
    for each in plan.strip:
        assert not ckpttool.open(each.path).by_role("optimizer")
        assert ckpttool.validate(each.path).ok and not ckpttool.validate(each.path, resumable=True).ok


def test_a_best_save_is_stripped_and_a_pinned_named_or_linked_one_is_not(tmp_path):
    walk = Walk()
    for epoch, loss in enumerate([5, 1, 4, 3, 2, 6]):
        walk.save(tmp_path / f"epoch_{epoch}.pt", epoch=epoch, val_loss=float(loss))
    shutil.copy2(tmp_path / "epoch_1.pt", tmp_path / "best.pt")
    shutil.copy2(tmp_path / "epoch_5.pt", tmp_path / "last.pt")
    (tmp_path / "last_checkpoint").write_text("epoch_2.pt")
    (tmp_path / "resume.pt").symlink_to("epoch_3.pt")
    before = listed(tmp_path)
    plan = strip(tmp_path, pin="epoch_0.pt")
    assert sorted(each.path.name for each in plan.strip) == ["best.pt", "epoch_1.pt", "epoch_4.pt"]
    assert listed(tmp_path) == before


def test_a_best_file_that_is_the_newest_save_stays_resumable(tmp_path):
    series(tmp_path, "epoch_{}.pt", range(3)).save(tmp_path / "best.pt", epoch=3)
    strip(tmp_path)
    assert resumable(tmp_path) == ["epoch_2.pt", "best.pt"]


@pytest.mark.parametrize("ruin", RUINS)
def test_a_ruined_save_is_not_relied_on(tmp_path, ruin):
    walk = series(tmp_path, "epoch_{}.pt", range(3))
    walk.save(tmp_path / "epoch_3.pt", epoch=3, spoil=RUINS[ruin])
    strip(tmp_path)
    assert resumable(tmp_path) == ["epoch_2.pt", "epoch_3.pt"]


def test_folds_are_not_stripped(tmp_path):
    for fold in range(4):
        Walk().save(tmp_path / f"checkpoint_{fold}.pt")
    plan = strip(tmp_path)
    assert not plan.strip and plan.skipped


def test_the_optimizer_s_own_count_is_still_evidence_afterwards(tmp_path):
    walk = Walk()
    for number in range(1, 6):
        counted = {"step": torch.tensor(10.0 * number)}
        walk.save(tmp_path / f"model_{number}.pt", spoil=lambda t, c=counted: t["optimizer"]["state"][0].update(c))
    assert len(strip(tmp_path).strip) == 4
    assert len(ckpttool.prune(tmp_path, Policy(keep=1)).delete) == 4


def test_a_companion_is_removed_and_its_mark_goes_with_the_save(tmp_path):
    beside(tmp_path, [1, 2, 3, 4])
    before = listed(tmp_path)
    strip(tmp_path, 2, pin="model_step1.pt")
    assert listed(tmp_path) == before and not (tmp_path / "optimizer_step2.pt").exists()

    write(tmp_path / "model_step5.pt", {"model": torch.load(tmp_path / "model_step4.pt")["model"], "step": 5})
    assert ckpttool.ls(tmp_path).checkpoints[-1].status == "incomplete"  # It lacks one, and has no mark.
    ckpttool.prune(tmp_path, Policy(keep=1), apply=True)
    assert names(tmp_path) == ["model_step4.pt", "model_step5.pt", "optimizer_step4.pt"]


def test_a_mark_does_not_vouch_for_a_later_save_of_the_same_name(tmp_path):
    beside(tmp_path, [1, 2, 3, 4])
    strip(tmp_path, pin=["model_step1.pt", "model_step2.pt"])
    write(tmp_path / "model_step3.pt", {"model": Walk().advance(), "step": 3})
    assert ckpttool.ls(tmp_path).checkpoints[2].status == "incomplete"


@pytest.mark.parametrize("name", ["graphcore", "emmental/three-files"])
def test_the_trash_has_the_originals_and_they_can_be_put_back(tmp_path, name):
    run = shutil.copytree(FIXTURES / name, tmp_path / "run")
    files, before = contents(run), resumable(run)
    strip(run, trash=tmp_path / "trash")
    assert resumable(run) != before
    shutil.copytree(tmp_path / "trash", run, dirs_exist_ok=True)
    assert resumable(run) == before and files.items() <= contents(run).items()


def test_a_stripped_folder_holds_no_foreign_file_and_keeps_its_time(tmp_path):
    run = aged(shutil.copytree(FIXTURES / "graphcore" / "run", tmp_path / "run"))
    going = [each.entry.path for each in ckpttool.prune(run, Policy(keep=1)).delete]
    times = [folder.stat().st_mtime_ns for folder in going]
    strip(run)
    assert [each.entry.path for each in ckpttool.prune(run, Policy(keep=1)).delete] == going != []
    assert [folder.stat().st_mtime_ns for folder in going] == times


@pytest.mark.parametrize(
    ("cause", "spoil"),
    [
        ("optimizer_holds_weights", lambda tree: tree["optimizer"]["state"][0].update(ax=torch.ones(16, 16))),
        ("optimizer_holds_weights", lambda t: t["optimizer"]["state"][2].update(z=t["model"]["b.weight"] * 0.9)),
        ("optimizer_holds_weights", lambda tree: tree["optimizer"]["param_groups"][0].update(anchor=torch.ones(3))),
        ("optimizer_holds_weights", lambda tree: tree.update(alpha=torch.optim.SGD([torch.ones(1)]))),
        ("unknown_optimizer", lambda tree: tree["optimizer"].update(master=[torch.ones(3)])),
        ("unknown_optimizer", lambda tree: tree["optimizer"].update(best_so_far=0.25)),
        ("unknown_optimizer", lambda tree: tree.update(optimizer={"latents": torch.ones(4, 4)})),
        ("unknown_optimizer", lambda tree: tree.update(opt_embedding=torch.ones(4, 4))),
    ],
)
def test_what_may_be_more_than_optimizer_state_is_skipped(tmp_path, cause, spoil):
    series(tmp_path, "epoch_{}.pt", range(3), spoil=spoil)
    before = contents(tmp_path)
    assert [each.cause for each in strip(tmp_path).skipped] == [cause] * 2
    assert contents(tmp_path) == before


def test_shared_shards_are_skipped_with_a_convert_line_that_works(tmp_path, cli):
    run = shutil.copytree(FIXTURES / "deepspeed" / "zero2", tmp_path / "run")
    before = contents(run)
    skipped = cli("prune", run, "--keep-optimizer", 1, "--yes", "--json").json["skipped"][0]
    assert skipped["cause"] == "shared_files" and contents(run) == before
    assert cli(*skipped["why"].partition("ckpttool ")[2].split()).code == 0


def test_a_hard_linked_file_is_skipped(tmp_path):
    series(tmp_path / "run", "epoch_{}.pt", range(3))
    os.link(tmp_path / "run" / "epoch_0.pt", tmp_path / "backup")
    plan = strip(tmp_path / "run")
    assert [each.cause for each in plan.skipped] == ["hard_linked"]
    assert resumable(tmp_path / "run") == ["epoch_0.pt", "epoch_2.pt"]


@pytest.mark.parametrize("name", ["epoch_{}.pt", "epoch_{}/model.pt"])
def test_a_file_whose_hash_is_listed_is_skipped(tmp_path, name):
    series(tmp_path, name, range(3))
    for file in (tmp_path / name.format(number) for number in range(3)):
        (file.parent / f"{file.name}.sha256").write_text(hashlib.sha256(file.read_bytes()).hexdigest())
    plan = strip(tmp_path)
    assert ([each.cause for each in plan.skipped], len(plan.strip)) == (["hash_listed"] * 2, 0)
    assert ckpttool.validate(tmp_path)


def test_a_damaged_original_stays_as_it_is_and_the_rest_go_on(tmp_path):
    series(tmp_path, "epoch_{}.pt", range(3))
    file = tmp_path / "epoch_0.pt"
    bias = torch.load(file)["model"]["a.bias"].numpy().tobytes()
    file.write_bytes(damaged := file.read_bytes().replace(bias, bias[::-1]))
    aged(file)
    with pytest.raises(ckpttool.CheckpointError) as raised:
        strip(tmp_path)
    assert raised.value.cause == "crc_mismatch" and file.read_bytes() == damaged
    assert resumable(tmp_path) == ["epoch_0.pt", "epoch_2.pt"] and len(names(tmp_path)) == 3


@pytest.mark.parametrize(("changed", "left"), [(0, [0, 2]), (2, [0, 1, 2])])
def test_a_save_written_since_the_plan_is_neither_stripped_nor_relied_on(tmp_path, changed, left):
    walk = series(tmp_path, "epoch_{}.pt", range(3))
    plan = ckpttool.prune(tmp_path, Policy(keep_optimizer=1))
    walk.save(tmp_path / f"epoch_{changed}.pt", epoch=changed, age=0)
    with pytest.raises(ckpttool.CheckpointError):
        plan.apply()
    assert resumable(tmp_path) == [f"epoch_{number}.pt" for number in left]


@pytest.mark.parametrize("manifest", [False, True])
def test_safetensors(tmp_path, cli, manifest):
    from safetensors.torch import load_file, save_file

    walk, run = Walk(), tmp_path / "run"
    run.mkdir()
    for step in (1, 2, 3):
        file = run / f"step_{step}.safetensors"
        if manifest:
            source = walk.save(tmp_path / "source.pt", step=step, val_loss=1 / step)
            assert cli("convert", source, file, "--to", "safetensors", "--include", "all").code == 0
        else:
            save_file({**walk.advance(), "optimizer.state.0.exp_avg": walk.noise((16, 16))}, file, {"note": "mine"})
    before = listed(run)
    assert len(strip(run).strip) == 2 and listed(run) == before
    assert sorted(load_file(run / "step_1.safetensors")) == ["a.bias", "a.weight", "b.weight"]
    assert manifest or ckpttool.open(run / "step_1.safetensors").metadata == {"note": "mine"}


@pytest.mark.parametrize("groups", [["backbone", "head"], [{"lr": 0.1}]])
@pytest.mark.parametrize("kind", [dict, argparse.Namespace])
def test_settings_that_have_param_groups_stay(tmp_path, kind, groups):
    settings = kind(state="train", param_groups=groups)
    series(tmp_path, "epoch_{}.pt", range(3), config=settings)
    assert len(strip(tmp_path).strip) == 2
    assert torch.load(tmp_path / "epoch_0.pt", weights_only=False)["config"] == settings


def test_settings_that_name_param_groups_make_no_save_resumable(tmp_path):
    write(tmp_path / "epoch_1.pt", {"model": Walk().advance(), "config": {"param_groups": ["backbone", "head"]}})
    assert resumable(tmp_path) == []


@pytest.mark.parametrize("whole", [True, False])
def test_a_pickled_optimizer_goes_where_the_model_has_its_parameters(tmp_path, whole):
    model = torch.nn.Linear(16, 16)
    optimizer = torch.optim.Adam(model.parameters())
    for epoch in range(3):
        model(torch.ones(16)).sum().backward()
        optimizer.step()
        tree = {"optimizer": optimizer, "model": model if whole else model.state_dict(), "epoch": epoch}
        write(tmp_path / f"epoch_{epoch}.pt", tree)
    before = listed(tmp_path)
    assert len(strip(tmp_path).strip) == 2 and listed(tmp_path) == before
    assert list(torch.load(tmp_path / "epoch_0.pt", weights_only=False)) == ["model", "epoch"]


@pytest.mark.parametrize("file", ["model", "optimizer"])
def test_a_tensor_that_is_only_named_like_state_stays(tmp_path, file):
    from safetensors.torch import save_file

    walk = Walk()
    for step in (1, 2, 3):
        weights, stray = walk.advance(), walk.noise((5, 7))
        if file == "model":
            save_file({**weights, "optimizer.v.weight": stray}, tmp_path / f"step_{step}.safetensors")
        else:
            (folder := tmp_path / f"step_{step}").mkdir()
            save_file(weights, folder / "model.safetensors")
            save_file({"0.exp_avg": walk.noise((16, 16)), "latents": stray}, folder / "optimizer.safetensors")
    before = contents(tmp_path)
    assert [each.cause for each in strip(tmp_path).skipped] == ["unknown_optimizer"] * 2
    assert contents(tmp_path) == before


def test_a_link_to_the_optimizer_s_file_keeps_it(tmp_path):
    walk = Walk()
    for step in (1, 2, 3):
        write(tmp_path / "run" / f"step_{step}" / "model.pt", walk.advance())
        write(tmp_path / "run" / f"step_{step}" / "optimizer.pt", walk.optimizer())
    (tmp_path / "release.pt").symlink_to("run/step_1/model.pt")
    (tmp_path / "resume.pt").symlink_to("run/step_2/optimizer.pt")
    promised = ckpttool.du(tmp_path / "run").policies[0]
    assert (promised.rules, promised.bytes) == ("--keep-optimizer 1", strip(tmp_path / "run").bytes)
    assert resumable(tmp_path / "run") == ["step_2", "step_3"]


def test_an_optimizer_with_no_state_is_not_relied_on(tmp_path):
    walk = series(tmp_path, "epoch_{}.pt", range(2))
    walk.save(tmp_path / "epoch_2.pt", epoch=2, spoil=lambda tree: tree["optimizer"]["state"].clear())
    assert [each.cause for each in strip(tmp_path).skipped] == ["newest_is_empty"] * 2
    assert [each.entry.name for each in strip(tmp_path, 2).strip] == ["epoch_0.pt"]


@pytest.mark.parametrize("pointer", ["latest.txt", "latest_checkpoint.txt", "last_ckpt"])
def test_a_plain_loop_s_pointer_file_keeps_its_save_resumable(tmp_path, pointer):
    series(tmp_path, "epoch_{}.pt", range(3))
    (tmp_path / pointer).write_text("/old/place/epoch_1.pt\n")
    strip(tmp_path)
    assert resumable(tmp_path) == ["epoch_1.pt", "epoch_2.pt"]


def test_the_total_of_ls_leaves_out_a_symbolic_link(tmp_path):
    series(tmp_path, "epoch_{}.pt", range(2))
    size = sum(file.stat().st_size for file in tmp_path.iterdir())
    (tmp_path / "last.pt").symlink_to("epoch_1.pt")
    assert ckpttool.ls(tmp_path).to_json()["bytes"] == size
