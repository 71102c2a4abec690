"""What every store promises. A new kind of store joins the fixtures in conftest.py."""

import json
import pickle

import pytest
import torch
from safetensors.torch import save

import ckpttool
from ckpttool.storage import files, removal
from ckpttool.storage.files import as_path
from ckpttool.storage.store import store_of

SAVE = {"models/net_5.pth": b"weights", "states/5/mark": b"m", "states/5/deep/moments": b"moments"}
KEPT = {"models/net_6.pth": b"newer", "states/6/mark": b"m"}


def fill(place, contents, under="run"):
    for name, data in contents.items():
        place.put(f"{under}/{name}", data)
    return as_path(place.url(under))


def held(place, under="run"):
    return {name.removeprefix(f"{under}/"): place.get(name) for name in place.names()}


def write(folder, contents, **options):
    with store_of(folder).stage(folder, list(contents)) as stage:
        for name, data in contents.items():
            stage.path(name).write_bytes(data)
            stage.send(name)
        stage.commit(list(contents), **options)


def planned(run):
    """The arguments that remove SAVE."""
    inside = [run / name for name in SAVE]
    return run, [run / "models/net_5.pth", run / "states/5"], inside, [removal.stamp(file) for file in inside]


def cause_of(call, *arguments, **options):
    with pytest.raises(ckpttool.CheckpointError) as caught:
        call(*arguments, **options)
    return caught.value.cause


def test_files_and_folders_are_told_apart(readable):
    run = fill(readable, {"b +é.bin": b"12", "empty.bin": b"", "a/inner.bin": b"3"})
    assert files.list_folder(run) == files.Listing(("b +é.bin", "empty.bin"), ("a",))
    assert files.files_under(run) == [run / "b +é.bin", run / "empty.bin", run / "a/inner.bin"]
    assert [files.is_dir(run / name) for name in ("a", "empty.bin", "none")] == [True, False, False]
    assert [files.lexists(run / name) for name in ("a", "empty.bin", "none")] == [True, True, False]
    assert cause_of(files.list_folder, run / "none") == cause_of(files.open_file, run / "none.bin") == "not_found"
    assert cause_of(files.open_file, run / "a") == "not_a_checkpoint"
    assert files.is_same_file(run / "empty.bin", as_path(readable.url("run/empty.bin")))
    assert not files.is_same_file(run / "empty.bin", run / "b +é.bin")
    assert files.splits_at(as_path(readable.url("run@best:a/b")), "@")[-1] == (run, "best:a/b")


def test_any_range_is_read_and_never_of_two_versions(readable):
    data = bytes(range(251)) * 2000
    blob = pickle.loads(pickle.dumps(files.open_file(fill(readable, {"a.bin": data}) / "a.bin")))
    assert (blob.size, blob.read(100, 50), blob.read(len(data) - 3, 9)) == (len(data), data[100:150], data[-3:])
    readable.put("run/a.bin", data[::-1] + b"more")
    assert cause_of(blob.read, 250_000, 100) == "file_changed"


def test_a_store_that_is_only_read_says_so(readable):
    run = fill(readable, SAVE)
    store = store_of(run)
    if store.can_write:
        store.require_vacant(run / "new", overwrite=False)
    else:
        assert cause_of(write, run, {"new": b""}) == cause_of(store.remove, *planned(run)) == "read_only_store"
    assert held(readable) == SAVE


@pytest.mark.parametrize("contents", [{"a": b""}, {"a": b"1", "sub/b": b"2", "mark": b"3"}], ids=["one", "several"])
def test_files_are_written_and_replaced_only_when_asked(writable, contents):
    write(as_path(writable.url("run")), contents)
    assert held(writable) == contents
    run, newer = fill(writable, {"stale": b"old"}), dict.fromkeys(contents, b"newer")
    assert cause_of(write, run, newer) == "exists"
    assert held(writable) == {**contents, "stale": b"old"}
    write(run, newer, remove=["stale"], overwrite=True)
    assert held(writable) == newer


@pytest.mark.parametrize("before", [{}, {"a": b"old", "mark": b"old"}], ids=["new", "replacing"])
def test_what_is_not_committed_is_thrown_away(writable, before):
    run = fill(writable, before)
    with pytest.raises(KeyboardInterrupt), store_of(run).stage(run, ["a", "mark"]) as stage:
        for name in ("a", "mark"):
            stage.path(name).write_bytes(b"new")
            stage.send(name)
        raise KeyboardInterrupt
    assert held(writable) == before


def test_a_save_in_sibling_folders_goes_whole(writable):
    run = fill(writable, SAVE | KEPT)
    store = store_of(run)
    with store.lock(run):
        store.remove(*planned(run))
        assert store.finish_removals(run) == []
    assert held(writable) == KEPT
    assert files.list_folder(as_path(run) / "states").folders == ("6",)


@pytest.mark.parametrize("change", ["models/net_5.pth", "states/5/new"])
def test_a_save_that_has_changed_since_the_plan_stays(writable, change):
    arguments = planned(run := fill(writable, SAVE))
    writable.put(f"run/{change}", b"written since")
    assert cause_of(store_of(run).remove, *arguments) == "run_changed"
    assert held(writable) == {**SAVE, change: b"written since"}


def test_nothing_outside_the_run_is_removed(writable):
    run, _, inside, stamps = planned(fill(writable, SAVE))
    for path in (run / "states", run / "models/net_5.pth"):
        assert cause_of(store_of(run).remove, run / "states", [path], inside, stamps) == "outside_run"
    assert held(writable) == SAVE


def test_the_trash_gets_the_same_paths_or_is_refused(writable):
    run = fill(writable, SAVE | KEPT)
    if store_of(run).can_rename:
        store_of(run).remove(*planned(run), run / "bin")
        assert held(writable) == KEPT | {f"bin/{name}": data for name, data in SAVE.items()}
    else:
        assert cause_of(store_of(run).remove, *planned(run), run / "bin") == "bad_trash"
        assert held(writable) == SAVE | KEPT


def test_convert_and_prune(writable, cli):
    weights = {f"layers.{index}.weight": torch.randn(40, 25) for index in range(3)}
    for step in (1, 2, 3):
        state = json.dumps({"global_step": step}).encode()
        model = save({name: each + step / 100 for name, each in weights.items()})
        contents = {"config.json": b"{}", "model.safetensors": model, "trainer_state.json": state}
        fill(writable, contents, f"run/checkpoint-{step}")
    run, out = writable.url("run"), writable.url("release/model")
    for more in (["--max-shard-size", "5kB", "--verify"], ["--force"]):
        assert cli("convert", f"{run}@latest", out, "--to", "hf", *more).code == 0
        assert cli("diff", f"{run}@3", out).code == 0
    assert cli("convert", out, writable.url("release/model.pt")).code == 0
    assert cli("diff", out, writable.url("release/model.pt")).code == 0
    assert cli("prune", run, "--keep", 1, "--yes").code == 0
    released = ["release/model.pt", "release/model/config.json", "release/model/model.safetensors"]
    assert writable.names() == [*released, *(f"run/checkpoint-3/{name}" for name in contents)]


def test_a_checkpointer_saves_rotates_and_goes_back(file_system):
    run, model = file_system.url("run"), torch.nn.Linear(8, 8)
    with ckpttool.Checkpointer(run, keep=2) as checkpointer:
        for step in (1, 2, 3):
            model.bias.data.fill_(step)
            checkpointer.save(step, {"model": model})
    with ckpttool.Checkpointer(run, keep=2) as checkpointer:
        checkpointer.resume({"model": model}, source=2)
        assert model.bias.tolist() == [2] * 8
        checkpointer.save(3, {"model": model})
    assert {name.rpartition("/")[0] for name in file_system.names()} == {
        "run/step_2", "run/step_3", "run/superseded/step_3",
    }  # fmt: skip
    assert ckpttool.validate(run).ok
