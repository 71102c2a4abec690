"""Bad input gets exit 2 and one message that names the file, the cause and the remedy."""

import errno
import json
import os
import pickle
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from support import FIXTURES, copy_of, cut_in_half, flip_bit_in, raw_bytes

import ckpttool

FILES = [
    "torch/training.pt",
    "torch/legacy.pth",
    "torch/scripted.pt",
    "hf/gpt2/model.safetensors",
    "nnabla/adam/params_5.h5",
    "nnabla/model.nnp",
    "nnabla/model.protobuf",
]


def cause_of(cli, path, *flags):
    plain, failed = cli("inspect", path, *flags), cli("inspect", path, *flags, "--json")
    assert (plain.code, plain.out, failed.code) == (2, "", 2)
    error = failed.json["error"]
    assert plain.err.count("\n") == 1
    assert error["path"] in plain.err
    return error["cause"]


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "empty_file"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git_lfs_pointer"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html><body>404</body></html>", "html_page"),
        (b"<?xml version='1.0'?><Error><Code>AccessDenied</Code></Error>", "html_page"),
        (b"some notes\n", "not_a_checkpoint"),
        (b'{"hidden_size": 8}', "not_a_checkpoint"),
        (bytes(4096), "not_a_checkpoint"),
        (b"PK", "truncated"),
        (b"\x80\x04\x8e" + struct.pack("<Q", 2**60), "truncated"),
        (b"\x80\x02X\xff\xff\xff\xff", "truncated"),
        (b"\x80\x02\x86.", "corrupt"),
        (b"\x80\x02" + b"]" * 1000 + b"a" * 999 + b".", "limit_exceeded"),
        (b"\x80\x02})" + b"\x85" * 100_000 + b"Ns.", "limit_exceeded"),
        (b"\x80\x02})" + b"2\x86" * 200 + b"Ns.", "limit_exceeded"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_are_no_checkpoint(cli, tmp_path, contents, cause):
    (tmp_path / "model.pt").write_bytes(contents)
    assert cause_of(cli, tmp_path / "model.pt") == cause


@pytest.mark.parametrize("name", FILES)
def test_truncated_files(cli, tmp_path, name):
    path = copy_of(FIXTURES / name, tmp_path / "model")
    cut_in_half(path)
    assert cause_of(cli, path) == "truncated"


def test_paths_that_lead_nowhere(cli, tmp_path):
    (tmp_path / "link.pt").symlink_to("gone.pt")
    (tmp_path / "empty").mkdir()
    assert cause_of(cli, tmp_path / "gone.pt") == cause_of(cli, tmp_path / "link.pt") == "not_found"
    assert cause_of(cli, tmp_path / "empty") == cause_of(cli, os.devnull) == "not_a_checkpoint"
    assert cli("inspect", "", "--json").json["error"]["cause"] == "usage"


def test_no_permission(cli, monkeypatch):
    def denied(path, *args, **kwargs):  # The tests may run as root, whom no mode stops.
        raise PermissionError(errno.EACCES, "Permission denied", path)

    monkeypatch.setattr(os, "open", denied)
    assert cause_of(cli, FIXTURES / "torch/training.pt") == "permission_denied"


def test_missing_shard_index_and_shards_outside(cli, tmp_path):
    folder = copy_of(FIXTURES / "hf/llama", tmp_path / "llama")
    index = folder / "model.safetensors.index.json"
    (folder / "model-00002-of-00003.safetensors").rename(tmp_path / "outside.safetensors")
    assert cause_of(cli, folder) == "missing_shard"
    index.write_text(index.read_text().replace("model-00002-of-00003", "../outside"))
    assert cause_of(cli, folder) == "external_reference"
    index.unlink()
    assert cause_of(cli, folder) == "missing_file"


def test_an_index_that_lists_a_tensor_no_shard_has_is_shown_but_not_opened(cli, tmp_path):
    folder = copy_of(FIXTURES / "hf/llama", tmp_path / "llama")
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    index["weight_map"]["extra.weight"] = "model-00001-of-00003.safetensors"
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    shown = cli("inspect", folder, "--hash", "--json").json
    assert ([problem["cause"] for problem in shown["problems"]], shown["fingerprint"]) == (["index_mismatch"], None)
    with pytest.raises(ckpttool.DamagedError, match=r"extra\.weight"):
        ckpttool.open(folder)


def test_weights_stay_readable_beside_a_damaged_optimizer(cli, tmp_path):
    folder = copy_of(FIXTURES / "hf/trainer/checkpoint-6", tmp_path / "checkpoint-6")
    cut_in_half(folder / "optimizer.pt")
    assert cause_of(cli, folder) == "truncated"
    shown = cli("inspect", folder, "--include", "model", "--json").json
    assert (len(shown["tensors"]), shown["resumable"]) == (25, False)


@pytest.mark.parametrize("flag", ["--hash", "--stats"])
@pytest.mark.parametrize("view", [lambda w: w, lambda w: w.T, lambda w: w[30:]], ids=["whole", "strided", "part"])
def test_a_flipped_bit_is_never_reported_as_a_value(cli, tmp_path, view, flag):
    weight, path = torch.randn(40, 50), tmp_path / "model.pt"
    torch.save({"fc.weight": view(weight)}, path)
    assert cli("inspect", path, flag).code == 0
    flip_bit_in(path, raw_bytes(weight[7]))
    assert cause_of(cli, path, flag) == "crc_mismatch"


def test_a_flipped_bit_in_the_pickle(cli, tmp_path):
    path = copy_of(FIXTURES / "torch/training.pt", tmp_path / "model.pt")
    flip_bit_in(path, b"val_loss")
    assert cause_of(cli, path) == "crc_mismatch"


def test_a_view_past_the_end_of_its_storage(cli, tmp_path):
    torch.save({"w": torch.ones(77)}, tmp_path / "good.pt")
    with zipfile.ZipFile(tmp_path / "good.pt") as old, zipfile.ZipFile(tmp_path / "bad.pt", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"K\x00KM\x85", b"K\x01KM\x85"))
    assert cause_of(cli, tmp_path / "bad.pt") == "corrupt"


def test_a_broadcast_of_absurd_size_is_listed_but_not_read(cli, tmp_path):
    torch.save({"w": torch.ones(1).expand(10**6, 10**6)}, tmp_path / "wide.pt")
    assert cli("inspect", tmp_path / "wide.pt", "--json").json["parameters"] == 10**12
    assert cause_of(cli, tmp_path / "wide.pt", "--hash") == "limit_exceeded"


def test_cycles_and_doubling_references_end(cli, tmp_path):
    doubling, cycle = [torch.ones(2)], {}
    for _ in range(60):
        doubling = [doubling, doubling]
    cycle["self"] = cycle
    torch.save({"model": {"fc.weight": torch.ones(2)}, "config": {"a": doubling, "b": cycle}}, tmp_path / "refs.pt")
    assert cli("inspect", tmp_path / "refs.pt", "--json").json["parameters"] == 2


def test_what_cannot_be_streamed_is_capped(cli, tmp_path):
    (tmp_path / "arrays.pkl").write_bytes(pickle.dumps({"w": np.ones(500_000)}, 2))
    assert cause_of(cli, tmp_path / "arrays.pkl", "--max-memory", "1MB") == "memory_limit"
    (tmp_path / "arrays.pkl").write_bytes(pickle.dumps({"w": np.ones(500_000)}, 4))
    assert cli("inspect", tmp_path / "arrays.pkl", "--stats", "--max-memory", "1MB").code == 0


def test_a_file_that_changes_after_opening(tmp_path):
    path = tmp_path / "model.pt"
    torch.save({"w": torch.ones(3)}, path)
    (tensor,) = ckpttool.open(path).tensors
    torch.save({"w": torch.zeros(300)}, path)
    with pytest.raises(ckpttool.UnreadableError, match="changed"):
        tensor.read()


def test_reading_needs_no_preadv(monkeypatch):
    expected = ckpttool.inspect(FIXTURES / "hf/llama-bin", hash=True).fingerprint
    monkeypatch.delattr(os, "preadv", raising=False)
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    assert ckpttool.inspect(FIXTURES / "hf/llama-bin", hash=True).fingerprint == expected


def test_an_hdf5_error_that_is_still_held_at_exit_does_not_crash(tmp_path):
    cut_in_half(path := copy_of(FIXTURES / "nnabla/adam/params_5.h5", tmp_path / "cut.h5"))
    script = "import ckpttool, gc, sys\ntry: ckpttool.open(sys.argv[1])\nexcept Exception as e: e.me = e\ngc.freeze()"
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == 0
