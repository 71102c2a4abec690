"""The command: exit codes, JSON, the screen and Markdown."""

import html
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from support import FIXTURES, MEMORY_BOUND, peak_memory, real_model

from ckpttool.model.phrases import printable
from ckpttool.render import markdown

TRAINER = FIXTURES / "hf" / "trainer"


@pytest.fixture(autouse=True)
def terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")


def rendered(text):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(text)


def test_two_bare_tensors_are_compared_without_a_flag(tmp_path, cli):
    for name, value in (("a", 1.0), ("b", 1.0), ("c", 2.0)):
        torch.save(torch.full((3,), value), tmp_path / f"{name}.pt")
    assert [cli("diff", tmp_path / "a.pt", tmp_path / other).code for other in ("b.pt", "c.pt")] == [0, 1]


def test_exit_codes(cli, save, model):
    a, near = save(model), save({name: tensor + 1e-4 for name, tensor in model.items()})
    wrapped = save({f"module.{name}": tensor.half() for name, tensor in model.items()})
    for arguments, code, verdict in [
        ([a, a], 0, "identical"),
        ([a, near], 1, "different"),
        ([a, near, "--quick"], 1, "different"),
        ([a, near, "--atol", "1e-3"], 0, "close"),
        ([a, wrapped], 1, "equivalent"),
        ([a, wrapped, "--allow", "rename,cast"], 0, "equivalent"),
        ([a, wrapped, "--unwrap", "--allow", "cast"], 0, "equivalent"),
    ]:
        outcome = cli("diff", *arguments)
        assert (outcome.code, outcome.out.partition(":")[0]) == (code, verdict)
        assert cli("diff", *arguments, "--json").json["verdict"] == verdict
        assert cli("diff", *arguments, "--markdown").code == cli("diff", *arguments, "--all").code == code
    assert "--allow rename,cast" in cli("diff", a, wrapped).out


@pytest.mark.parametrize("flags", [["--atol", "-1"], ["--rtol", "nan"], ["--allow", "typo"], ["--markdown"]])
def test_bad_flags(cli, save, model, flags):
    outcome = cli("diff", save(model), save(model), *flags, "--json")
    assert (outcome.code, outcome.json["error"]["cause"]) == (2, "usage")


def test_json_has_the_contracts_keys(cli, save):
    a = {"w": torch.tensor([3.0, 4.0]), "n": torch.ones(1), "old": torch.ones(2)}
    b = {"w": torch.tensor([3.0, 5.0]), "n": torch.tensor([torch.nan]), "new": torch.ones(3)}
    keys = ("role", "name", "name_b", "status", "max_abs", "rel_l2", "cosine", "changed")
    assert [tuple(map(each.get, keys)) for each in cli("diff", save(a), save(b), "--json").json["tensors"]] == [
        ("model", "w", "w", "changed", 1, pytest.approx(0.2), pytest.approx(29 / 5 / 34**0.5), 1),
        ("model", "n", "n", "changed", "nan", "nan", "nan", 1),
        ("model", "old", None, "removed", None, None, None, None),
        ("model", "new", "new", "added", None, None, None, None),
    ]


@pytest.mark.parametrize("columns", [80, 100])
def test_a_large_model_fits_one_screen(cli, save, monkeypatch, tmp_path, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    monkeypatch.chdir(tmp_path)
    names = [f"language_model.model.layers.{n}.mlp.{part}_proj.weight" for n in range(80) for part in "abcdefghijkl"]
    a = {name: torch.ones(4) for name in names}
    b = {name: torch.full((4,), 3.0 if ".17.mlp.c" in name else 1.01) for name in names}
    b[names[0]][0] = torch.nan
    paths = save(a, ".safetensors").name, save(b, ".safetensors").name
    lines = cli("diff", *paths).out.splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= columns
    assert lines[0].startswith(f"different: new NaN in {names[0]}")
    first, second = [line for line in lines if "█" in line][:2]
    assert first.endswith("1 new NaN")
    assert re.search(r"\{0..79\}.mlp.c_proj.weight +17 +200%  █{10}", second)
    assert "layers.{0..79}" in second or any(line.endswith("layers.") for line in lines[: lines.index(second)])
    assert sum("█" in line for line in cli("diff", *paths, "--top", "3").out.splitlines()) == 3
    assert set(names) <= set(cli("diff", *paths, "--all").out.split())


def test_a_grown_embedding_on_the_screen(cli, save):
    out = cli("diff", save({"e": torch.ones(4, 3)}), save({"e": torch.ones(6, 3)})).out
    assert "[4, 3] -> [6, 3], the first 4 rows are the same" in out
    assert "100% of A's 12 parameters, 67% of B's 18" in out


def test_two_steps_of_a_real_run(cli):
    out = cli("diff", TRAINER / "checkpoint-6", TRAINER / "checkpoint-18", "--include", "all").out
    assert "step 6 -> 18" in out and "eval_loss" in out and "optimizer: 75 changed" in out


def test_names_stay_text(cli, save):
    name = "a|b <img src=x> [l](x) `c` \x1b[31m\n# h"
    paths = save({name: torch.ones(2), "w": torch.ones(1)}), save({name: torch.zeros(2), "w": torch.ones(1)})
    assert "\x1b" not in cli("diff", *paths).out
    page = rendered(cli("diff", *paths, "--markdown").out)
    assert f"<td>{html.escape(printable(name))}</td>" in page
    assert not re.search("<(img|a|code|h1)", page)


@given(st.text("ab1 \\`*_[]()<>|~&#$!{}:.@-+=/\n", min_size=1))
def test_escaped_text_renders_as_itself(text):
    expected = html.escape(printable(text).strip(" "))
    if expected:
        assert rendered(markdown.escape(text)).replace("<!-- -->", "") == f"<p>{expected}</p>\n"
        assert f"<td>{expected}</td>" in rendered(markdown.table(["h"], [[text]])).replace("<!-- -->", "")


def test_a_bin_and_a_safetensors_folder_of_a_tied_model(cli, tmp_path):
    from transformers import BertConfig, BertForMaskedLM

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = BertForMaskedLM(BertConfig(vocab_size=16, **sizes))
    model.save_pretrained(tmp_path / "hf")
    torch.save(model.state_dict(), tmp_path / "tied.bin")
    torch.save({name: tensor.clone() for name, tensor in model.state_dict().items()}, tmp_path / "copies.bin")
    for other in ("tied.bin", "copies.bin"):
        result = cli("diff", tmp_path / other, tmp_path / "hf", "--json").json
        assert result["verdict"] == "identical"
        assert any(each["matched_by"] == "tie" for each in result["tensors"])


@pytest.mark.slow
def test_a_real_finetune(cli):
    from safetensors.torch import load_file

    base = real_model("distilbert/distilbert-base-uncased")
    tuned = real_model("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    result = cli("diff", base, tuned, "--json").json
    assert result["summary"] == (
        "changed: embeddings, layers 0-5 (3.2%); removed: vocab_*; added: classifier, pre_classifier"
    )
    before, after = load_file(base / "model.safetensors"), load_file(tuned / "model.safetensors")
    changed = [each for each in result["tensors"] if each["status"] == "changed"]
    assert {each["name"] for each in changed} == before.keys() & after.keys()
    for each in changed:
        a, b = before[each["name"]].double().flatten(), after[each["name"]].double().flatten()
        expected = [(a - b).abs().max(), (a - b).norm() / a.norm(), a @ b / a.norm() / b.norm(), (a != b).sum()]
        found = [each[key] for key in ("max_abs", "rel_l2", "cosine", "changed")]
        assert found == pytest.approx([value.item() for value in expected], rel=1e-5, abs=0)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_memory_is_bounded_on_many_threads(save, dtype):
    rows = (256 << 20) // dtype.itemsize // 4096
    a, b = torch.ones(rows, 4096, dtype=dtype), torch.full((rows, 4096), 2, dtype=dtype)
    b[::50, 0] = torch.nan
    paths = save({"w": a}), save({"w": b.float()})
    assert peak_memory("diff", *paths, "--jobs", "64", "--rtol", "1", exits=(1,)) < MEMORY_BOUND
    for path in paths:
        path.unlink()
