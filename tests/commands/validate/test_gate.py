"""Damage, values, run folders and the reports."""

import errno
import json
import re
import shlex
from xml.etree import ElementTree

import h5py
import pytest
import torch
import yaml
from safetensors.torch import save_file
from support import FIXTURES, MEMORY_BOUND, ROOT, copy_of, cut_in_half, flip_bit_in, peak_memory, raw_bytes

from ckpttool.ops.validate import validate

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
WEIGHTS = {"a.weight": torch.arange(1.0, 65.0), "a.bias": torch.ones(4)}


def causes(outcome):
    assert outcome.json["ok"] is (outcome.code == 0)
    return [check["cause"] for check in outcome.json["checks"] if check["status"] == "fail"]


def status_of(outcome, name):
    return next((check["status"], check["cause"]) for check in outcome.json["checks"] if check["check"] == name)


@pytest.fixture
def saved(tmp_path):
    def save(state=WEIGHTS, name="a.pt", **options):
        torch.save(state, tmp_path / name, **options)
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    "name", ["emmental", "graphcore", "hf", "lightning", "nnabla", "torch/epochs", "torch/timm", "torch/scripted.pt"]
)
def test_what_real_frameworks_wrote_passes(cli, name):
    assert causes(cli("validate", FIXTURES / name, "--json")) == []


@pytest.mark.parametrize(
    "content, cause",
    [
        (b"", "empty_file"),
        (LFS_POINTER, "git_lfs_pointer"),
        (b"<!DOCTYPE html><html>", "html_page"),
        (b"PK\x03\x04" + bytes(99), "truncated"),
        (bytes(999), "not_a_checkpoint"),
    ],
)
def test_damage_is_a_failed_check_and_the_other_paths_are_still_checked(cli, saved, tmp_path, content, cause):
    (tmp_path / "bad.pt").write_bytes(content)
    good = saved(name="good.pt")
    for paths in ([tmp_path / "bad.pt", good], [tmp_path]):
        outcome = cli("validate", *paths, "--json")
        assert (outcome.code, causes(outcome)) == (1, [cause])
        assert str(good) in {check["path"] for check in outcome.json["checks"]}


def edit_index(folder, keep):
    path = folder / "model.safetensors.index.json"
    path.write_text(json.dumps({"weight_map": keep(json.loads(path.read_text())["weight_map"])}))


SHARD = "model-00003-of-00003.safetensors"
FOLDER_DAMAGE = {
    "a shard is missing": (lambda f: (f / SHARD).unlink(), "missing_shard"),
    "a shard is cut": (lambda f: cut_in_half(f / SHARD), "truncated"),
    "the index is missing": (lambda f: (f / "model.safetensors.index.json").unlink(), "missing_file"),
    "the index has a name too many": (lambda f: edit_index(f, lambda m: m | {"x": SHARD}), "index_mismatch"),
    "the index lacks a shard": (
        lambda f: edit_index(f, lambda m: {k: v for k, v in m.items() if v != SHARD}),
        "index_mismatch",
    ),
    "the config is missing": (lambda f: (f / "config.json").unlink(), "missing_file"),
    "the config is cut": (lambda f: cut_in_half(f / "config.json"), "truncated"),
    "a side file is cut": (lambda f: cut_in_half(f / "generation_config.json"), "truncated"),
    "a large side file is cut": (lambda f: (f / "tokenizer.json").write_text('{"a": "' + "a" * 3_000_000), "truncated"),
    "the tokenizer is a pointer": (lambda f: (f / "tokenizer.model").write_bytes(LFS_POINTER), "git_lfs_pointer"),
}


@pytest.mark.parametrize("case", FOLDER_DAMAGE)
def test_damage_in_a_folder(cli, tmp_path, case):
    damage, cause = FOLDER_DAMAGE[case]
    damage(folder := copy_of(FIXTURES / "hf/llama", tmp_path / "model"))
    outcome = cli("validate", folder, "--quick", "--json")
    assert outcome.code == 1 and causes(outcome)[0] == cause


def test_nnabla_needs_every_parameter_that_a_solver_names(cli, tmp_path):
    run = copy_of(FIXTURES / "nnabla/adam", tmp_path / "run")
    with h5py.File(run / "params_5.h5", "a") as file:
        del file["fc1/affine/W"]
    assert causes(cli("validate", run / "checkpoint_5.json", "--json")) == ["index_mismatch"]


def test_tensors_without_data_fail(cli, saved):
    outcome = cli("validate", saved({**WEIGHTS, "b.weight": torch.empty(3, device="meta")}), "--json")
    assert causes(outcome) == ["no_data"] and status_of(outcome, "nonfinite")[0] == "skipped"


def test_nothing_to_check_never_passes(cli, saved, tmp_path):
    assert causes(cli("validate", tmp_path, "--json")) == ["no_checkpoint"]
    assert causes(cli("validate", saved({"lr": 0.1}), "--json")) == ["no_checkpoint"]
    assert cli("validate", tmp_path / "absent").code == cli("validate", "").code == 2
    assert cli("validate", saved(), "--select", "absent").code == 2


def test_a_flipped_bit_fails_unless_quick_and_strict_refuses_the_skip(cli, saved):
    flip_bit_in(path := saved(), raw_bytes(WEIGHTS["a.weight"]))
    assert causes(cli("validate", path, "--json")) == ["crc_mismatch"]
    assert causes(cli("validate", path, "--exclude", "a.weight", "--json")) == ["crc_mismatch"]
    quick = cli("validate", path, "--quick", "--json")
    assert quick.code == 0 and status_of(quick, "crc") == status_of(quick, "nonfinite") == ("skipped", "quick")
    assert causes(cli("validate", path, "--quick", "--strict", "--json")) == ["quick", "quick"]


def test_strict_tells_a_format_without_checksums_from_a_file_saved_without_them(cli, saved, tmp_path):
    save_file(WEIGHTS, tmp_path / "a.safetensors")
    assert cli("validate", tmp_path / "a.safetensors", saved(), "--strict").code == 0
    torch.serialization.set_crc32_options(False)
    try:
        path = saved()
    finally:
        torch.serialization.set_crc32_options(True)
    assert cli("validate", path).code == 0
    assert causes(cli("validate", path, "--strict", "--json")) == ["no_checksums"]


@pytest.mark.parametrize("role", ["model", "ema", "optimizer"])
def test_nonfinite_values_are_named_in_each_role(cli, saved, role):
    bad = torch.tensor([torch.nan, torch.inf, torch.inf, 0], dtype=torch.bfloat16)
    optimizer = {"state": {0: {"exp_avg": bad if role == "optimizer" else torch.ones(4)}}, "param_groups": []}
    state = {key: {**WEIGHTS, "a.bias": bad} if key == role else WEIGHTS for key in ("model", "ema")}
    path = saved({**state, "optimizer": optimizer, "best_loss": torch.tensor(torch.inf)})
    name = "optimizer/state/0/exp_avg" if role == "optimizer" else "a.bias"
    outcome = cli("validate", path)
    assert outcome.code == 1 and f"{name} ({role}): 1 NaN and 2 Inf of 4 values" in outcome.out
    assert cli("validate", path, "--allow-nonfinite", "*.weight").code == 1
    assert cli("validate", path, "--allow-nonfinite", name).code == 0
    assert cli("validate", path, "--allow-nonfinite", name, "--include", "all").code == 1


def test_a_save_in_progress_is_a_note_and_an_abandoned_one_fails(cli, tmp_path):
    run = copy_of(FIXTURES / "hf/trainer", tmp_path / "run")
    (run / "checkpoint-18/trainer_state.json").unlink()
    cut_in_half(run / "checkpoint-18/optimizer.pt")
    outcome = cli("validate", run, "--strict", "--resumable", "--json")
    assert causes(outcome) == [] and "checkpoint-18" in outcome.json["notes"][0]
    assert "incomplete" in causes(cli("validate", run / "checkpoint-18", "--json"))
    (run / "checkpoint-6/trainer_state.json").unlink()
    assert causes(cli("validate", run, "--json")) == ["incomplete"]
    assert cli("validate", f"{run}@latest").code == 0


def test_a_run_with_only_an_unfinished_save_fails(cli, tmp_path):
    (copy_of(FIXTURES / "hf/trainer/checkpoint-6", tmp_path / "checkpoint-6") / "trainer_state.json").unlink()
    assert causes(cli("validate", tmp_path, "--json")) == ["no_checkpoint"]


def test_a_run_shows_the_damaged_checkpoint_on_one_screen(cli, tmp_path):
    run = copy_of(FIXTURES / "torch/epochs", tmp_path / "run")
    cut_in_half(run / "epoch_4.pt")
    outcome = cli("validate", run)
    lines = outcome.out.splitlines()
    assert outcome.code == 1 and lines[0].startswith("FAILED: 1 of 14 checkpoints") and len(lines) < 24
    assert lines[1].endswith("epoch_4.pt") and "truncated" in lines[2]


def test_the_result_is_false_when_a_check_fails(saved):
    assert validate(saved()) and not validate([saved({"a.weight": torch.tensor([torch.nan])})])


def test_junit_and_markdown_keep_names_as_text(cli, saved, tmp_path):
    bad = saved({"<b>|\x1b[31m\x00\uffff&.weight": torch.tensor([torch.nan])}, "bad.pt")
    outcome = cli("validate", saved(), bad, "--markdown", "--junit", report := tmp_path / "reports/a.xml")
    root = ElementTree.parse(report).getroot()
    assert [root.get(key) for key in ("tests", "failures", "skipped")] == ["8", "1", "2"]
    assert [suite.get("failures") for suite in root] == ["0", "1"]
    assert root.find(".//failure").get("type") == "nonfinite" and "<b>|" in root.find(".//failure").text
    assert outcome.code == 1 and outcome.out.startswith("**FAILED**")
    assert "<b>" not in outcome.out and "\x1b" not in outcome.out + cli("validate", bad).out
    assert {len(re.findall(r"(?<!\\)\|", line)) for line in outcome.out.splitlines() if line[:1] == "|"} == {5}


def test_junit_is_whole_or_as_it_was_and_a_link_to_it_stays_one(cli, saved, tmp_path, monkeypatch):
    def disk_full(path, data):
        path.write_bytes(data[:20])
        raise OSError(errno.ENOSPC, "No space left on device")

    path, folder = saved(), tmp_path / "reports"
    folder.mkdir()
    (report := folder / "a.xml").write_text("earlier")
    (link := tmp_path / "link.xml").symlink_to(report)
    with monkeypatch.context() as patch:
        patch.setattr("ckpttool.writers.one_file.write_file", disk_full)
        assert cli("validate", path, "--junit", link).code == 2
    assert [file.read_text() for file in folder.iterdir()] == ["earlier"]
    assert cli("validate", path, "--junit", link).code == 0
    assert link.is_symlink() and report.read_text().endswith("</testsuites>\n")


def test_junit_replaces_an_old_report_on_an_error_but_never_a_checkpoint(cli, saved, tmp_path):
    path, report = saved(), tmp_path / "a.xml"
    assert cli("validate", path, "--junit", report).code == 0
    assert cli("validate", tmp_path / "absent", "--junit", report).code == 2
    assert ElementTree.parse(report).getroot().get("errors") == "1"
    before = path.read_bytes()
    assert cli("validate", "--junit", path, path).code == 2 and path.read_bytes() == before


def test_the_pre_commit_hook_passes_on_every_sound_file_that_it_selects(cli):
    (hook,) = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    files = [path.as_posix() for family in ("hf", "torch", "lightning") for path in (FIXTURES / family).rglob("*")]
    chosen = [name for name in files if re.search(hook["files"], name) and not re.search(hook["exclude"], name)]
    assert len(chosen) > 40
    assert causes(cli(*shlex.split(hook["entry"])[1:], *chosen, "--json")) == []


@pytest.mark.slow
def test_memory_does_not_grow_with_the_file(saved):
    path = saved({"a.weight": torch.full((300_000_000,), torch.nan, dtype=torch.bfloat16)})
    try:
        assert peak_memory("validate", path, exits=(1,)) < MEMORY_BOUND
    finally:
        path.unlink()


@pytest.mark.parametrize(
    "name",
    ["data/model.safetensors", "results/deep/logits.pt", "net.onnx", "llama/onnx/model.onnx", "llama/a/b/model.onnx"],
)
@pytest.mark.parametrize("with_a_run", [False, True])
def test_no_file_of_weights_under_a_folder_is_passed_over_in_silence(saved, tmp_path, name, with_a_run):
    saved()
    if name.startswith("llama"):
        copy_of(FIXTURES / "hf/llama", tmp_path / "llama")
    if with_a_run:
        copy_of(FIXTURES / "hf/trainer", tmp_path / "run")
    (file := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    if file.suffix == ".onnx":
        file.write_bytes(min(FIXTURES.rglob("net.onnx")).read_bytes())
    else:
        (torch.save if file.suffix == ".pt" else save_file)(WEIGHTS, file)

    result = validate(tmp_path)
    named = [note.rpartition(": ")[2] for note in result.notes if note.code == "not_checked"]
    assert result and named == ([] if file.parent in result.by_path() else [name])
    assert not any(note.code == "not_checked" for note in validate([tmp_path, file]).notes)
    cut_in_half(file)
    assert [check.cause for check in validate(tmp_path).failures] == ["truncated"]


def test_a_data_set_and_a_linked_folder_are_named_and_fail_nothing(tmp_path):
    run = copy_of(FIXTURES / "hf/trainer", tmp_path / "run")
    (run / "train.npz").write_bytes(b"PK\3\4 cut short")
    (run / "older").symlink_to(FIXTURES / "torch/epochs")
    (run / "newest").symlink_to("checkpoint-18")
    (run / "superseded").mkdir()
    (run / "superseded/step_9.pt").write_bytes(b"")
    result = validate(run)
    named = [note.rpartition(": ")[2] for note in result.notes if note.code == "not_checked"]
    assert result and named == ["train.npz", "older (a link)"]


@pytest.mark.parametrize("name", ["output", "results"])
def test_a_model_in_a_folder_that_is_named_like_data_is_checked(saved, tmp_path, name):
    saved()
    model = copy_of(FIXTURES / "hf/llama", tmp_path / name)
    assert model in validate(tmp_path).by_path()
