import errno
import json
import os
import struct
import sys

import pytest
import torch
from support import FIXTURES, copy_of, cut_in_half, flip_bit_in
from support.run_folders import DAY, aged, contents, loop, names, save

import ckpttool
from ckpttool import Policy


def steps(folder):
    return sorted(int(path.stem.split("_")[1]) for path in folder.glob("step_*.pt"))


def corrupt(path, value):
    flip_bit_in(path, struct.pack("<4f", *[value] * 4))
    aged(path)


@pytest.mark.parametrize(
    ("flags", "left"),
    [
        ("--keep 2", [500, 600]),
        ("--keep 1 --keep-best 2", [200, 300, 400, 600]),
        ("--keep-best 1 --drop-unscored", [200, 600]),
        ("--keep-best 1 --metric val_loss:max --drop-unscored --keep 0", [100]),
        ("--keep 1 --keep-every 250", [300, 500, 600]),
        ("--keep 1 --pin step_1*", [100, 600]),
        ("--keep 0", [600]),
        ("--delete-broken", [100, 200, 300, 400, 500, 600]),
        ("--delete-all", []),
    ],
)
def test_rules(tmp_path, cli, flags, left):
    loop(tmp_path, [0.9, 0.1, None, 0.2, 0.5, 0.6])
    assert cli("prune", tmp_path, "--yes", *flags.split()).code == 0
    assert steps(tmp_path) == left


def test_keep_within_counts_back_from_the_newest_and_not_from_now(tmp_path, cli):
    for step, days in [(1, 30), (2, 21), (3, 20)]:
        save(tmp_path / f"step_{step}.pt", age=days * DAY)
    cli("prune", tmp_path, "--keep-within", "2d", "--yes")
    assert steps(tmp_path) == [2, 3]


@pytest.mark.parametrize(
    "flags",
    ["", "--keep -1", "--keep-best 0", "--keep-every 0", "--keep-within 2", "--delete-all --keep 1",
     "--keep 1 --metric val_loss", "--keep-best 1 --metric val_lss --drop-unscored", "--keep 1 --trash ."],
)  # fmt: skip
def test_refusals(tmp_path, cli, monkeypatch, flags):
    monkeypatch.chdir(loop(tmp_path, [0.3, 0.2, 0.1]))
    assert cli("prune", "--yes", *flags.split()).code == 2
    assert steps(tmp_path) == [100, 200, 300]


def test_without_a_terminal_it_needs_yes(tmp_path, cli):
    loop(tmp_path, [0.3, 0.2])
    refused = cli("prune", tmp_path, "--keep", 1)
    assert (refused.code, "newest 1 of 1" in refused.out, "--yes" in refused.err) == (2, True, True)
    assert cli("prune", tmp_path, "--keep", 2).code == 0
    assert cli("prune", tmp_path, "--keep", 1, "--dry-run", "--yes", "--json").json["applied"] is False
    assert steps(tmp_path) == [100, 200]


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
@pytest.mark.parametrize(("answer", "code", "left"), [(b"y\n", 0, [200]), (b"\n", 2, [100, 200])])
def test_on_a_terminal_it_asks(tmp_path, answer, code, left):
    import pty
    import subprocess

    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "ckpttool", "prune", loop(tmp_path, [0.3, 0.2]), "--keep", "1"]
    os.write(ours, answer)
    done = subprocess.run(command, stdin=theirs, stdout=theirs, stderr=theirs, timeout=120)
    assert b"Apply this plan?" in os.read(ours, 65536)
    os.close(ours), os.close(theirs)
    assert (done.returncode, steps(tmp_path)) == (code, left)


def test_truncated_checkpoints_fill_no_slot_and_go_only_when_asked(tmp_path, cli):
    loop(tmp_path, [None] * 5)
    cut_in_half(tmp_path / "step_500.pt")
    cut_in_half(tmp_path / "step_400.pt")
    aged(tmp_path / "step_400.pt")
    (tmp_path / "step_50.pt").write_bytes(b"some format that is not known")
    aged(tmp_path / "step_50.pt")
    cli("prune", tmp_path, "--keep", 2, "--yes")
    assert steps(tmp_path) == [50, 200, 300, 400, 500]
    cli("prune", tmp_path, "--keep", 2, "--yes", "--delete-broken")
    assert steps(tmp_path) == [50, 200, 300, 500]


def test_delete_broken_spares_whole_weights(tmp_path):
    run = copy_of(FIXTURES / "graphcore/run", tmp_path / "run")
    (run / "step_8/training_state.pt").unlink()
    (run / "step_24").mkdir()
    ckpttool.prune(aged(run), Policy(keep=1, delete_broken=True), apply=True)
    assert names(run) == ["step_16", "step_8"]


def test_a_keeper_with_a_bad_checksum_gives_up_its_slot(tmp_path):
    loop(tmp_path, [None] * 4)
    corrupt(tmp_path / "step_400.pt", 4.5)
    corrupt(tmp_path / "step_300.pt", -7.25)
    assert len(ckpttool.prune(tmp_path, Policy(keep=1), quick=True).keep) == 1
    ckpttool.prune(tmp_path, Policy(keep=1, delete_broken=True), apply=True)
    assert steps(tmp_path) == [200, 300]  # Only the optimizer of 300 is damaged.


def test_after_a_divergence_the_newest_good_one_stays_too(tmp_path):
    loop(tmp_path, [None] * 2)
    for step in (300, 400, 500):
        save(tmp_path / f"step_{step}.pt", nan=True, step=step)
    plan = ckpttool.prune(tmp_path, Policy(keep=2), apply=True)
    assert steps(tmp_path) == [100, 200, 400, 500]
    assert plan.keep[1].reasons[0] == "newest sound one: step_500.pt has NaN in fc.weight"


def test_if_nothing_passes_nothing_goes(tmp_path):
    for step in (1, 2):
        save(tmp_path / f"step_{step}.pt", nan=True)
    assert ckpttool.prune(tmp_path, Policy(keep=1)).delete == []


def test_a_reused_folder_keeps_the_newest_by_both_orders(tmp_path):
    for step, age in [(100, 3000), (200, 2000), (300, 1000), (8000, 2 * DAY), (9000, DAY)]:
        save(tmp_path / f"step_{step}.pt", age=age)

    def kept(order):
        plan = ckpttool.prune(tmp_path, Policy(keep=2, order=order))
        return [each.entry.step for each in plan.keep], bool(plan.notes)

    assert kept(None) == ([200, 300, 8000, 9000], True)
    assert kept("step") == ([8000, 9000], False)
    assert kept("time") == ([200, 300], False)


def test_each_series_is_pruned_and_saves_of_one_step_stay_together(tmp_path):
    for name in ("gen_step_{}.pt", "disc_step_{}.pt"):
        loop(tmp_path, [None] * 3, name)
    cut_in_half(tmp_path / "gen_step_300.pt")
    ckpttool.prune(tmp_path, Policy(keep=1), apply=True)
    assert names(tmp_path) == ["disc_step_200.pt", "disc_step_300.pt", "gen_step_200.pt", "gen_step_300.pt"]


def test_links(tmp_path):
    run = loop(tmp_path / "run/checkpoints", [None] * 4)
    outside = save(tmp_path / "elsewhere/step_1.pt")
    (run / "step_1.pt").symlink_to(outside)
    (run / "step_150.pt").symlink_to("step_100.pt")
    (run / "keep-this").symlink_to("step_150.pt")
    (tmp_path / "run/best.pt").symlink_to("checkpoints/step_200.pt")
    ckpttool.prune(run, Policy(keep=1), apply=True)
    assert (steps(run), outside.exists()) == ([100, 150, 200, 400], True)


def test_nothing_outside_the_run_is_deleted(tmp_path):
    run, other = (copy_of(FIXTURES / "nnabla/adam", tmp_path / name) for name in ("run", "other"))
    index = json.loads((run / "checkpoint_5.json").read_text())
    (run / "checkpoint_5.json").write_text(json.dumps({**index, "params_path": "../other/params_5.h5"}))
    linked = copy_of(FIXTURES / "graphcore/run", tmp_path / "linked")
    (run / "step_8").symlink_to(linked / "step_8")
    (run / "more").symlink_to(other)
    item = {"name": "../other/params_10.h5", "destination": None}
    status = (other / "params_10.h5").stat()
    item |= {"size": status.st_size, "modified_ns": status.st_mtime_ns}
    (run / ".ckpttool-prune-0.json").write_text(json.dumps({"version": 1, "items": [item]}))
    before = contents(other), contents(linked)
    ckpttool.prune(run, Policy(delete_all=True), apply=True)
    assert (contents(other), contents(linked)) == before
    assert all(name.endswith(".txt") or name == "more" for name in names(run))


def test_a_file_that_a_kept_checkpoint_shares_stays(tmp_path):
    run = copy_of(FIXTURES / "nnabla/adam", tmp_path / "run")
    index = run / "checkpoint_100.json"
    index.write_text(index.read_text().replace("params_100", "params_5"))
    ckpttool.prune(run, Policy(keep=1), apply=True)
    assert ckpttool.open(index).parameters
    assert not (run / "states_5.h5").exists()


def test_hard_links_free_nothing_until_the_last_goes(tmp_path):
    run = loop(tmp_path / "run", [None] * 3)
    os.link(run / "step_100.pt", tmp_path / "archived.pt")
    plan = ckpttool.prune(run, Policy(keep=1))
    assert [each.bytes for each in plan.delete] == [0, (run / "step_200.pt").stat().st_size]


def test_trainer_keeps_its_recorded_best_and_final_model_until_delete_all(tmp_path):
    run = copy_of(FIXTURES / "hf/trainer", tmp_path / "run")
    (run / "README.md").write_text("notes")
    ckpttool.prune(run, Policy(keep=0), apply=True)
    assert [name for name in names(run) if name.startswith(("checkpoint", "model"))] == [
        "checkpoint-12",
        "model.safetensors",
    ]
    ckpttool.prune(run, Policy(delete_all=True), apply=True)
    assert names(run) == ["README.md"]


def test_several_runs_need_recursive(tmp_path, cli):
    a, b = loop(tmp_path / "a", [None] * 3), loop(tmp_path / "b", [None] * 2)
    assert cli("prune", tmp_path, "--keep", 1, "--yes", "--json").json["error"]["cause"] == "several_runs"
    cli("prune", tmp_path, "--keep", 1, "--yes", "--recursive")
    assert (steps(a), steps(b)) == ([300], [200])


def test_the_trash_loses_nothing_and_is_no_run(tmp_path):
    for _ in range(2):
        ckpttool.prune(loop(tmp_path, [None] * 2), Policy(keep=1), trash=tmp_path / "old", apply=True)
    assert sorted(contents(tmp_path)) == ["old/.ckpttool-trash", "old/2/step_100.pt", "old/step_100.pt", "step_200.pt"]


@pytest.mark.parametrize("change", ["keeper deleted", "keeper rewritten", "victim rewritten"])
def test_a_plan_is_not_applied_to_a_run_that_has_changed(tmp_path, change):
    plan = ckpttool.prune(loop(tmp_path, [None] * 3), Policy(keep=1))
    if change == "keeper deleted":
        (tmp_path / "step_300.pt").unlink()
    else:
        torch.save({}, tmp_path / ("step_300.pt" if change == "keeper rewritten" else "step_200.pt"))
    with pytest.raises(ckpttool.RefusedError, match="since the plan was made"):
        plan.apply()
    assert steps(tmp_path)[:2] == [100, 200]


def test_the_plan_shown_is_the_plan_applied_beside_a_live_job(tmp_path):
    plan = ckpttool.prune(loop(tmp_path, [None] * 3), Policy(keep=1))
    save(tmp_path / "step_400.pt")
    (tmp_path / "step_100.pt").unlink()
    plan.apply()
    assert steps(tmp_path) == [300, 400]


@pytest.mark.parametrize("kernel_lock", [True, False])
def test_two_prunes_whose_keepers_differ_cannot_clear_a_run_between_them(tmp_path, monkeypatch, kernel_lock):
    from concurrent.futures import ThreadPoolExecutor

    if not kernel_lock:
        monkeypatch.setitem(sys.modules, "fcntl", None)
    loop(tmp_path, [0.1, 0.2, 0.3])
    plans = [ckpttool.prune(tmp_path, policy) for policy in (Policy(keep=1), Policy(keep=0, keep_best=1))]
    with ThreadPoolExecutor(2) as pool:
        errors = [future.exception() for future in [pool.submit(plan.apply) for plan in plans]]
    assert sorted(error.cause for error in errors if error) == ["run_changed"]
    assert names(tmp_path) in (["step_100.pt"], ["step_300.pt"])


class Killed(BaseException):
    pass


KILLED_WHILE_REMOVING = [
    # HDF5 is slow to list again after each kill.
    pytest.param(fixture, trash, marks=[pytest.mark.slow] if fixture == "nnabla/adam" and trash else [])
    for fixture in ("nnabla/adam", "hf/accelerate", "emmental/one-file")
    for trash in (None, "near", "other disk")
]


@pytest.mark.parametrize(("fixture", "trash"), KILLED_WHILE_REMOVING)
def test_killed_at_every_rename_and_unlink(tmp_path, monkeypatch, fixture, trash):
    """Each checkpoint is listed whole or not at all, and the next prune ends where an unbroken one does."""
    left = [None]

    def failing(real):
        def call(*args, **kwargs):
            if left[0] == 0:
                raise Killed
            left[0] = left[0] and left[0] - 1
            if trash == "other disk" and ["bin-trash" in str(path) for path in args[:2]] == [False, True]:
                raise OSError(errno.EXDEV, "Invalid cross-device link")
            return real(*args, **kwargs)

        return call

    def attempt(folder, calls):
        left[0] = calls
        try:
            ckpttool.prune(folder / "run", Policy(keep=1), quick=True, trash=trash and folder / "bin-trash", apply=True)
        except Killed:
            return False
        finally:
            left[0] = None
        return True

    for name in ("rename", "unlink", "rmdir", "fsync"):
        monkeypatch.setattr(os, name, failing(getattr(os, name)))
    source = copy_of(FIXTURES / fixture, tmp_path / "source")
    for file in source.glob("*_5.*"):  # One set of files to delete is enough.
        file.unlink()
    original, sizes = contents(source), {entry.name: len(entry.files) for entry in ckpttool.ls(source).checkpoints}
    expected = copy_of(source, tmp_path / "unbroken/run")
    assert attempt(expected.parent, None)
    assert len(contents(expected)) < len(original)

    for calls in range(200):
        (folder := tmp_path / str(calls)).mkdir()
        run = copy_of(source, folder / "run")
        if attempt(folder, calls):
            break
        for entry in ckpttool.ls(run).checkpoints:
            assert entry.status == "complete"
            assert len(entry.files) == sizes[entry.name]
        assert attempt(folder, None)
        assert (contents(run), names(run)) == (contents(expected), names(expected))
        if trash:
            assert set(contents(folder).values()) >= set(original.values())
    assert 1 < calls < 199


def test_delete_broken_spares_whole_parameters_whose_index_was_never_written(tmp_path):
    run = copy_of(FIXTURES / "nnabla/adam", tmp_path / "run")
    for name in ("checkpoint_100.json", "checkpoint_10.json", "params_10.h5"):
        (run / name).unlink()
    ckpttool.prune(aged(run), Policy(delete_broken=True), apply=True)
    assert sorted(path.name for path in run.glob("*.h5")) == [
        "params_100.h5",
        "params_5.h5",
        "states_100.h5",
        "states_5.h5",
    ]


def test_experiments_whose_names_hold_a_number_of_epochs_are_not_saves_of_one_run(tmp_path):
    for name in ("bert_3epochs", "bert_5epochs", "resnet_ep90", "resnet_ep120"):
        save(tmp_path / name / "model.pt")
    for name in ("resnet_ep90", "resnet_ep120"):
        save(tmp_path / name / "best.pt", 3)
    assert ckpttool.prune(tmp_path, Policy(keep=1), recursive=True).delete == []


def test_a_journal_of_version_1_is_finished_but_spares_a_file_written_since(tmp_path):
    copy_of(FIXTURES / "stored/prune-journal-v1.json", tmp_path / ".ckpttool-prune-0.json")
    for name, seconds in (("params_5.h5", 2), ("states_5.h5", 1)):
        (tmp_path / name).write_bytes(b"cut")
        os.utime(tmp_path / name, (seconds, seconds))
    ckpttool.prune(tmp_path, Policy(keep=1), apply=True)
    assert names(tmp_path) == ["params_5.h5"]
