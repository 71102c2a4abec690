"""A diff says what it left out, says it briefly, and is true only where the command exits 0."""

import re

import pytest
import torch

import ckpttool


def test_what_was_left_out_is_named(cli, save, model):
    def whole():
        return {"model": model, "ema": {k: torch.randn_like(v) for k, v in model.items()}, "codebook": torch.randn(3)}

    a, b = save(whole()), save(whole())
    outcome = cli("diff", a, b)
    assert outcome.code == 0
    assert "not compared: 15 ema tensors, 1 other tensor (codebook); --include all" in outcome.out
    assert "15 ema tensors in B" in cli("diff", save(model), b).out
    assert "15 model tensors" in cli("diff", a, b, "--ema").out
    assert "not compared" not in cli("diff", a, b, "--include", "all").out
    assert not cli("diff", save(model), save(model), "--json").json["notes"]


@pytest.mark.parametrize("stem", ["block", "a_rather_long_name_for_a_module" * 3, "層" * 40])
@pytest.mark.parametrize("flags", [(), ("--include", "all"), ("--match", "values")])
def test_the_answer_fits_two_lines_of_80_columns(cli, save, monkeypatch, stem, flags):
    monkeypatch.setenv("COLUMNS", "80")
    names = {kind: [f"{kind}{letter}{stem}.weight" for letter in "abcdef"] for kind in "scrdn"}
    a = {name: torch.randn(3) for kind in "scrd" for name in names[kind]}
    b = {name: torch.randn(2 + (kind == "c")) for kind in "crn" for name in names[kind]}
    b |= {name: a[name] for name in names["s"]} | {names["c"][0]: torch.full((3,), torch.nan)}
    lines = cli("diff", save({"model": a, "ema": a, "step": 1}), save({"model": b, "ema": b, "step": 2}), *flags).out
    answer = lines[: re.search(r"^A\s", lines, re.MULTILINE).start()].splitlines()  # A long path takes the next line.
    assert len(answer) <= 2
    assert all(len(line) + line.count("層") <= 80 for line in answer)
    assert "new NaN" in " ".join(answer)


@pytest.mark.parametrize(("a", "b"), [(1, True), (0.0, False), ([1, 2], [True, 2]), ({"on": 0}, {"on": False})])
def test_one_is_not_true(compare, model, a, b):
    everything = ckpttool.Selection(include="all")
    assert not compare({"model": model, "flag": a}, {"model": model, "flag": b}, selection=everything)
    assert compare({"model": model, "flag": b}, {"model": model, "flag": b}, selection=everything)


@pytest.mark.parametrize("allow", [(), ("cast",)])
def test_a_diff_is_true_exactly_when_the_command_exits_0(cli, save, model, allow):
    a = save(model)
    others = [model, {k: v.half() for k, v in model.items()}, {k: v + 1 for k, v in model.items()}]
    for other, passes in zip(map(save, others), (True, bool(allow), False), strict=True):
        code = cli("diff", a, other, *(f"--allow={each}" for each in allow)).code
        assert bool(ckpttool.diff(a, other, allow=allow)) is passes is (code == 0)


def test_a_rule_that_matches_on_neither_side_says_so(cli, save, model):
    a, b = save(model), save({f"net.{name}": tensor for name, tensor in model.items()})
    result = cli("diff", a, b, "--strip-prefix", "net.", "--rename", "absent=x", "--json").json
    assert result["note_codes"] == ["unused_rename"]
    assert "absent=x" in result["notes"][0]
