import hashlib
import itertools
import math
import os
import re
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from support import FIXTURES, raw_bytes

import ckpttool
from ckpttool.compute import spans
from ckpttool.model.folding import fold


def saved(tmp_path, state):
    torch.save(state, tmp_path / "model.pt")
    return tmp_path / "model.pt"


def test_the_header(cli):
    text = " ".join(cli("inspect", FIXTURES / "torch/training.pt").out.split())
    for expected in (
        "parameters 58 in 4 tensors, float32",
        "step 120, epoch 3",
        "val_loss=0.4375",
        "hidden_size=8",
        "AdamW (lr 0.001)",
        "model 232 B, optimizer 480 B",
        "resumable yes",
        "argparse.Namespace (!)",
    ):
        assert expected in text


def test_all_shows_every_tensor_and_the_state_tree(cli):
    text = cli("inspect", FIXTURES / "torch/training.pt", "--all").out
    assert "optimizer/state/3/exp_avg_sq" in text
    assert "dataset: toy" in text


def test_layers_fold_and_wrappers_and_ties_are_noted(cli, tmp_path):
    state = {f"module.layers.{i}.experts.{j}.up.weight": torch.ones(2) for i in range(32) for j in range(8)}
    state["module.embed.weight"] = state["module.head.weight"] = torch.ones(3)
    text = cli("inspect", saved(tmp_path, state)).out
    assert "module.layers.{0..31}.experts.{0..7}.up.weight" in text
    assert "module.embed.weight = module.head.weight" in text
    assert "module. in 258 names" in text


def test_a_model_of_thousands_of_unlike_tensors_fits_a_screen(cli, tmp_path):
    names = ("".join(letters) for letters in itertools.product("abcdefgh", repeat=4))
    path = saved(tmp_path, {f"{name[:2]}.{name[2:]}.weight": torch.ones(1) for name in names})
    assert len(cli("inspect", path).out.splitlines()) <= 40


def expand(name):
    pieces = re.split(r"\{(.*?)\}", name)
    options = [
        [piece]
        if index % 2 == 0
        else [n for a, b in re.findall(r"(\d+)(?:\.\.(\d+))?", piece) for n in range(int(a), int(b or a) + 1)]
        for index, piece in enumerate(pieces)
    ]
    return {"".join(map(str, choice)) for choice in itertools.product(*options)}


@given(st.sets(st.from_regex(r"[ab]\.0?[0-3]\.[xy][0-2]\.w", fullmatch=True)))
def test_a_folded_name_stands_for_exactly_its_members(names):
    groups = fold(sorted(names), lambda name: name)
    assert sorted(name for _, members in groups for name in members) == sorted(names)
    assert all(expand(label) == set(members) for label, members in groups)


def test_text_from_a_file_stays_text(cli, tmp_path):
    hostile = "[bold red]a\x1b[2J\x9b\u202e\n"
    path = saved(tmp_path, {"model": {f"{hostile}.weight": torch.ones(1)}, "config": {hostile: hostile}})
    for flags in ([], ["--all"], ["--json"], ["--part", "none"]):
        shown = cli("inspect", path, *flags)
        assert "[bold red]a" in shown.out + shown.err
        assert not set(shown.out + shown.err) & set("\x1b\x9b\u202e")


@pytest.mark.parametrize("scale", [1.0, 1e300, 1e-300])
def test_statistics_across_spans(tmp_path, monkeypatch, scale):
    monkeypatch.setattr(spans, "_SPAN_BYTES", 1 << 20)
    finite = torch.randn(400_000, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) + 3
    finite[:7] = 0
    values = torch.cat([finite * scale, torch.tensor([math.nan, math.inf, -math.inf])])
    found = ckpttool.inspect(saved(tmp_path, {"w": values}), stats=True).groups[0].statistics
    assert (found.zeros, found.nan, found.inf) == (7, 1, 2)
    expected = torch.stack([finite.min(), finite.max(), finite.mean(), finite.std(correction=0)]).tolist()
    assert [value / scale for value in (found.min, found.max, found.mean, found.std)] == pytest.approx(expected)
    assert list(found.histogram) == torch.histc(finite, 10).tolist()


def test_statistics_of_other_kinds(cli, tmp_path):
    state = {
        "big": torch.tensor([2**62 + 1, -5]),
        "flags": torch.tensor([True, False]),
        "complex": torch.tensor([3 + 4j]),
        "nan": torch.tensor([math.nan]).to(torch.float8_e4m3fn),
        "empty": torch.zeros(0),
        "meta": torch.zeros(2, device="meta"),
    }
    found = {t["name"]: t["stats"] for t in cli("inspect", saved(tmp_path, state), "--stats", "--json").json["tensors"]}
    assert (found["big"]["max"], found["flags"]["mean"], found["complex"]["max"]) == (2**62 + 1, 0.5, 5)
    assert (found["nan"]["nan"], found["nan"]["mean"], found["empty"]["min"], found["meta"]) == (1, None, None, None)


def test_the_fingerprint_follows_its_documented_algorithm_in_any_format(tmp_path):
    state = {"b.weight": torch.randn(3, 2).T, "é": torch.tensor(1)}
    lines = [
        f"{len(name.encode())}:{name} {str(t.dtype)[6:]} {','.join(map(str, t.shape))} "
        f"{hashlib.sha256(raw_bytes(t)).hexdigest()}\n"
        for name, t in sorted(state.items())
    ]
    save_file({name: tensor.contiguous() for name, tensor in state.items()}, tmp_path / "model.safetensors")
    for path in (tmp_path / "model.safetensors", saved(tmp_path, {"net": state, "rng": torch.get_rng_state()})):
        assert (
            ckpttool.inspect(path, hash=True).fingerprint == f"v1:{hashlib.sha256(''.join(lines).encode()).hexdigest()}"
        )


def test_selection(cli, tmp_path):
    def names(*flags):
        return [(t["role"], t["name"]) for t in cli("inspect", path, *flags, "--json").json["tensors"]]

    layer = torch.nn.Linear(1, 1).state_dict
    path = saved(tmp_path, {"G": layer(), "D": layer(), "G_ema": layer(), "rng": torch.get_rng_state()})
    assert names("--part", "D", "--include", "model") == [("model", "weight"), ("model", "bias")]
    assert names("--ema", "--exclude", "bias") == [("model", "weight"), ("rng", "rng")]
    assert names("--select", "*.bias", "--exclude", "G.*") == [("model", "D.bias")]
    for flags, cause in (
        (["--select", "x"], "no_match"),
        (["--part", "x"], "no_such_part"),
        (["--include", "x"], "usage"),
    ):
        assert cli("inspect", path, *flags, "--json").json["error"]["cause"] == cause


def test_progress_reaches_its_total():
    calls = []
    resources = ckpttool.Resources(progress=lambda *call: calls.append(call))
    ckpttool.inspect(FIXTURES / "hf/llama", hash=True, resources=resources)
    assert ("hashing", 6736 * 2, 6736 * 2) in calls


def test_the_module_runs_in_an_ascii_locale_and_into_a_closed_pipe(tmp_path):
    command = [sys.executable, "-m", "ckpttool", "inspect", saved(tmp_path, {"größe.weight": torch.ones(3)}), "--stats"]
    done = subprocess.run(command, capture_output=True, env={**os.environ, "PYTHONIOENCODING": "ascii"})
    assert (done.returncode, b"gr\\xf6\\xdfe.weight" in done.stdout) == (0, True)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_version_and_usage_errors(cli):
    assert cli("--version").out == f"ckpttool {ckpttool.__version__}\n"
    failed = cli("inspect", "--no-such-flag", "--json")
    assert (failed.code, failed.json["error"]["cause"]) == (2, "usage")
    assert "Traceback" in cli("inspect", "no-such-file", "--debug").err
