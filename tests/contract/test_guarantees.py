"""The promises of docs/guarantees.md that hold for every command or every format, tried on each of them."""

import os
import pickle
import re
import sys
import tarfile

import numpy as np
import pytest
import torch
from support import FIXTURES, ROOT, copy_of, flip_bit_in, raw_bytes, samples
from support.trainings import Walk, write

import ckpttool


def commands_on(checkpoint, other="fixtures/torch/training.pt"):
    return [
        ["inspect", checkpoint, "--all", "--hash", "--stats"],
        ["validate", checkpoint, "--all", "--weights-only", "--resumable"],
        ["diff", other, checkpoint, "--include", "all", "--all"],
        ["convert", checkpoint, "out/kept.pt", "--include", "all", "--keep-objects", "--force"],
        ["convert", checkpoint, "out/plain.pt", "--include", "all", "--force"],
        ["convert", checkpoint, "out/all.safetensors", "--include", "all", "--force"],
        ["average", checkpoint, checkpoint, "-o", "out/mean.pt", "--force"],
    ]


def commands_on_a_run(run):
    return [
        ["ls", run, "--all"],
        ["latest", run, "--valid"],
        ["best", run],
        ["best", run, "--top", 3, "--mode", "min"],
        ["validate", run, "--all"],
        ["du", run, "--duplicates"],
        ["diff", run, "fixtures/torch/timm", "--files", "--all"],
        ["prune", run, "--keep-optimizer", 1, "--yes"],
        ["prune", run, "--keep", 1, "--keep-best", 1, "--mode", "min", "--yes"],
    ]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    (tmp_path / "fixtures").symlink_to(FIXTURES)
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path)


class MakesMarker:
    """Unpickling it for real makes an empty folder."""

    def __reduce__(self):
        return os.mkdir, ("marker",)


def in_a_torch_file(run):
    walk = Walk()
    for epoch in (1, 2, 3):
        last = walk.save(run / f"epoch_{epoch}.pt", epoch=epoch, val_loss=1 / epoch, extra=MakesMarker())
    return last


def in_a_numpy_archive(run):
    run.mkdir()
    np.savez(run / "step_1.npz", **{"params/kernel": np.ones((2, 2)), "config": np.array(MakesMarker(), object)})
    return run / "step_1.npz"


def in_distributed_metadata(run):
    save = copy_of(FIXTURES / "checkpointer/sharded", run) / "step_4"
    metadata = pickle.loads((save / "shards/.metadata").read_bytes())
    metadata.extra = MakesMarker()
    (save / "shards/.metadata").write_bytes(pickle.dumps(metadata))
    return save


def in_a_companion(run):
    copy_of(FIXTURES / "trainers/stable_baselines3", run)
    (run / "rl_model_vecnormalize_120_steps.pkl").write_bytes(pickle.dumps({"extra": MakesMarker()}))
    return run / "rl_model_120_steps.zip"


def in_a_tar_archive(run):
    run.mkdir()
    weights = write(run.parent / "weights.ckpt", {"fc.weight": torch.ones(2, 2), "extra": MakesMarker()})
    with tarfile.open(run / "model.nemo", "w") as archive:
        archive.add(weights, "./model_weights.ckpt")
    return run / "model.nemo"


def in_a_yaml_file(run):
    save = sorted(copy_of(FIXTURES / "trainers/speechbrain/save", run).iterdir())[-1]
    with (save / "CKPT.yaml").open("a") as file:
        file.write("extra: !!python/object/apply:os.mkdir [marker]\n")
    return save


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "hide",
    [in_a_torch_file, in_a_numpy_archive, in_distributed_metadata, in_a_companion, in_a_tar_archive, in_a_yaml_file],
)
def test_no_command_runs_what_a_file_names(cli, tmp_path, hide):
    checkpoint = hide(tmp_path / "run")
    assert cli("convert", checkpoint, "out/weights.pt").code == 0  # So the file is read, and not just turned away.
    for command in (*commands_on(checkpoint), *commands_on_a_run("run")):
        cli(*command)
    ckpttool.Checkpointer("mine").resume({"model": torch.nn.Linear(7, 7)}, source=checkpoint, strict=False)
    assert not os.path.exists("marker")

    pickle.loads(pickle.dumps(MakesMarker()))
    assert os.path.exists("marker")


@pytest.mark.parametrize("name", ["hf/llama", "flax/hf", "keras/sharded"])
@pytest.mark.parametrize("absolute", [False, True], ids=["above", "absolute"])
def test_an_index_leads_to_no_file_outside_its_folder(cli, tmp_path, name, absolute):
    folder = copy_of(FIXTURES / name, tmp_path / "model")
    (index,) = (file for file in folder.glob("*.json") if "weight_map" in file.read_text())
    shard = next(file for file in sorted(folder.iterdir()) if f'"{file.name}"' in index.read_text())
    outside = shard.rename(tmp_path / shard.name)
    index.write_text(index.read_text().replace(shard.name, outside.as_posix() if absolute else f"../{shard.name}"))
    assert cli("inspect", index, "--json").json["error"]["cause"] == "external_reference"


def test_no_command_hands_on_a_value_that_fails_its_checksum(cli, tmp_path):
    walk = Walk()
    for epoch in (1, 2):
        bad = walk.save(tmp_path / f"run/epoch_{epoch}.pt", epoch=epoch, val_loss=1 / epoch)
    good = copy_of(bad, tmp_path / "good.pt")
    flip_bit_in(bad, raw_bytes(walk.weights["b.weight"][3]))
    for command in (
        ["inspect", bad, "--hash"],
        ["inspect", bad, "--stats"],
        ["diff", good, bad],
        ["diff", good, bad, "--quick"],
        ["diff", good, bad, "--match", "values"],
        ["report", good, bad, "-o", "out/page.html"],
        *(["convert", bad, f"out/model.{ending}"] for ending in ("safetensors", "pt", "npz", "h5")),
        ["convert", bad, "out/model.pt", "--dtype", "float16", "--transpose", "b.weight"],
        ["convert", write(tmp_path / "part.pt", {"a.weight": torch.ones(16, 16)}), "out/model.pt", "--fit-to", bad],
        ["average", good, bad, "-o", "out/mean.pt"],
        ["best", "run", "--out", "out/best.pt"],
    ):
        done = cli(*command, "--json")
        assert (done.code, done.json["error"]["cause"]) == (2, "crc_mismatch"), command
    assert not os.listdir("out")
    checkpoint = ckpttool.open(bad)
    for read in (checkpoint.state_dict, checkpoint.by_role("model")["b.weight"].numpy):
        with pytest.raises(ckpttool.DamagedError):
            read()


@pytest.mark.parametrize("path", [each["path"] for each in samples()], ids=lambda path: str(path.relative_to(FIXTURES)))
def test_a_file_that_changes_after_opening_gives_an_error_or_the_old_values(tmp_path, path):
    """An encoding that is held in memory goes on giving what it read."""
    top = FIXTURES.joinpath(*path.relative_to(FIXTURES).parts[:-1][:2])
    checkpoint = ckpttool.open(copy_of(top, tmp_path / "copy") / path.relative_to(top))
    expected = [tensor.read() for tensor in ckpttool.open(path).tensors if tensor.has_data]
    for file in checkpoint.files:
        status = file.stat()
        file.write_bytes(b"\x01" * status.st_size)
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns + 1))
    try:
        assert [tensor.read() for tensor in checkpoint.tensors if tensor.has_data] == expected
    except ckpttool.CheckpointError as error:
        assert error.cause == "file_changed"


def test_no_command_sends_a_control_character_from_a_file_to_the_terminal(cli, tmp_path, monkeypatch):
    odd, walk = "a\x1b[2J\x9b\u202e", Walk()
    walk.weights[f"{odd}.weight"] = torch.ones(4, 4)
    walk.settings[odd] = odd
    run = tmp_path / f"run{odd}"
    for epoch in (1, 2, 3):
        last = walk.save(run / f"{odd}_epoch_{epoch}.pt", epoch=epoch, metrics={f"val_loss{odd}": 1 / epoch})
    (run / f"{odd}_epoch_4.pt").write_bytes(b"PK")
    # In a pipe, `latest` and `best` print a path exactly, for a script to use.
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("NO_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "200")
    shown = {}
    for command in (*commands_on(last), ["report", run, "-o", "out/page.html"], *commands_on_a_run(run)):
        done = cli(*command)
        shown[" ".join(map(str, command))] = done.out + done.err
    assert [command for command, text in shown.items() if set(text) & set("\x1b\x9b\u202e")] == []
    assert sum("\\x1b" in text for text in shown.values()) > len(shown) / 2


def test_each_promise_names_tests_that_exist():
    promises = (ROOT / "docs/guarantees.md").read_text(encoding="utf-8").split("\n## ")[1]
    rows = [row for row in promises.splitlines() if row.startswith("| ") and not row.startswith("| promise")]
    named = [re.findall(r"`([^`]+)`", row.split(" | ")[1]) for row in rows]
    assert named and all(named)
    assert [name for names in named for name in names if not (ROOT / "tests" / name).is_file()] == []
