"""Which saves are of one training, and how sure that is."""

import runpy
import shlex

import pytest
import torch
from support import ROOT
from support.trainings import Walk, going, series, write

import ckpttool
from ckpttool import Policy


def skipped(folder, **options):
    return [doubt.cause for doubt in ckpttool.prune(folder, Policy(keep=1), **options).skipped]


@pytest.mark.parametrize(
    ("name", "options", "level"),
    [
        ("epoch_{}.pt", {}, "recorded"),
        ("model_{}.pt", {}, "recorded"),
        ("checkpoint_{}.pt", {"counter": "step"}, "recorded"),
        ("epoch_{}.pt", {"bare": True}, "named"),
        ("checkpoint_{}.pt", {"counter": None}, "named"),
    ],
)
def test_levels(tmp_path, cli, name, options, level):
    series(tmp_path, name, range(1, 5), **options)
    plan = cli("prune", tmp_path, "--keep", 1, "--dry-run", "--json").json
    assert ([each["evidence"] for each in plan["delete"]], plan["skipped"]) == ([level] * 3, [])
    assert f"one training ({level}: " in cli("prune", tmp_path, "--keep", 1, "--dry-run").out


@pytest.mark.parametrize(
    ("cause", "make", "facts"),
    [
        ("unrelated_values", lambda k, base: Walk(), {}),
        ("other_model", lambda k, base: Walk(8 * (k + 1)), {}),
        ("other_settings", lambda k, base: Walk(base=base, fold=k), {}),
        ("other_settings", lambda k, base: Walk(base=base, num_train_epochs=k), {}),
        ("same_step", lambda k, base: Walk(base=base), {"step": 900}),
        ("no_path", lambda k, base: Walk(base=base), {}),
    ],
)
def test_look_alikes_stay_until_the_pattern_that_is_offered_is_given(tmp_path, cli, cause, make, facts):
    base = Walk()
    files = [make(k, base).save(tmp_path / f"run/checkpoint_{k}.pt", **facts) for k in range(4)]
    plan = cli("prune", tmp_path, "--recursive", "--keep", 1, "--dry-run", "--json").json
    (doubt,) = plan["skipped"]
    assert (plan["delete"], doubt["cause"], doubt["files"]) == ([], cause, list(map(str, files)))
    assert doubt["bytes"] == sum(file.stat().st_size for file in files)
    assert "--pattern" in cli("prune", tmp_path, "--delete-all", "--yes").out
    told = cli(
        "prune", tmp_path, "--keep", 1, "--yes", "--json", *shlex.split(doubt["why"].rpartition("give ")[2])
    ).json
    assert ([each["evidence"] for each in told["delete"]], told["note_codes"]) == (
        ["declared"] * 3,
        ["pattern_contradicted"],
    )


def test_counters_that_fall_as_the_names_rise(tmp_path):
    walk = Walk()
    for k, epoch in ((2, 12), (0, 18), (1, 31)):
        walk.save(tmp_path / f"checkpoint_{k}.pt", epoch=epoch)
    assert (going(tmp_path), skipped(tmp_path)) == ([], ["counters_disagree"])


def test_data_is_never_pruned_even_if_it_drifts_and_records_its_step(tmp_path):
    walk = Walk()
    for step in range(4):
        write(tmp_path / f"step_{step}.pt", {"positions": walk.advance()["a.weight"], "step": step})
    assert (going(tmp_path), skipped(tmp_path)) == ([], ["no_model"])


def test_two_saves_need_a_plain_name(tmp_path):
    for name in ("epoch_{}.pt", "gpt_step{}.pt", "bert_ep{}.pt", "checkpoint_{}.pt"):
        series(tmp_path / name[:4], name, (3, 5), bare=True)
    assert going(tmp_path, recursive=True) == ["epoch_3.pt", "gpt_step3.pt"]
    assert skipped(tmp_path, recursive=True) == ["too_few"] * 2


@pytest.mark.parametrize("second", ["wider", "from scratch", "from the same base"])
def test_a_folder_that_was_used_again_keeps_both_trainings(tmp_path, second):
    base = Walk()
    series(tmp_path, "epoch_{}.pt", range(1, 8), Walk(base=base))
    series(
        tmp_path,
        "epoch_{}.pt",
        range(1, 5),
        Walk(base=base) if "base" in second else Walk(24 if second == "wider" else 16),
    )
    assert going(tmp_path) == [f"epoch_{epoch}.pt" for epoch in (1, 2, 3, 5, 6)]


def test_a_quick_restart_is_told_by_its_times_where_its_values_cannot(tmp_path):
    walk = Walk()
    for epoch, age in ((1, 60), (2, 40), (3, 200), (4, 180)):
        walk.save(tmp_path / f"epoch_{epoch}.pt", epoch=epoch, age=age)
    assert going(tmp_path) == ["epoch_1.pt", "epoch_3.pt"]


def test_a_run_that_was_resumed_many_times_is_one_training(tmp_path):
    walk = Walk()
    for epoch in range(1, 7):
        walk.settings = {"seed": 1, "epochs": 90, "start_epoch": epoch, "resume": f"epoch_{epoch - 1}.pt"}
        walk.save(tmp_path / f"epoch_{epoch}.pt", epoch=epoch, lr=0.1 / epoch, age=(9 - epoch) * 86_400)
    assert len(going(tmp_path)) == 5


def test_heads_on_one_frozen_backbone_are_told_apart(tmp_path):
    frozen = {f"body.{index}.weight": torch.randn(8, 8) for index in range(60)}
    for k in range(4):
        write(tmp_path / f"checkpoint_{k}.pt", {"body.x.weight": torch.randn(8, 8), **frozen})
    assert (going(tmp_path), skipped(tmp_path)) == ([], ["unrelated_values"])


@pytest.mark.parametrize(
    ("name", "pattern"), [("net_{0}_{0}500.pth", "net_{epoch}_{step}.pth"), ("{0}000/model.pt", "{step}")]
)
def test_latest_says_what_it_could_not_order(tmp_path, cli, name, pattern):
    series(tmp_path, name, (1, 2, 3), bare=True)
    assert f"--pattern '{pattern}'" in "".join(each.why for each in ckpttool.prune(tmp_path, Policy(keep=1)).skipped)
    assert len(going(tmp_path, patterns=[pattern])) == 2
    if "/" not in name:
        done = cli("latest", tmp_path)
        assert (done.code, "net_1_1500.pth, net_2_2500.pth" in done.err, pattern in done.err) == (1, True, True)


@pytest.mark.parametrize(
    "name", ["model_2024-03-0{}.pt", "model_2024031{}_110000.pt", "net{}_0.{}5.pt", "checkpoint_0.3{}6.pt"]
)
def test_a_pattern_that_is_offered_works(tmp_path, name):
    walk = Walk()
    files = [walk.save(tmp_path / name.format(k, 9 - k), bare=True).name for k in (1, 2, 3)]
    (doubt,) = ckpttool.prune(tmp_path, Policy(keep=1)).skipped
    assert bool(doubt.pattern) != name.startswith("checkpoint")
    assert not doubt.pattern or going(tmp_path, patterns=[doubt.pattern]) == files[:2]


def test_folds_that_stopped_at_epochs_of_their_own(tmp_path):
    base = Walk()
    for age, epoch in enumerate((11, 15, 9, 12, 7)):
        Walk(base=base).save(tmp_path / f"model_epoch{epoch}.pt", epoch=epoch, age=age * 3600)
    assert (going(tmp_path), skipped(tmp_path)) == ([], ["no_path"])


def test_a_learning_rate_that_the_schedule_writes_over_is_no_setting(tmp_path):
    walk = Walk()
    for epoch in range(1, 6):
        walk.settings = {"lr": 0.1 / epoch}
        walk.save(tmp_path / f"epoch_{epoch}.pt", epoch=epoch, trainer_state={"lr": 1 / epoch, "epochs": epoch})
    assert len(going(tmp_path)) == 4


def test_listing_samples_no_values(tmp_path, monkeypatch):
    series(tmp_path, "epoch_{}.pt", range(3))
    reads = []
    monkeypatch.setattr(ckpttool.Tensor, "read_into", lambda tensor, start, out: reads.append(len(out)))
    ckpttool.ls(tmp_path)
    assert reads == []
    ckpttool.prune(tmp_path, Policy(keep=1), quick=True)
    assert reads


@pytest.mark.slow
def test_real_trainings_are_pruned_and_real_look_alikes_are_not():
    tally = runpy.run_path(str(ROOT / "benchmarks/evidence.py"))["measure"]([0])
    trainings = [counts for (situation, _), counts in tally.items() if situation.startswith("training")]
    families = [counts for (situation, _), counts in tally.items() if situation.split()[1] in "45"]
    assert sum(counts["deletions"] for counts in (*trainings, *families)) == 0
    assert sum(counts["refusals"] for counts in trainings) <= 0.1 * sum(counts["folders"] for counts in trainings)
