"""A save is all that shares a counter, and is judged by its siblings."""

import pickle

import pytest
import torch
from support import FIXTURES, copy_of, cut_in_half
from support.run_folders import aged, contents
from support.trainings import RUINS, Walk, going, series, write

import ckpttool
from ckpttool import Policy

LAYOUTS = {
    "beside": ("model_step{}.pt", "optimizer_step{}.pt"),
    "padded": ("model{:06}.pt", "opt{:06}.pt"),
    "suffix": ("run-step{}.pt", "run-step{}-state.pt"),
    "sibling folders": ("models/net_step{}.pth", "states/{}.state"),
    "subfolder": ("step_{}.pt", "optimizer/step_{}.pt"),
}


def statuses(folder):
    return [entry.status for entry in ckpttool.ls(folder).checkpoints]


def split_run(folder, leader, state):
    walk = Walk()
    for step in (100, 200, 300):
        walk.save(folder / leader.format(step), bare=True)
        write(folder / state.format(step), {"optimizer": walk.optimizer(), "step": step})
    return [(folder / leader.format(step), folder / state.format(step)) for step in (100, 200, 300)]


@pytest.mark.parametrize("names", LAYOUTS.values(), ids=LAYOUTS)
def test_state_beside_the_weights_is_part_of_the_save(tmp_path, names):
    saves = split_run(tmp_path, *names)
    entries = ckpttool.ls(tmp_path).checkpoints
    assert [(e.path, set(e.files), e.step, e.resumable) for e in entries] == [
        (each[0], set(each), step, True) for each, step in zip(saves, (100, 200, 300), strict=True)
    ]
    assert entries[0].bytes == sum(file.stat().st_size for file in saves[0])
    opened = ckpttool.open(saves[0][0])
    assert (list(opened.by_role()), len(opened.by_role("optimizer"))) == (["a.weight", "a.bias", "b.weight"], 3)
    assert ckpttool.validate(tmp_path, resumable=True)
    ckpttool.prune(
        tmp_path, Policy(keep=1), patterns=[saves[0][0].name.replace("100", "{step}").replace("000", "")], apply=True
    )
    assert set(contents(tmp_path)) == {file.relative_to(tmp_path).as_posix() for file in saves[2]}


@pytest.mark.parametrize("names", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize(
    ("part", "damage", "status"), [(1, "lost", "incomplete"), (0, "lost", "incomplete"), (1, "cut", "damaged")]
)
def test_the_last_whole_save_stays_when_the_newest_is_not(tmp_path, names, part, damage, status):
    saves = split_run(tmp_path, *names)
    saves[2][part].unlink() if damage == "lost" else cut_in_half(saves[2][part])
    assert (statuses(tmp_path), ckpttool.latest(tmp_path).path) == (["complete", "complete", status], saves[1][0])
    assert [each.entry.path for each in ckpttool.prune(tmp_path, Policy(keep=1)).delete] == [saves[0][0]]


def test_weights_open_and_convert_beside_a_damaged_optimizer(tmp_path, cli):
    leader, state = split_run(tmp_path, *LAYOUTS["beside"])[0]
    cut_in_half(state)
    assert ckpttool.open(leader).parameters
    codes = [
        cli(*each).code
        for each in (("inspect", leader), ("convert", leader, tmp_path / "out.safetensors"), ("validate", leader))
    ]
    assert codes == [0, 0, 1]


def test_a_whole_save_converts_with_its_state(tmp_path, cli):
    leader, _ = split_run(tmp_path / "run", *LAYOUTS["beside"])[0]
    assert cli("convert", leader, tmp_path / "all.pt", "--include", "all").code == 0
    assert len(ckpttool.open(tmp_path / "all.pt").by_role("optimizer")) == 3
    assert cli("diff", leader, tmp_path / "all.pt", "--include", "all").code == 0


def test_parts_that_only_some_saves_have_are_not_missed(tmp_path):
    walk = series(tmp_path, "step_{}.pt", range(1, 8), counter="step", bare=True)
    for step in (1, 4):
        write(tmp_path / f"optimizer_step_{step}.pt", walk.optimizer())
    assert set(statuses(tmp_path)) == {"complete"}


def test_an_average_is_a_companion_unless_it_is_scored_by_itself_or_a_single_export(tmp_path):
    for folder, epochs, facts in (
        ("twin", (1, 2, 3), {}),
        ("scored", (1, 2, 3), {"val_acc": 0.5}),
        ("export", (1,), {}),
    ):
        series(tmp_path / folder, "epoch_{}.pt", (1, 2, 3))
        series(tmp_path / folder, "epoch_{}-EMA.pt", epochs, **facts)
    assert [len(run.entries) for run in ckpttool.ls(tmp_path).runs] == [4, 6, 3]
    assert ckpttool.latest(tmp_path / "twin").path.name == "epoch_3.pt"
    average = ckpttool.open(tmp_path / "twin/epoch_3.pt").state_dict("ema")
    assert torch.equal(average["a.weight"], torch.load(tmp_path / "twin/epoch_3-EMA.pt")["model"]["a.weight"])


@pytest.mark.parametrize("names", [("fold0_epoch{}.pt", "fold1_epoch{}.pt"), ("resnet_epoch{}.pt", "vit_epoch{}.pt")])
def test_models_that_merely_share_an_epoch_stay_apart(tmp_path, names):
    series(tmp_path, names[0], (1, 2, 3))
    series(tmp_path, names[1], (1, 2), Walk(8))
    assert (statuses(tmp_path), len(going(tmp_path))) == (["complete"] * 5, 3)


def test_unknown_names_that_were_written_in_step_are_one_save(tmp_path):
    walks = {"unet": Walk(), "textenc": Walk(8)}
    for step in (1, 2, 3):
        for delay, (name, walk) in enumerate(walks.items()):
            if (step, name) != (3, "textenc"):
                walk.save(tmp_path / f"{name}_step{step}.pt", step=step, age=9000 - step * 1000 - delay)
    assert (statuses(tmp_path), going(tmp_path)) == (
        ["complete", "complete", "incomplete"],
        ["textenc_step1.pt", "unet_step1.pt"],
    )


def test_data_under_a_name_for_state_is_no_companion(tmp_path):
    series(tmp_path, "step_{}.pt", (1, 2), counter="step")
    for step in (1, 2):
        write(tmp_path / f"states_step_{step}.pt", {"hidden": torch.ones(3, 3)})
        (tmp_path / f"results_step_{step}.pkl").write_bytes(pickle.dumps({"x": 1}))
    assert going(tmp_path) == ["step_1.pt"]


def test_a_marker_says_that_a_save_did_not_finish(tmp_path):
    series(tmp_path, "epoch={}.ckpt", (1, 2, 3))
    (tmp_path / "epoch=3-unfinished").touch()
    assert (statuses(tmp_path), going(tmp_path)) == (["complete", "complete", "incomplete"], ["epoch=1.ckpt"])


def test_a_folder_that_lacks_a_file_of_its_siblings(tmp_path):
    split_run(tmp_path, "step_{}/model.pt", "step_{}/optimizer.pt")[2][1].unlink()
    assert "no optimizer.pt" in ckpttool.ls(tmp_path).checkpoints[2].why


def test_dated_folders_are_in_the_order_of_their_dates(tmp_path):
    series(tmp_path, "2026-01-{:02}_10-33-20/checkpoint.pt", (9, 10, 11), counter=None)
    assert (ckpttool.latest(tmp_path).path.name, going(tmp_path)) == ("2026-01-11_10-33-20", [])


def test_the_optimizers_own_count_shows_what_a_bare_number_is(tmp_path):
    walk = Walk()
    for step in (0, 100, 200):
        for name in ("model", "ema_0.9999_"):
            walk.save(tmp_path / f"{name}{step:06}.pt", bare=True)
        write(tmp_path / f"opt{step:06}.pt", {"state": {0: {"step": torch.tensor(step + 1.0)}}, "param_groups": []})
    assert (ckpttool.latest(tmp_path).path.name, len(going(tmp_path))) == ("model000200.pt", 6)


def test_last_files_that_play_different_parts_are_one_save(tmp_path):
    for name, age in (("latest_net_G.pth", 20), ("latest_net_D.pth", 10)):
        Walk().save(tmp_path / name, bare=True, age=age)
    assert [(each.name, len(each.files)) for each in ckpttool.ls(tmp_path).checkpoints] == [("latest_net_G.pth", 2)]


@pytest.mark.parametrize(
    ("name", "fold", "options"),
    [
        ("resnet50d_epoch{}.pt", 1, {}),
        ("resnet50_dec_epoch{}.pt", 2, {}),
        ("resnet50_ema_epoch{}.pt", 1, {"age": 10 * 86_400}),
        ("resnet50_dec_epoch{}.pt", 1, {"val_acc": 0.99}),
        ("resnet50_ema_epoch{}_acc0.99.pt", 1, {}),
    ],
)
def test_another_training_is_no_companion_whatever_its_name(tmp_path, name, fold, options):
    series(tmp_path, "resnet50_epoch{}.pt", (1, 2, 3), Walk(fold=1))
    series(tmp_path, name, (1, 2), Walk(fold=fold), **options)
    assert (set(statuses(tmp_path)), name.format(2) in going(tmp_path)) == ({"complete"}, False)


@pytest.mark.parametrize("other", ["epoch_{}_ema.pt", "optimizer_epoch_{}_rank1.pt"])
def test_a_part_that_is_no_longer_written_is_no_longer_missed(tmp_path, other):
    walk = series(tmp_path, "epoch_{}.pt", range(1, 7))
    for epoch in (2, 3):
        write(tmp_path / other.format(epoch), walk.weights if "ema" in other else walk.optimizer())
    assert (set(statuses(tmp_path)), ckpttool.latest(tmp_path).path.name) == ({"complete"}, "epoch_6.pt")
    assert (other.format(3) in going(tmp_path)) == ("optimizer" in other)


def test_an_average_that_once_scores_better_is_never_a_companion(tmp_path):
    for name, best in (("model", 0.52), ("model_ema", 0.99)):
        walk = Walk()
        for epoch, score in enumerate((0.51, best, 0.53)):
            walk.save(tmp_path / f"{name}_epoch{epoch}_acc{score}.pt", epoch=epoch)
    assert ckpttool.best(tmp_path).path.name == "model_ema_epoch1_acc0.99.pt"


def test_a_lone_file_without_training_state_is_no_companion(tmp_path):
    series(tmp_path, "policy_epoch{}.pt", (1, 2, 3))
    write(tmp_path / "states_epoch2.pt", {"note": "collected by hand"})
    assert going(tmp_path) == ["policy_epoch1.pt", "policy_epoch2.pt"]


def test_a_model_that_has_lost_a_head_for_good_is_sound_again(tmp_path):
    walk = series(tmp_path, "epoch_{}.pt", (1, 2))
    del walk.weights["b.weight"]
    series(tmp_path, "epoch_{}.pt", (3, 4, 5), walk)
    assert ckpttool.latest(tmp_path, valid=True).path.name == "epoch_5.pt"


def test_a_base_model_in_the_run_is_never_its_newest_sound_save(tmp_path):
    series(tmp_path, "epoch_{}.pt", (1, 2), spoil=RUINS["NaN in b.weight"])
    Walk().save(tmp_path / "pretrained_backbone.pt", bare=True)
    assert not ckpttool.latest(tmp_path, valid=True).found


def test_pointer_files(tmp_path):
    split_run(tmp_path, "global_step_{}/model.pt", "global_step_{}/optimizer.pt")
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("200\n")
    (tmp_path / "last_checkpoint").write_text("C:\\old\\global_step_100\r\n")
    assert (statuses(tmp_path), going(tmp_path)) == (["complete", "complete", "incomplete"], [])


@pytest.mark.parametrize("trainer", ["basicsr", "kohya", "nemo_ema", "vits", "stable_baselines3"])
def test_trainers_saves_go_whole(tmp_path, trainer):
    run = aged(copy_of(FIXTURES / "trainers" / trainer, tmp_path / "run"))
    saves = [entry for entry in ckpttool.ls(run).checkpoints if entry.is_own and entry.status == "complete"]
    assert all(len(entry.files) > 1 for entry in saves)
    ckpttool.prune(run, Policy(keep=1), apply=True)
    assert [{file.exists() for file in entry.files} for entry in (saves[0], saves[-1])] == [{False}, {True}]


def test_last_and_final_come_after_best_whichever_was_written_later(tmp_path):
    walk = Walk()
    for name, age in (("best.pt", 10), ("last.pt", 20), ("final.pt", 30)):
        walk.save(tmp_path / name, bare=True, age=age)
    assert [entry.kind for entry in ckpttool.ls(tmp_path).checkpoints] == ["best", "last", "final"]


def test_a_score_that_a_name_holds_negated_does_not_make_the_worst_win(tmp_path, cli):
    for metric in ("val_loss", "val_wer"):
        for epoch, value in enumerate((-0.9, -0.4, -0.6)):
            Walk().save(tmp_path / metric / f"epoch_{epoch}_{metric}={value}.pt", epoch=epoch)
    assert ckpttool.best(tmp_path / "val_wer").path.name == "epoch_1_val_wer=-0.4.pt"
    assert cli("best", tmp_path / "val_loss", "--json").json["error"]["cause"] == "mode_needed"
    assert ckpttool.best(tmp_path / "val_loss", mode="max").path.name == "epoch_1_val_loss=-0.4.pt"


def test_a_very_deep_tree_is_a_note(tmp_path):
    series(tmp_path, "epoch_{}.pt", (1,))
    (tmp_path / ("d/" * 300)).mkdir(parents=True)
    assert ckpttool.ls(tmp_path).notes[0].code == "too_deep"
