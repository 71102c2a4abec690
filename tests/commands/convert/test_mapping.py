"""`diff --save-mapping` and `convert --mapping`: one known pair ports every other save."""

import json

import pytest
import torch
from safetensors.torch import load_file
from support import FIXTURES
from support.trees import safe_load
from torch import nn

import ckpttool

PORTED = FIXTURES / "ported"
STORED = FIXTURES / "stored" / "mapping-v1.json"
SAVE = ("--match", "values", "--save-mapping")


def torch_model():
    return nn.Sequential(
        *(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, eps=1e-3), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2)),
    ).eval()


def assert_computes_what_keras_did(path):
    model, truth = torch_model(), json.loads((PORTED / "epoch-10.json").read_text())
    model.load_state_dict(safe_load(path), strict=True)
    outputs = model(torch.tensor(truth["inputs"]).permute(0, 3, 1, 2))
    torch.testing.assert_close(outputs, torch.tensor(truth["outputs"]), atol=1e-6, rtol=1e-5)


def test_a_keras_model_is_ported_into_torch_with_equal_outputs(cli, tmp_path):
    mapping, out = tmp_path / "mapping.json", tmp_path / "out.pt"
    assert cli("diff", PORTED / "epoch-1.keras", PORTED / "epoch-1.pt", *SAVE, mapping, "--allow", "rename").code == 0
    result = cli("convert", PORTED / "epoch-10.keras", out, "--mapping", mapping, "--verify", "--json").json
    assert result["note_codes"] == ["unmapped_targets"]
    assert_computes_what_keras_did(out)


def test_version_1_is_still_read(tmp_path):
    ckpttool.convert(PORTED / "epoch-10.keras", tmp_path / "out.pt", mapping=STORED, fit_to=PORTED / "epoch-1.pt")
    assert safe_load(tmp_path / "out.pt").keys() == torch_model().state_dict().keys()
    assert_computes_what_keras_did(tmp_path / "out.pt")


def test_a_mapping_also_leads_back(tmp_path):
    result = ckpttool.convert(PORTED / "epoch-1.pt", tmp_path / "back.safetensors", mapping=STORED)
    assert [(each.name, each.reason) for each in result.omitted] == [("1.num_batches_tracked", "mapping")]
    assert ckpttool.diff(result.path, PORTED / "epoch-1.keras").verdict == "identical"


def test_an_average_is_mapped(tmp_path):
    saves = [PORTED / "epoch-1.keras", PORTED / "epoch-10.keras"]
    ckpttool.average(saves, tmp_path / "mean.pt", weights=[0, 1], mapping=STORED)
    assert_computes_what_keras_did(tmp_path / "mean.pt")


@pytest.fixture
def write(tmp_path):
    def saved(name, tree):
        torch.save(tree, tmp_path / name)
        return tmp_path / name

    return saved


def test_another_model_is_refused(cli, tmp_path, write):
    state, out = safe_load(PORTED / "epoch-1.pt"), tmp_path / "out.safetensors"

    def attempt(tree, *flags):
        return cli("convert", write("in.pt", tree), out, "--mapping", STORED, "--dry-run", "--json", *flags).json

    wrapped = {f"module.{name}": tensor for name, tensor in state.items()}
    assert "--unwrap" in attempt(wrapped)["error"]["message"]
    assert len(attempt(wrapped, "--unwrap")["tensors"]) == 14
    assert attempt(state | {"11.weight": torch.ones(2)})["error"]["cause"] == "key_mismatch"
    assert attempt(dict(list(state.items())[1:]))["error"]["cause"] == "key_mismatch"
    assert len(attempt(state, "--exclude", "0.*")["tensors"]) == 12
    assert attempt(state | {"10.weight": torch.ones(8, 2)})["error"]["cause"] == "shape_mismatch"
    assert attempt(state, "--include", "all")["error"]["cause"] == "usage"


def test_a_guess_is_marked_and_warned_of(cli, tmp_path, write):
    a, b = (
        write("a.pt", {"p": torch.zeros(3), "q": torch.zeros(3)}),
        write("b.pt", {"x": torch.zeros(3), "y": torch.zeros(3)}),
    )
    cli("diff", a, b, *SAVE, tmp_path / "m.json")
    assert all(pair["guessed"] for pair in json.loads((tmp_path / "m.json").read_text())["pairs"])
    assert "guesses at x, y" in cli("convert", a, tmp_path / "out.pt", "--mapping", tmp_path / "m.json").err


def test_tied_names_become_one_only_while_they_are_equal(cli, tmp_path, write):
    table, mapping = torch.randn(6, 4), tmp_path / "m.json"
    tied, once = write("a.pt", {"embed": table, "head": table}), write("b.pt", {"kernel": table.T.contiguous()})
    cli("diff", tied, once, *SAVE, mapping)
    assert [each.name for each in ckpttool.convert(tied, tmp_path / "one.pt", mapping=mapping).tensors] == ["kernel"]
    ckpttool.convert(once, tmp_path / "two.pt", mapping=mapping)
    both = safe_load(tmp_path / "two.pt")
    assert torch.equal(both["head"], table)
    assert both["head"].data_ptr() == both["embed"].data_ptr()
    untied = write("c.pt", {"embed": table, "head": table + 1})
    assert (
        cli("convert", untied, tmp_path / "x.pt", "--mapping", mapping, "--json").json["error"]["cause"]
        == "name_collision"
    )


def test_a_quantized_save_is_mapped_as_its_values(cli, tmp_path, write):
    folder, mapping, out = FIXTURES / "quantized/gptq_4bit", tmp_path / "m.json", tmp_path / "out.safetensors"
    original = ckpttool.open(folder / "original").state_dict()
    cli(
        "diff",
        folder / "original",
        write("b.pt", {f"{k}/v": v.t().contiguous() for k, v in original.items()}),
        *SAVE,
        mapping,
    )
    assert "--dequantize" in cli("convert", folder / "data", out, "--mapping", mapping).err
    assert cli("convert", folder / "data", out, "--mapping", mapping, "--dequantize", "--dtype", "float32").code == 0
    values = {each.name: each for each in ckpttool.open(folder / "data").logical_tensors}
    name = "model.layers.0.mlp.up_proj.weight"
    assert (load_file(out)[f"{name}/v"].numpy() == values[name].numpy().T).all()


def test_saving_replaces_nothing_unasked(cli, tmp_path, write):
    a, b, mapping = write("a.pt", {"p": torch.arange(4.0)}), write("b.pt", {"q": torch.arange(4.0)}), tmp_path / "m"
    mapping.write_text("edited")

    def cause(*arguments):
        return cli("diff", *arguments, "--json").json["error"]["cause"]

    assert cause(a, b, *SAVE, mapping) == "exists"
    assert cause(a, b, *SAVE, b, "--force") == "would_lose_source"
    assert cause(a, b, "--save-mapping", mapping) == "usage"
    assert cause(a, write("c.pt", {"r": torch.ones(9)}), *SAVE, mapping, "--force") == "no_match"
    assert mapping.read_text() == "edited"
    assert cli("diff", a, b, *SAVE, mapping, "--force", "--json").json["mapping"] == str(mapping)


GOOD = {"from": "a", "to": "b", "shape": [2, 3]}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "unsupported"),
        ({"version": "1"}, "malformed_mapping"),
        ({"format": None}, "malformed_mapping"),
        ({"pairs": []}, "malformed_mapping"),
        ({"pairs": [3]}, "malformed_mapping"),
        ({"pairs": [GOOD, GOOD]}, "malformed_mapping"),
        ({"only_from": "a"}, "malformed_mapping"),
        *(
            ({"pairs": [GOOD | fault]}, "malformed_mapping")
            for fault in ({"axes": [0, 0]}, {"axis": [1, 0]}, {"to_shape": [5]}, {"shape": [2.0, 3]}, {"split": None})
        ),
    ],
)
def test_a_mapping_that_was_edited_wrongly_is_refused(cli, tmp_path, write, change, cause):
    mapping = tmp_path / "m.json"
    mapping.write_text(json.dumps({"format": "ckpttool-mapping", "version": 1, "pairs": [GOOD]} | change))
    outcome = cli(
        "convert", write("a.pt", {"a": torch.ones(2, 3)}), tmp_path / "out.pt", "--mapping", mapping, "--json"
    )
    assert (outcome.json["error"]["cause"], outcome.json["error"]["path"]) == (cause, str(mapping))


def test_a_mapping_may_have_comments_and_trailing_commas(tmp_path):
    edited = tmp_path / "edited.json"
    edited.write_text("// checked\n" + STORED.read_text().replace("}\n  ]", "},\n  ]"))
    ckpttool.convert(PORTED / "epoch-10.keras", tmp_path / "out.pt", mapping=edited)
    assert_computes_what_keras_did(tmp_path / "out.pt")
