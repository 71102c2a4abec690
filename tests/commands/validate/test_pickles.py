"""Pickles that run code fail and are shown as calls. Other classes are named, with the line that would load them."""

import argparse
import io
import os
import pickle
import subprocess

import numpy
import pytest
import torch
from support.tiny_llama import failures

from ckpttool import validate
from ckpttool.model.pickle_names import allowing_line, runs_code

WEIGHTS = {"fc.weight": torch.ones(2, 2)}


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


class Settings:
    pass


@pytest.mark.parametrize(
    "call, shown",
    [
        (Call(os.system, "echo hi"), ".system('echo hi')"),
        (Call(eval, "1 + 1"), ".eval('1 + 1')"),
        (Call(subprocess.check_output, ["echo", "hi"]), ".check_output(['echo', 'hi'])"),
    ],
)
def test_a_call_that_runs_code_fails_and_comes_first(cli, tmp_path, call, shown):
    state = {"model": WEIGHTS, "args": argparse.Namespace(a=numpy.ones(2)), "own": Settings(), "note": call}
    torch.save(state, path := tmp_path / "a.pt")
    with pytest.raises(pickle.UnpicklingError):
        torch.load(path, weights_only=True)
    assert failures(validate(path, quick=True)) == [("pickle", "runs_code")]
    for command in ("validate", "inspect"):
        out = cli(command, path).out
        assert shown in out.splitlines()[1] and "add_safe_globals" not in out
    assert f"{shown}>" in cli("inspect", path, "--all").out.partition("state:")[2]


def test_a_function_that_is_only_handed_on_or_lies_in_an_inner_pickle_fails_too(tmp_path):
    torch.save({"model": WEIGHTS, "x": Call(map, eval, ["1"])}, tmp_path / "a.pt")
    torch.save(Call(eval, "1"), inner := io.BytesIO(), _use_new_zipfile_serialization=False)
    torch.save({"model": WEIGHTS, "x": Call(torch.storage._load_from_bytes, inner.getvalue())}, tmp_path / "b.pt")
    assert failures(validate([tmp_path / "a.pt", tmp_path / "b.pt"])) == [("pickle", "runs_code")] * 2


def test_the_line_that_inspect_offers_lets_torch_load_the_file(cli, tmp_path):
    state = {"model": WEIGHTS, "args": argparse.Namespace(a=numpy.ones(2)), "own": Settings()}
    torch.save(state, path := tmp_path / "a.pt")
    out = cli("inspect", path).out
    lines = {line[:12].strip(): line[12:] for line in out.splitlines()}
    assert "Settings" in lines["pickle"] and "Namespace" in lines["familiar"] and "Namespace" not in lines["pickle"]
    assert validate(path) and "safe" not in out.replace("add_safe_globals", "")
    assert lines["if trusted"] in validate(path, weights_only=True).failures[0].details[-1]
    before = torch.serialization.get_safe_globals()
    try:
        modules = {"torch": torch, "numpy": numpy, "argparse": argparse, __name__.split(".")[0]: __import__(__name__)}
        exec(lines["if trusted"], modules)
        assert isinstance(torch.load(path, weights_only=True)["own"], Settings)
    finally:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(before)


def test_names_are_told_apart_exactly_and_only_plain_ones_are_offered_as_code():
    assert all(map(runs_code, ["nt.system", "torch.serialization.os.system", "builtins.eval.__call__"]))
    assert not any(map(runs_code, ["chaos.system", "my.evaluation.Eval", "torch.nn.Module.eval", "os.PathLike"]))
    assert allowing_line(["a.b]); print([1"]) is None
