"""Which logs are found, whose they are, and how their counts are matched. A wrong join deletes the best model."""

import json
import os

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import FIXTURES, copy_of
from support.log_files import events, mlflow_run, table, wandb_run
from support.run_folders import loop, save

import ckpttool
from ckpttool.adapters.common.logs import places
from ckpttool.adapters.common.logs.finding import given_logs

OURS = {100: 0.5, 200: 0.25, 300: 0.75}
THEIRS = {100: 0.125, 200: 0.875, 300: 0.375}
SCORED, UNSCORED = list(OURS.values()), [None] * 3
RUN_ID = "0123456789abcdef0123456789abcde"


def scores(folder, metric="val_loss", **options):
    return [entry.metrics.get(metric) for entry in ckpttool.ls(folder, **options).checkpoints]


def codes(folder, **options):
    notes = ckpttool.ls(folder, **options).notes
    return {code for note in notes if (code := getattr(note, "code", "")).startswith(("log", "several"))}


def steps(folder):
    return loop(folder, UNSCORED)


def epochs(folder, numbers, name="epoch_{}.pt", facts=lambda number: {}):
    for number in numbers:
        save(folder / name.format(number), number / 100, **facts(number))
    return folder


def json_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


WRITERS = {
    "results.csv": table,
    "logs/training.log": table,
    "whatever/numbers.tsv": table,
    "log.txt": lambda path, values: json_lines(path, [{"iter": s, "val_loss": v} for s, v in values.items()]),
    "20260105_093000/vis_data/x.json": lambda path, values: json_lines(
        path, [{"step": s, "val_loss": v} for s, v in values.items()]
    ),
    "monitor/val_loss.series.txt": lambda path, values: (
        path.parent.mkdir(exist_ok=True),
        path.write_text("".join(f"{s} {v}\n" for s, v in values.items())),
    ),
    "runs/Jan05_09-30-00_host": lambda path, values: events(path, {"val_loss": values}),
    f"mlruns/0/{RUN_ID}0": lambda path, values: mlflow_run(path, {"val_loss": values}),
    "wandb/run-20260105_093000-abc": lambda path, values: wandb_run(
        path, [{"_step": s, "val_loss": v} for s, v in values.items()]
    ),
}


@pytest.mark.parametrize("where", WRITERS)
def test_a_log_is_found_in_the_run_or_beside_it_and_can_be_given(tmp_path, where):
    for home, run in (("one", "one"), ("two", "two/saved")):
        steps(tmp_path / run)
        WRITERS[where](tmp_path / home / where, OURS)
        assert scores(tmp_path / run) == scores(tmp_path / home) == SCORED
    assert scores(steps(tmp_path / "three"), metrics_file=tmp_path / "one" / where.split("/")[0]) == SCORED


def test_logs_are_found_from_inside_the_checkpoints_folder(tmp_path, monkeypatch):
    table(tmp_path / "logs/results.csv", OURS)
    monkeypatch.chdir(steps(tmp_path / "ckpt"))
    assert scores(".") == SCORED


@pytest.mark.parametrize("where", ["metrics.csv", "runs/Jan05_09-30-00_host", f"mlruns/0/{RUN_ID}0"])
@pytest.mark.parametrize("names", [("a", "b"), ("checkpoints/a", "checkpoints/b"), ("ckpt_a", "ckpt_b")])
def test_a_log_above_several_experiments_is_none_of_theirs(tmp_path, where, names):
    WRITERS.get(where, table)(tmp_path / where, OURS)
    for name in names:
        steps(tmp_path / name)
    assert scores(tmp_path) == UNSCORED * 2
    assert scores(tmp_path / names[0]) == UNSCORED
    assert codes(tmp_path / names[0]) == {"log_unowned"}


@pytest.mark.parametrize(
    ("run", "log"),
    [("checkpoints/{}", "runs/{}/metrics.csv"), ("ckpt_{}", "logs_{}/metrics.csv"), ("{}", "logs/{}.csv")],
)
def test_an_experiment_has_the_log_of_its_own_name(tmp_path, run, log):
    for name, values in (("small", OURS), ("large", THEIRS)):
        steps(tmp_path / run.format(name))
        table(tmp_path / log.format(name), values)
    assert scores(tmp_path / run.format("small")) == SCORED
    assert scores(steps(tmp_path / run.format("huge"))) == UNSCORED


@pytest.mark.parametrize(
    ("run", "log"),
    [("exp7", "exp8/metrics.csv"), ("small", "logs/large/metrics.csv"), ("ckpt_a", "logs_b/metrics.csv")],
)
def test_the_log_of_an_experiment_whose_checkpoints_are_gone_is_not_taken(tmp_path, run, log):
    table(tmp_path / log, THEIRS)
    assert scores(steps(tmp_path / run)) == UNSCORED


def test_an_older_experiment_with_its_own_log_changes_nothing(tmp_path):
    steps(tmp_path / "old/checkpoints")
    table(tmp_path / "old/metrics.csv", THEIRS)
    assert scores(steps(tmp_path / "checkpoints")) == UNSCORED
    table(tmp_path / "metrics.csv", OURS)
    assert scores(tmp_path / "checkpoints") == SCORED


def test_folds_in_one_folder_do_not_share_a_log(tmp_path):
    for fold in (0, 1):
        loop(tmp_path, UNSCORED, f"fold{fold}_step_{{}}.pt")
    table(tmp_path / "metrics.csv", THEIRS)
    assert set(scores(tmp_path)) == {None}
    table(tmp_path / "fold1.csv", OURS)
    found = {entry.name: entry.metrics for entry in ckpttool.ls(tmp_path).checkpoints}
    assert (found["fold0_step_200.pt"], found["fold1_step_200.pt"]) == ({}, {"val_loss": 0.25})


def test_a_table_of_several_trainings_is_not_used(tmp_path):
    (steps(tmp_path) / "metrics.csv").write_text("seed,step,val_loss\n0,100,0.5\n0,200,0.4\n1,100,0.1\n1,200,0.9\n")
    assert (scores(tmp_path), codes(tmp_path)) == (UNSCORED, {"several_trainings"})


@pytest.mark.parametrize("name", ["metrics.csv", "digits.csv"])
def test_a_log_that_the_checkpoints_contradict_is_another_trainings(tmp_path, name):
    loop(tmp_path, SCORED)
    (tmp_path / name).write_text("step,val_loss,val_acc\n100,0.9,0.1\n200,0.8,0.2\n300,0.7,0.3\n")
    assert (scores(tmp_path, "val_acc"), codes(tmp_path)) == (UNSCORED, {"log_foreign"})
    assert scores(tmp_path, "val_acc", metrics_file=tmp_path / name) == [0.1, 0.2, 0.3]


def test_recorded_scores_choose_among_trackers_runs(tmp_path):
    for index, values in enumerate((THEIRS, OURS)):
        mlflow_run(tmp_path / f"mlruns/0/{RUN_ID}{index}", {"val_loss": values, "val/acc": dict.fromkeys(OURS, index)})
    assert (scores(steps(tmp_path / "ckpt")), codes(tmp_path)) == (UNSCORED, {"log_unowned"})
    with pytest.raises(ckpttool.RefusedError, match="more than one training"):
        scores(tmp_path, metrics_file=tmp_path / "mlruns")
    assert scores(loop(tmp_path / "ckpt", SCORED), "val/acc") == [1, 1, 1]


def test_a_training_loss_of_one_batch_contradicts_nothing(tmp_path):
    for step in OURS:
        save(tmp_path / f"step_{step}.pt", step=step, loss=step / 7)
    (tmp_path / "log.csv").write_text("step,loss,val_loss\n100,3,0.5\n200,2,0.25\n300,4,0.75\n")
    assert scores(tmp_path) == SCORED


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("args.json", '{"step": 100, "val_loss": 9}'),
        ("eval_results.json", '{"step": 100, "val_loss": 9}'),
        ("report.json", json.dumps({"saves": [{"step": s, "val_loss": 9} for s in OURS]}, indent=1)),
        ("payments.csv", "step,amount\n100,5\n100,6\n200,7\n"),
        ("train.log", "step 100, val_loss 0.5\nstep 200, val_loss 0.4\n"),
        ("notes.csv", "\0\xff\1"),
    ],
)
def test_what_only_looks_like_a_log(tmp_path, name, text):
    (steps(tmp_path) / name).write_text(text)
    listed = ckpttool.ls(tmp_path)
    assert ([entry.metrics for entry in listed.checkpoints], listed.notes) == ([{}] * 3, ())


@pytest.mark.parametrize("folders", [("tb", "tb"), ("tb/20260105-0930", "tb/20260106-1100")])
def test_a_restart_replaces_the_steps_that_it_trained_again(tmp_path, folders):
    events(tmp_path / folders[0], {"val_loss": {100: 0.5, 200: 0.125, 300: 0.0625}, "acc": {300: 0.5}})
    events(tmp_path / folders[1], {"val_loss": {200: 0.25, 250: 0.5, 300: 0.75}}, began=2000)
    assert (scores(steps(tmp_path / "checkpoint")), scores(tmp_path, "acc")) == (SCORED, UNSCORED)


def test_a_checkpoint_from_before_a_restart_keeps_its_own_row(tmp_path):
    events(tmp_path, {"val_loss": OURS})
    events(tmp_path, {"val_loss": {200: 0.375, 300: 0.125}}, began=2000)
    os.utime(steps(tmp_path) / "step_300.pt", (1500, 1500))
    assert scores(tmp_path) == [0.5, 0.375, 0.75]


def test_two_starts_from_the_beginning_may_be_two_trainings(tmp_path):
    events(tmp_path / "runs/Jan05_09-30-00_host", {"val_loss": OURS})
    events(tmp_path / "runs/Jan06_09-30-00_host", {"val_loss": THEIRS}, began=2000)
    assert (scores(steps(tmp_path / "ckpt")), codes(tmp_path)) == (UNSCORED, {"log_unowned"})


def test_a_start_that_failed_at_once_is_no_rival(tmp_path):
    events(tmp_path / "runs/Jan05_09-30-00_host", {"loss": {1: 9, 2: 8}})
    events(tmp_path / "runs/Jan06_09-30-00_host", {"loss": {1: 9, 2: 8}, "val_loss": OURS}, began=2000)
    assert scores(steps(tmp_path / "ckpt")) == SCORED


def test_a_table_that_a_restart_went_on_with(tmp_path):
    text = "step,loss,val_loss\n100,1,0.5\n200,1,0.1\n300,1,0.1\n200,2,0.25\n300,2,\n"
    (steps(tmp_path) / "metrics.csv").write_text(text)
    assert scores(tmp_path) == [0.5, 0.25, None]


def test_train_and_validation_folders_with_a_purge(tmp_path):
    events(tmp_path / "logs/train", {"loss": THEIRS})
    events(tmp_path / "logs/validation", {"loss": {100: 0.5, 200: 0.125, 300: 0.0625}})
    events(tmp_path / "logs/validation", {"loss": {200: 0.25}}, began=2000, purge_step=101)
    steps(tmp_path)
    assert (scores(tmp_path, "validation/loss"), scores(tmp_path, "train/loss")) == (
        [0.5, 0.25, None],
        [*THEIRS.values()],
    )


def test_train_and_validation_tables(tmp_path):
    table(tmp_path / "train_log.csv", THEIRS, metric="loss")
    table(tmp_path / "val_log.csv", OURS, metric="loss")
    assert scores(steps(tmp_path), "val/loss") == SCORED


@pytest.mark.parametrize(
    ("saved", "logged", "rows"),
    [
        ([0, 1, 2], [0, 2], [0, 1, 2]),
        ([1, 2, 3], [1, 3], [1, 2, 3]),
        ([0, 1, 2], [1, 3], [1, 2, 3]),
        ([1, 2, 3], [0, 2], [0, 1, 2]),
        ([5, 10], [0, 9], [4, 9]),
        ([5, 10], [1, 12], [5, 10]),
        ([3, 9], [0, 9], [3, 9]),
        ([1, 2], [1, 3], None),  # What a prune leaves of 0, 1 and 2.
        ([2, 4], [1, 5], None),
        ([0, 5, 10], [1, 12], None),
        ([0, 1, 2, 3], [1, 3], None),
        ([3, 7], [0, 9], None),
        ([4, 9, 14], [1, 17], None),
    ],
)
def test_whether_epochs_count_from_0_or_1(tmp_path, saved, logged, rows):
    run, values = epochs(tmp_path / "run", saved), {row: row + 0.5 for row in range(logged[0], logged[1] + 1)}
    given = table(tmp_path / "elsewhere/far/away.csv", values, "epoch")
    for options in ({"metrics_file": given}, {}):
        assert scores(run, **options) == ([values[row] for row in rows] if rows else [None] * len(saved))
        assert codes(run, **options) == (set() if rows else {"log_offset_unknown"})
        table(run / "results.csv", values, "epoch")


@pytest.mark.parametrize("evidence", ["recorded", "named", "unlabelled"])
@pytest.mark.parametrize("is_given", [False, True])
def test_the_checkpoints_own_scores_settle_the_offset(tmp_path, evidence, is_given):
    losses = {row: round(0.9 - row * 0.0713, 4) for row in range(1, 10)}
    for epoch in (3, 6):
        loss = losses[epoch + 1]
        name = {"recorded": "", "named": f"-val_loss={loss:.2f}", "unlabelled": f"-{loss:.3f}"}[evidence]
        save(tmp_path / f"epoch={epoch}{name}.pt", epoch=epoch, **({} if name else {"val_loss": loss}))
    log = tmp_path / "results.csv"
    log.write_text("epoch,val_loss,val_acc\n" + "".join(f"{row},{loss},{row}\n" for row, loss in losses.items()))
    assert scores(tmp_path, "val_acc", metrics_file=log if is_given else None) == [4, 7]


def test_rows_one_step_off_need_a_reason(tmp_path):
    table(steps(tmp_path) / "metrics.csv", {step - 1: value for step, value in OURS.items()})
    assert (scores(tmp_path), codes(tmp_path)) == (UNSCORED, {"log_offset_unknown"})
    remedy = table(tmp_path / "far/x.txt", {f"step_{step}.pt": value for step, value in OURS.items()}, "checkpoint")
    assert scores(tmp_path, metrics_file=remedy) == SCORED


def test_a_name_one_step_above_the_recorded_step(tmp_path):
    for step in OURS:
        save(tmp_path / f"step_{step}.pt", step=step - 1)
    table(tmp_path / "metrics.csv", OURS)
    assert scores(tmp_path) == SCORED


def test_an_event_file_that_counts_steps_and_epochs(tmp_path):
    epochs(tmp_path, (1, 2, 3), facts=lambda epoch: {"epoch": epoch, "step": 2 * epoch})
    events(tmp_path, {"loss": {step: step for step in range(1, 7)}, "val_loss": dict(enumerate(SCORED, start=1))})
    assert (scores(tmp_path), scores(tmp_path, "loss")) == (SCORED, [2, 4, 6])


def test_validation_rows_that_give_the_epoch_as_their_step(tmp_path):
    epochs(tmp_path, (1, 2, 3), facts=lambda epoch: {"epoch": epoch, "step": 2 * epoch})
    pairs = (
        ({"epoch": e, "step": 2 * e, "loss": 1}, {"step": e, "val_loss": v}) for e, v in enumerate(SCORED, start=1)
    )
    json_lines(tmp_path / "scalars.json", [row for pair in pairs for row in pair])
    assert scores(tmp_path) == SCORED


def test_steps_that_begin_again_in_each_epoch_are_not_the_checkpoints(tmp_path):
    epochs(tmp_path, (1, 2, 3), facts=lambda epoch: {"epoch": epoch, "step": 50 * epoch})
    json_lines(tmp_path / "log.json", [{"epoch": e, "iter": 50, "val_loss": v} for e, v in enumerate(SCORED, start=1)])
    assert scores(tmp_path) == SCORED


def test_numbers_that_count_saves_are_not_steps(tmp_path):
    epochs(tmp_path, (0, 1, 2), "checkpoint_{}.pt")
    events(tmp_path, {"val_loss": {step: step for step in range(30)}})
    assert (scores(tmp_path), codes(tmp_path)) == (UNSCORED, {"log_offset_unknown"})
    names = [None, "checkpoint_0.pt", None, "checkpoint_2.pt"]
    json_lines(tmp_path / "result.json", [{"val_loss": n + 5, "checkpoint_dir_name": x} for n, x in enumerate(names)])
    assert scores(tmp_path) == [6, None, 8]


def test_a_table_of_paths_serves_several_experiments(tmp_path):
    paths = {f"/x/{run}/step_{step}.pt": v for run, own in (("a", OURS), ("b", THEIRS)) for step, v in own.items()}
    table(tmp_path / "results.csv", paths, "checkpoint")
    for name in "abc":
        steps(tmp_path / name)
    assert scores(tmp_path) == [*SCORED, *THEIRS.values(), *UNSCORED]


def test_wandbs_own_step_may_count_calls(tmp_path):
    run, place = loop(tmp_path / "ckpt", UNSCORED), tmp_path / "wandb/run-20260105_093000-abc"
    wandb_run(place, [{"val_loss": call} for call in range(120)])
    assert scores(run) == UNSCORED
    wandb_run(place, [{"val_loss": v, "trainer/global_step": s, "note": "x" * 40_000} for s, v in OURS.items()])
    (tmp_path / "wandb/latest-run").symlink_to(place)
    assert scores(run) == SCORED


def test_mlflows_deleted_runs_and_metrics_without_steps(tmp_path):
    mlflow_run(tmp_path / f"mlruns/0/{RUN_ID}0", {"val_loss": THEIRS}, stage="deleted")
    run = mlflow_run(tmp_path / f"mlruns/0/{RUN_ID}1", {"val_loss": OURS, "acc": [(0, 0.1), (0, 0.2)]})
    assert scores(steps(tmp_path / "ckpt")) == SCORED
    assert given_logs(run)[0].metrics == {"val_loss"}


def test_evaluations(tmp_path):
    np.savez(tmp_path / "evaluations.npz", timesteps=[100, 200], results=[[1, 2], [5, 7]], successes=[[0, 1], [1, 1]])
    assert scores(steps(tmp_path), "eval/mean_reward") == [1.5, 6, None]
    np.savez(tmp_path / "evaluations.npz", timesteps=[100], results=np.array([{}], dtype=object))
    assert "evaluations.npz" in ckpttool.ls(tmp_path).notes[0]


@pytest.mark.parametrize("kind", ["events", "wandb"])
def test_a_tracker_file_that_is_cut_short_or_changed(tmp_path, kind):
    rows = [{"_step": step, "val_loss": value} for step, value in OURS.items()]
    path = events(tmp_path, {"val_loss": OURS}) if kind == "events" else wandb_run(tmp_path / "run-abc", rows)
    data = path.read_bytes()
    path.write_bytes(data[:-3])
    assert list(given_logs(path)[0].rows) == [100, 200]
    path.write_bytes(data.replace(b"val_loss", b"val_lost", 1))
    with pytest.raises(ckpttool.DamagedError, match="checksum"):
        given_logs(path)


def test_a_given_folder_without_logs_is_an_error(tmp_path):
    with pytest.raises(ckpttool.UnreadableError, match="no log of scores"):
        scores(steps(tmp_path), metrics_file=tmp_path)


@pytest.mark.parametrize("stray", ["epoch=0-step=4.safetensors", "epoch_0.pt", "step_99.pt"])
def test_a_file_of_another_format_changes_no_other_score(tmp_path, stray):
    run = copy_of(FIXTURES / "lightning/version_0", tmp_path / "version_0")
    before = {entry.path: entry.metrics for entry in ckpttool.ls(run).checkpoints}
    (torch.save if stray.endswith(".pt") else save_file)({"fc.weight": torch.ones(2, 2)}, run / "checkpoints" / stray)
    assert before.items() <= {entry.path: entry.metrics for entry in ckpttool.ls(run).checkpoints}.items()


def test_the_search_is_bounded(tmp_path, monkeypatch):
    from ckpttool.adapters import probe

    for index in range(600):
        (tmp_path / f"photos_{index}/inner").mkdir(parents=True)
    table(tmp_path / "metrics.csv", OURS)
    run, listed, list_folder = steps(tmp_path / "ckpt"), [], probe.list_folder
    monkeypatch.setattr(probe, "list_folder", lambda path: (listed.append(path), list_folder(path))[1])
    assert (scores(run), len(listed) < 250) == (UNSCORED, True)


def test_the_runs_of_a_sweep_do_not_each_search_all_the_others(tmp_path, monkeypatch):
    from ckpttool.adapters import probe

    for index in range(30):
        save(tmp_path / f"checkpoints/trial{index}/step_1.pt", step=1)
    listed, list_folder = [], probe.list_folder
    monkeypatch.setattr(probe, "list_folder", lambda path: (listed.append(path), list_folder(path))[1])
    assert (len(scores(tmp_path)), len(listed) < 30 * 10) == (30, True)


@pytest.mark.parametrize("copy", ["last.pt", "export/step_300.pt", "best/step_200.pt"])
def test_a_copy_beside_the_checkpoints_folder_is_no_other_run(tmp_path, copy):
    table(tmp_path / "metrics.csv", OURS)
    save(tmp_path / copy)
    assert scores(steps(tmp_path / "checkpoints")) == SCORED


@pytest.mark.parametrize(("cut", "logged"), [(1, [100, 200, 300]), (2, [100, 200]), (7, [100, 200])])
def test_a_line_that_mlflow_is_still_writing(tmp_path, cut, logged):
    file = mlflow_run(tmp_path, {"val_loss": OURS}) / "metrics/val_loss"
    file.write_text(file.read_text()[:-cut])
    assert list(given_logs(tmp_path)[0].rows) == logged


@pytest.mark.parametrize(
    ("fixture", "logs", "home"),
    [
        ("nnabla/adam", ("*.series.txt",), "monitor"),
        ("emmental/three-files", ("log.json", "config.yaml", "*.log"), "."),
    ],
)
def test_a_frameworks_own_logs_away_from_its_checkpoints(tmp_path, fixture, logs, home):
    run = copy_of(FIXTURES / fixture, tmp_path / "saved")
    before = ckpttool.ls(run)
    (tmp_path / home).mkdir(exist_ok=True)
    for file in [file for pattern in logs for file in run.glob(pattern)]:
        file.rename(tmp_path / home / file.name)
    after = ckpttool.ls(run)
    assert any(entry.metrics for entry in before.checkpoints)
    assert [entry.metrics for entry in after.checkpoints] == [entry.metrics for entry in before.checkpoints]
    assert after.best == before.best


@pytest.mark.parametrize("name", ["step_{0}_2026.01.0{1}.pt", "step_{0}_176760540{1}.25.pt", "step_0.{1}k.pt"])
def test_a_decimal_in_a_name_that_is_no_score_contradicts_nothing(tmp_path, name):
    for step in OURS:
        save(tmp_path / name.format(step, step // 100), step=step)
    table(tmp_path / "log.csv", OURS)
    assert scores(tmp_path) == SCORED


@pytest.mark.parametrize("run", ["bert_small", "saved_bert/run"])
@pytest.mark.parametrize("count", [1, 6])
def test_the_logs_of_other_experiments_next_door_add_no_note(tmp_path, run, count):
    steps(tmp_path / "older")
    for index in range(count):
        table(tmp_path / f"logs_gpt{index}/metrics.csv", THEIRS)
    (tmp_path / "logs_gpt0/events.out.tfevents.1.host").write_bytes(b"damaged" * 9)
    for losses in (UNSCORED, SCORED):
        assert (scores(loop(tmp_path / run, losses)), ckpttool.ls(tmp_path / run).notes) == (losses, ())


def test_a_log_next_door_that_has_the_recorded_scores_is_used(tmp_path):
    events(tmp_path / "tb_sweep", {"val_loss": OURS, "acc": THEIRS})
    assert scores(loop(tmp_path / "bert", SCORED), "acc") == list(THEIRS.values())


def test_every_run_of_a_sweep_has_its_log_though_the_search_has_to_stop(tmp_path, monkeypatch):
    monkeypatch.setattr(places, "_MOST_LISTINGS", 10)
    for index in range(40):
        loop(tmp_path / f"checkpoints/exp{index}", [None])
        table(tmp_path / f"runs/exp{index}/metrics.csv", {100: index + 0.5})
    assert sorted(scores(tmp_path)) == [index + 0.5 for index in range(40)]


def test_a_log_above_a_large_sweep_is_no_run_s(tmp_path):
    table(tmp_path / "metrics.csv", OURS)
    for index in range(15):
        loop(tmp_path / f"checkpoints/exp{index}", [None])
    assert set(scores(tmp_path)) == {None}
