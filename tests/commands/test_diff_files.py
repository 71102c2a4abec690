"""`diff --files`: checking a copy."""

import io
import os
import shutil

import pytest
import torch
from support.trainings import Walk, series, write

from ckpttool import CheckpointError
from ckpttool.ops.diff_files import diff_files
from ckpttool.render.diff_files import show_files_diff
from ckpttool.render.screen import Screen


@pytest.fixture
def a(tmp_path):
    series(tmp_path / "a" / "plain", "epoch_{}.pt", range(3))
    walk = Walk()
    for step in (10, 20):
        write(tmp_path / "a" / "folders" / f"step_{step}" / "model.pt", walk.advance())
        write(tmp_path / "a" / "folders" / f"step_{step}" / "optimizer.pt", walk.optimizer())
    (tmp_path / "a" / "train.log").write_text("loss 0.5\n")
    (tmp_path / "a" / "empty").touch()
    return tmp_path / "a"


def copy_of(a, **options):
    return shutil.copytree(a, a.parent / "b", copy_function=shutil.copy, **options)


def test_a_copy_passes_whether_or_not_it_kept_the_links(a):
    (a / "plain" / "last.pt").symlink_to("epoch_2.pt")
    (a / "folders" / "latest").symlink_to("step_20")
    b = copy_of(a)
    for root in (a, b):
        (root / "loop").symlink_to(".")
        (root / "dangling").symlink_to("nowhere")
    result = diff_files(a, b)
    assert (result.ok, result.same) == (True, 12)


def test_what_differs_is_named_by_checkpoint_and_tensor(a):
    b = copy_of(a)
    flipped = b / "folders" / "step_20" / "model.pt"
    bias = torch.load(flipped)["a.bias"].numpy().tobytes()
    flipped.write_bytes(flipped.read_bytes().replace(bias, bias[::-1]))
    os.truncate(b / "plain" / "epoch_1.pt", 1000)
    shutil.rmtree(b / "folders" / "step_10")
    (b / "train.log").write_text("loss 0.6\n")
    (b / "stray").touch()

    result = diff_files(a, b)

    assert [(each.name, each.status, each.checkpoint, [t.name for t in each.tensors]) for each in result.files] == [
        ("folders/step_10/model.pt", "missing", "folders/step_10", []),
        ("folders/step_10/optimizer.pt", "missing", "folders/step_10", []),
        ("folders/step_20/model.pt", "different", "folders/step_20", ["a.bias"]),
        ("plain/epoch_1.pt", "different", "plain/epoch_1.pt", []),
        ("stray", "extra", None, []),
        ("train.log", "different", None, []),
    ]
    assert "truncated" in result.files[3].why and "byte 7 " in result.files[5].why
    show_files_diff(Screen(shown := io.StringIO()), result)
    assert "2 files: model.pt, optimizer.pt" in shown.getvalue() and "1 tensor: a.bias" in shown.getvalue()


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="it needs a named pipe")
def test_what_cannot_be_read_never_passes(a):
    b = copy_of(a)
    (b / "empty").unlink()
    os.mkfifo(b / "empty")
    with pytest.raises(CheckpointError):
        diff_files(a, b)
    (b / "train.log").unlink()
    assert [each.status for each in diff_files(a, b).files] == ["unchecked", "missing"]


def test_two_files_can_be_compared_but_not_a_file_and_a_folder(a):
    (found,) = diff_files(a / "plain" / "epoch_0.pt", a / "plain" / "epoch_1.pt").files
    assert {each.role for each in found.tensors} == {"model", "optimizer"}
    with pytest.raises(CheckpointError):
        diff_files(a, a / "train.log")


def test_the_command_line(a, cli):
    b = copy_of(a)
    assert cli("diff", a, b, "--files").out.startswith("identical: 9 files")
    (b / "train.log").unlink()
    outcome = cli("diff", a, b, "--files", "--json")
    assert (outcome.code, outcome.json["verdict"], outcome.json["files"][0]["status"]) == (1, "different", "missing")
    assert cli("diff", a, b, "--files", "--atol", 1).code == 2


def test_a_link_into_the_original_is_no_copy(a):
    b = copy_of(a)
    (b / "train.log").unlink()
    (b / "train.log").symlink_to(a / "train.log")
    shutil.rmtree(b / "folders" / "step_10")
    (b / "folders" / "step_10").symlink_to(a / "folders" / "step_10")
    differing = [each.name for each in diff_files(a, b).files]
    assert differing == ["folders/step_10/model.pt", "folders/step_10/optimizer.pt", "train.log"]
    (a.parent / "link").symlink_to(a)
    assert [note.code for note in diff_files(a, a.parent / "link").notes] == ["same_place"]
