"""Listing reads only what its answer needs, and no shortcut changes the answer. Effort is counted, never timed."""

import cProfile
import os
import pickle
import pstats
import zipfile
from collections import Counter

import h5py
import numpy as np
import pytest
import torch
from support.log_files import events, table
from support.run_folders import DAY, aged, loop, save

import ckpttool
from ckpttool import Policy
from ckpttool.adapters import probe
from ckpttool.adapters.common.logs import finding
from ckpttool.containers import glance, tensorboard
from ckpttool.ops.du import sizes
from ckpttool.runs import shortlist, walk
from ckpttool.storage.local.blob import FileBlob

COMMANDS = {
    "latest": lambda run: ckpttool.latest(run),
    "ls": lambda run: ckpttool.ls(run),
    "prune": lambda run: ckpttool.prune(run, Policy(keep=1), recursive=True),
    "du": lambda run: ckpttool.du(run),
}
RECORDS = 10_000


@pytest.fixture
def examined(monkeypatch):
    """The names of the files and folders that were read as checkpoints."""
    names, real = Counter(), walk.examine
    monkeypatch.setattr(walk, "examine", lambda file, *rest: names.update([file.name]) or real(file, *rest))
    return names


@pytest.fixture
def opened(monkeypatch):
    names, real = set(), FileBlob.gather
    monkeypatch.setattr(FileBlob, "gather", lambda blob, *rest: names.add(blob.path.name) or real(blob, *rest))
    return names


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(glance, "SMALL_BYTES", 20_000)
    monkeypatch.setattr(glance, "_CHEAP_PICKLE_MEMORY", 1 << 20)
    monkeypatch.setattr(glance, "_MANY_PARTS", 100)
    monkeypatch.setattr(finding, "_LARGE_BYTES", 1000)
    for name, value in {"LONG": 20, "_HIGHEST": 6, "_SPREAD": 3, "_LAST_WRITTEN": 2}.items():
        monkeypatch.setattr(shortlist, name, value)


def records(count=RECORDS):
    return [{"id": i, "text": f"a torch {i}", "model": "gpt"} for i in range(count)]


def arrays():
    return [{"x": np.full(4, i), "weight": 1.0} for i in range(RECORDS // 2)]


def pickled(make, protocol=4):
    return lambda path: path.write_bytes(pickle.dumps(make(), protocol))


def photos(path):
    with zipfile.ZipFile(path, "w") as archive:
        for number in range(500):
            archive.writestr(f"{number}.jpg", b"\xff\xd8")


def episodes(path, **more):
    with h5py.File(path, "w") as root:
        root.update({f"episode_{number}/actions": np.zeros(4) for number in range(100)} | more)


DATA = {
    "train.pkl": pickled(records),
    "corpus.pkl": pickled(records, 0),
    "rollouts_step900.pkl": pickled(lambda: dict(enumerate(records())), 2),
    "val.pkl": pickled(arrays),
    "features.pt": lambda path: torch.save([torch.ones(2) for _ in range(3000)], path),
    "cache.pt": lambda path: torch.save(records(), path, _use_new_zipfile_serialization=False),
    "photos.zip": photos,
    "test.h5": episodes,
}


@pytest.mark.parametrize("name", DATA)
def test_a_large_data_set_is_not_read_and_changes_nothing(tmp_path, examined, name):
    alone = ckpttool.ls(loop(tmp_path, [0.5, 0.4])).to_json()
    DATA[name](tmp_path / name)
    assert ckpttool.ls(tmp_path).to_json() == alone
    assert [command(tmp_path).notes for command in COMMANDS.values()] == [()] * 4
    assert name not in examined


def test_arrays_whose_name_does_not_say_data_get_a_note_and_a_pattern_has_them_read(tmp_path, examined):
    pickled(arrays)(loop(tmp_path, [0.5]) / "mnist_7.pkl")
    (note,) = ckpttool.latest(tmp_path).notes
    assert (note.code, "mnist_7.pkl" in note, examined["mnist_7.pkl"]) == ("taken_for_data", True, 0)
    ckpttool.ls(tmp_path, patterns=["mnist_{step}.pkl"])
    assert examined["mnist_7.pkl"] == 1


WEIGHTS, VAGUE = {"fc.weight": np.ones((2, 2))}, {"w": np.ones((2, 2))}


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("agent.pkl", pickled(lambda: {"replay": records(), "policy": WEIGHTS})),
        ("train.pkl", pickled(lambda: {"policy": WEIGHTS, "replay": records()}, 0)),
        ("logreg.pkl", pickled(lambda: {"weights": np.ones(4), "history": records()})),
        ("run_step5.pkl", pickled(lambda: {"history": records(), "net": VAGUE})),
        ("model_train.pkl", pickled(lambda: {"history": records(), "net": VAGUE})),
        ("few_arrays.pkl", pickled(lambda: {"w": np.ones(100_000)})),
        ("moe.pt", lambda path: torch.save({f"{n}.weight": torch.ones(2) for n in range(3000)}, path)),
        ("agent.pt", lambda path: torch.save({"replay": records(), "q": torch.nn.Linear(2, 2).state_dict()}, path)),
        ("agent.h5", lambda path: episodes(path, **{"weights/fc/kernel": np.ones((2, 2))})),
    ],
)
def test_a_model_among_much_else_is_listed(tmp_path, name, write):
    write(tmp_path / name)
    listed = ckpttool.ls(tmp_path)
    assert ([(each.name, each.status) for each in listed.checkpoints], listed.notes) == ([(name, "complete")], ())


@pytest.mark.parametrize("is_cut", [False, True])
def test_a_save_that_has_outgrown_its_series_is_read(tmp_path, is_cut):
    for step in (1, 2, 3):
        pickled(lambda s=step: {"replay": records(RECORDS * (s == 3)), "step": s, **VAGUE})(
            last := tmp_path / f"agent_{step}.pkl"
        )
    os.truncate(last, last.stat().st_size - 500 * is_cut)
    assert [each.status for each in ckpttool.ls(tmp_path).checkpoints][2:] == ["damaged" if is_cut else "complete"]


def test_logs_are_read_only_where_scores_are_used(tmp_path, opened):
    log = events(loop(tmp_path, [None] * 3), {"val_loss": {step: abs(step - 200) for step in range(10, 400, 10)}})
    save(tmp_path / "pretrained.pt", 9)
    save(tmp_path / "warm_start.pt", 8, step=50)
    assert ckpttool.latest(tmp_path).path.name == "step_300.pt"
    assert len(ckpttool.prune(tmp_path, Policy(keep=1)).delete) == 2
    assert log.name not in opened
    assert [each.entry.name for each in ckpttool.prune(tmp_path, Policy(keep=1, keep_best=1)).delete] == ["step_100.pt"]


def test_a_crowd_of_pictures_is_not_scanned_and_still_keeps_its_folder(tmp_path):
    for step in (1, 2, 3):
        save(tmp_path / f"step_{step}/model.pt", step, step=step)
    before = calls(ckpttool.latest, tmp_path)
    for folder in ("step_1/samples", "samples"):
        (tmp_path / folder).mkdir()
        for number in range(2000 if folder == "samples" else 20):
            (tmp_path / folder / f"{number}.JPG").touch()
    assert calls(ckpttool.latest, tmp_path, "ckpttool/adapters") < before + 2000
    assert [each.entry.name for each in ckpttool.prune(tmp_path, Policy(keep=1)).delete] == ["step_2"]


def series(folder, count, name="step_{}.pt", **options):
    for index in range(1, count + 1):
        save(folder / name.format(index * 10), index, step=index * 10, age=DAY - index, **options)
    return folder


def cut(*paths):
    for path in paths:
        os.truncate(path, 100)


def zeroed(*paths):
    for path in paths:
        times = path.stat()
        path.write_bytes(bytes(times.st_size))
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


LONG_RUNS = {
    "plain": (lambda run: series(run, 60), True),
    "folders": (lambda run: series(run, 60, "step_{}/model.pt"), True),
    "bare numbers": (lambda run: series(run, 60, "net_{}.pt"), True),
    "newest cut short": (lambda run: cut(series(run, 60) / "step_600.pt"), True),
    "companions": (lambda run: [series(run, 60 - (n == "D"), n + "_{}.pt") for n in "GD"], True),
    "a last file": (lambda run: save(series(run, 60) / "last.pt", 61, step=605), True),
    "a short later series": (lambda run: save(series(run, 60) / "stage2_step_5.pt", age=0), True),
    "renamed newest": (lambda run: (series(run, 60) / "step_600.pt").rename(run / "step_225.pt"), False),
    "reused folder": (lambda run: aged(series(run, 60) / "step_130.pt", 0), False),
    "ruined end": (lambda run: zeroed(*(series(run, 60) / f"step_{n}0.pt" for n in range(50, 61))), False),
    "one resumable": (lambda run: save(series(run, 60, resumable=False) / "step_330.pt", 33, step=330), False),
    "an old copy": (lambda run: (series(run, 60) / "last.pt").symlink_to("step_330.pt"), True),
}


@pytest.mark.parametrize("case", LONG_RUNS)
def test_latest_opens_few_of_a_long_series_and_gives_the_same_answer(tmp_path, monkeypatch, examined, case):
    make, is_settled = LONG_RUNS[case]
    make(tmp_path)
    quick, few = ckpttool.latest(tmp_path).to_json(), len(examined)
    monkeypatch.setattr(shortlist, "LONG", 1000)
    assert quick == ckpttool.latest(tmp_path).to_json()
    assert few < len(examined) / 3 if is_settled else few == len(examined)


def calls(command, run, within="ckpttool"):
    profile = cProfile.Profile()
    profile.runcall(command, run)
    return sum(counts[1] for place, counts in pstats.Stats(profile).stats.items() if within in place[0])


def with_best_files(run, count):
    for index in range(count):
        save(run / f"best_step_{index * 10 + 5}.pt", index + 0.5, step=index * 10 + 5)
    series(run, count)


def sweep(run, count):
    for index in range(count):
        series(run / f"checkpoints/exp{index}", 1)
        table(run / f"runs/exp{index}/metrics.csv", {10: 0.5})


@pytest.mark.parametrize(("make", "command"), [(with_best_files, "prune"), (sweep, "ls")])
def test_effort_grows_as_the_folder_does(tmp_path, make, command):
    counts = []
    for count in (40, 40, 120):
        make(run := tmp_path / f"{len(counts)}" / "run", count)
        counts.append(calls(COMMANDS[command], run))
    assert counts[2] < 3.6 * counts[1]  # The first is for imports and caches.


@pytest.mark.parametrize("command", ["prune", "du"])
def test_most_saves_are_read_once(tmp_path, monkeypatch, command):
    reads, real = Counter(), probe.read_document
    monkeypatch.setattr(probe, "read_document", lambda blob, cap: reads.update([blob.path]) or real(blob, cap))
    COMMANDS[command](series(tmp_path, 16))
    assert (len(reads), sum(count > 1 for count in reads.values()) <= 4) == (16, True)


def test_du_counts_a_crowd_of_files_as_it_does_a_few(tmp_path, monkeypatch):
    cut(series(tmp_path, 2, "step_{}/model.pt") / "step_20/model.pt")
    for number in range(8):
        (tmp_path / f"step_{10 + number % 2 * 10}/{number}.png").write_bytes(bytes(number))
    os.link(tmp_path / "step_20/7.png", tmp_path / "step_20/same.png")
    few = ckpttool.du(tmp_path).to_json()
    monkeypatch.setattr(sizes, "_MANY_FILES", 3)
    assert (ckpttool.du(tmp_path).to_json(), few["files"]) == (few, 10)


@pytest.mark.parametrize("tag", ["a", "val/löss\n\x15", "x" * 118, "x" * 119, "x" * 300])
def test_the_short_way_through_an_event_gives_what_the_long_way_does(tmp_path, monkeypatch, tag):
    log = events(tmp_path, {tag: {0: 1.5, 1: -0.25, 300: float("inf"), 2**62: 3, -4: 1}})
    quick = list(tensorboard.read_events(log))
    monkeypatch.setattr(tensorboard, "_plain_scalar", lambda record: None)
    assert (quick, len(quick)) == (list(tensorboard.read_events(log)), 6)
