"""The checks that have to be asked for."""

import argparse
import re
import shlex
import sys

import pytest
import torch
import transformers
from safetensors.torch import save_file
from support import FIXTURES, copy_of, cut_in_half
from torch import nn

from ckpttool.ops.validate import validate

BERT = FIXTURES / "graphcore/run/step_8"  # 1 layer, 8 wide, 2 heads, 16 positions.


def network(width=8):
    return nn.ModuleDict(
        {"body": nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width)), "head": nn.Linear(width, 2)}
    )


def only(name, path, **options):
    (check,) = [check for check in validate(path, **options).checks if check.check == name]
    return check


@pytest.fixture
def saved(tmp_path):
    def save(state, name="a.pt", **options):
        torch.save(state, tmp_path / name, **options)
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    "given, cause",
    [
        ({"num_hidden_layers": 1, "hidden_size": 8, "num_attention_heads": 2}, None),
        ({"num_hidden_layers": 1, "hidden_size": 8, "num_attention_heads": 4}, "config_mismatch"),
        ({"n_layer": 1, "n_head": 4}, "config_mismatch"),
        ({"model": {"init_args": {"d_model": "8", "num-layers": 1.0}}}, None),
        ({"bert": {"hidden_size": 16}}, "config_mismatch"),
        ({"text_config": {"hidden_size": 8}, "vision_config": {"hidden_size": 99}}, None),
        ({"hidden_size": 8, "teacher": {"hidden_size": 99}}, None),
        ({"hidden_size": 8, "model": {"hidden_size": 99}}, "config_mismatch"),
        ({"sizes": {"w": 8}, "model": {"hidden_size": "${sizes.w}"}}, None),
        ({"hidden_size": 8, "max_position_embeddings": 32}, "config_mismatch"),
        ({"hidden_size": 8, "precision": "32.32"}, None),
        ({"hidden_size": 8, "embed_dim": 4}, None),
        ({"n_layer": 1, "data": {"width": 224}}, None),
        ({"precision": "16.16"}, "no_comparable_field"),
        ({"hidden_size": None}, "no_comparable_field"),
        ({}, "no_comparable_field"),
    ],
)
def test_config(given, cause):
    assert only("config", BERT, config=given).cause == cause


def test_rotary_positions_may_change():
    check = only("config", FIXTURES / "hf/llama", config={"model_type": "llama", "max_position_embeddings": 10**6})
    assert check.status == "pass" and [field.verdict for field in check.fields].count("note") == 1


def test_config_prints_a_table_and_require_makes_a_note_a_failure(cli, tmp_path):
    (given := tmp_path / "train.yaml").write_text("precision: '32.32'\nnum_attention_heads: 2\nhidden_size: 8\n")
    outcome = cli("validate", BERT, "--config", given)
    rows = [line.split() for line in outcome.out.splitlines()]
    assert outcome.code == 0 and ["precision", "16.16", "32.32", "note"] in rows
    first = rows.index(["field", "saved", "given", "verdict"])
    assert [row[0] for row in rows[first + 1 : first + 4]] == [
        "num_hidden_layers",
        "hidden_size",
        "num_attention_heads",
    ]
    for key, code in (("precision", 1), ("absent", 1), ("layers_per_ipu", 1), ("n_embd", 0)):
        assert cli("validate", BERT, "--config", given, "--require", key).code == code
    assert cli("validate", BERT, "--require", "precision").code == 2


def test_config_from_another_checkpoint_or_from_nowhere(cli, saved, tmp_path):
    bare = saved(network().state_dict())
    (broken := tmp_path / "broken.yaml").write_text("a: [")
    for given, code in (
        (BERT.with_name("step_16"), 0),
        (FIXTURES / "hf/gpt2", 1),
        (bare, 1),
        (broken, 1),
        ("absent", 2),
    ):
        assert cli("validate", BERT, "--config", given).code == code, given
    assert only("config", bare, config=BERT).cause == "no_comparable_field"


def test_against_names_each_kind_of_difference(saved):
    state = network().state_dict()
    reference = saved(state, "reference.pt")
    assert only("against", saved(network().state_dict()), against=reference).status == "pass"
    del state["body.0.bias"]
    state |= {"extra": torch.ones(5), "head.bias": torch.ones(3), "head.weight": state["head.weight"].half()}
    assert only("against", saved(state), against=reference).details == (
        "missing: body.0.bias",
        "unexpected: extra",
        "wrong shape: head.bias is [3], not [2]",
        "wrong dtype: head.weight is float16, not float32",
    )
    cut_in_half(reference)
    assert only("against", saved(state), against=reference).cause == "truncated"


def test_a_tied_name_that_one_format_leaves_out_is_no_difference(saved, tmp_path):
    shared = torch.ones(3, 2)
    save_file({"embed.weight": shared}, short := tmp_path / "a.safetensors")
    tied = saved({"embed.weight": shared, "head.weight": shared})
    assert validate(short, against=tied) and validate(tied, against=short)
    assert not validate(short, against=saved({"embed.weight": shared, "head.weight": shared.clone()}))


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"module.{name}",
        lambda name: f"model._orig_mod.{name}",
        lambda name: name.replace("body.", "body.module."),
        lambda name: name.removeprefix("body."),
        lambda name: name.replace("head", "classifier"),
        lambda name: "net." + name.replace("weight", "gamma"),
    ],
)
@pytest.mark.parametrize("flag", ["against", "model"])
def test_the_suggested_rename_fixes_it(cli, saved, tmp_path, rename, flag):
    state = network().state_dict()
    options = {flag: saved(state, "reference.pt") if flag == "against" else network}
    check = only(flag, path := saved({rename(name): value for name, value in state.items()}), **options)
    assert check.cause == "key_mismatch"
    flags = shlex.split(re.search(r"`ckpttool convert (.+)` would fix every name", check.message)[1])
    assert cli("convert", path, tmp_path / "fixed.safetensors", "--to", "safetensors", *flags).code == 0
    assert validate(tmp_path / "fixed.safetensors", **options)


@pytest.mark.parametrize("flag", ["against", "model"])
def test_a_wrong_shape_is_not_counted_as_a_name_that_the_rename_leaves(saved, flag):
    state = network().state_dict()
    options = {flag: saved(state, "reference.pt") if flag == "against" else network}
    wrapped = {f"module.{name}": value for name, value in state.items()} | {"module.head.bias": torch.ones(77)}
    misfit = f"1 tensor would still have the wrong shape (head.bias is [77], not {list(state['head.bias'].shape)})"
    assert f"would fix every name, but {misfit}" in only(flag, saved(wrapped), **options).message
    stray = wrapped | {"module.extra.weight": torch.ones(5, 5)}
    assert f"would fix {len(state)} of the names, but {misfit}" in only(flag, saved(stray), **options).message


def without(name, keep_versions=True):
    state = network().state_dict()
    del state[name]
    return state if keep_versions else dict(state)


@pytest.mark.parametrize(
    "state",
    [
        network().state_dict(),
        network().half().state_dict(),
        network(9).state_dict(),
        without("head.bias"),
        without("body.1.num_batches_tracked"),
        without("body.1.num_batches_tracked", keep_versions=False),
        network().state_dict() | {"body.0.extra": torch.ones(1)},
        network().state_dict() | {"body.0._extra_state": "text"},
        network().state_dict() | {"body.1.num_batches_tracked": torch.tensor([1])},
    ],
)
def test_model_says_what_load_state_dict_says(saved, state):
    try:
        network().load_state_dict(state, strict=True)
        complaint = ""
    except RuntimeError as error:
        complaint = str(error)
    check = only("model", saved({"model": state}), model=network)
    assert (check.status == "pass") == (not complaint)
    named = {detail.split(": ")[1].split()[0] for detail in check.details}
    assert named == set(re.findall(r"(?:body|head)[.\w]+\w", complaint))


MODELS = """
import sys, torch
print("importing")
def huge(): return torch.nn.Linear(10**6, 10**6)
def fitting(): return torch.nn.Linear(2, 3)
def exits(): sys.exit(0)
def text(): return "a model"
"""


@pytest.mark.parametrize(
    "factory, cause",
    [
        ("user_models:fitting", None),
        ("user_models.py:fitting", None),
        ("user_models:huge", "key_mismatch"),
        ("user_models:exits", "model_failed"),
        ("user_models:text", "model_failed"),
        ("user_models:absent", "model_failed"),
        ("absent_module:build", "model_failed"),
    ],
)
def test_model_is_imported_from_the_current_folder(cli, saved, tmp_path, monkeypatch, factory, cause):
    (tmp_path / "user_models.py").write_text(MODELS)
    monkeypatch.chdir(tmp_path)
    outcome = cli("validate", saved(nn.Linear(2, 3).state_dict()), "--model", factory, "--json")
    sys.modules.pop("user_models", None)
    assert (outcome.code, outcome.json["checks"][-1]["cause"]) == (int(cause is not None), cause)


def test_model_without_torch_fails(saved, monkeypatch):
    path = saved(network().state_dict())
    monkeypatch.setitem(sys.modules, "torch", None)
    assert only("model", path, model=network).cause == "missing_dependency"


def stepped(model, make=torch.optim.AdamW, parameters=None):
    optimizer = make(parameters or model.parameters())

    @torch.enable_grad()
    def loss():
        total = sum(parameter.square().sum() for parameter in model.parameters())
        total.backward()
        return total.detach()

    optimizer.step(loss)
    return optimizer.state_dict()


OPTIMIZERS = {name: getattr(torch.optim, name) for name in ("AdamW", "Adafactor", "RMSprop", "Adagrad", "LBFGS")}
OPTIMIZERS["SGD"] = lambda parameters: torch.optim.SGD(parameters, momentum=0.9)
OPTIMIZERS["transformers"] = transformers.Adafactor


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_state_fits_only_its_own_weights(saved, name):
    optimizer = stepped(network(), OPTIMIZERS[name])
    for width, cause in ((8, None), (9, "optimizer_mismatch"), (7, "optimizer_mismatch")):
        path = saved({"model": network(width).state_dict(), "optimizer": optimizer})
        assert only("resumable", path, resumable=True).cause == cause


def test_resumable_edge_cases(saved):
    model, deep = network(), nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    for weights, optimizer, cause in (
        (model, None, "not_resumable"),
        (model, stepped(model, torch.optim.SGD), None),
        (model, stepped(model, parameters=list(model["head"].parameters())), None),
        (model, torch.optim.Adam(model.parameters()).state_dict(), "not_resumable"),
        (deep[:2], stepped(deep), "optimizer_mismatch"),
        (deep[:2], stepped(deep, torch.optim.SGD), "optimizer_mismatch"),
    ):
        path = saved({"model": weights.state_dict(), "optimizer": optimizer, "step": 5})
        assert only("resumable", path, resumable=True).cause == cause


def test_experts_that_are_trained_fused_and_stored_apart_are_resumable(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 8}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(vocab_size=32, **sizes))
    model.save_pretrained(tmp_path)
    torch.save(stepped(model), tmp_path / "optimizer.pt")
    assert only("resumable", tmp_path, resumable=True).status == "pass"


def test_nnabla_state_is_matched_by_name(tmp_path):
    import h5py

    run = copy_of(FIXTURES / "nnabla/adam", tmp_path / "run")
    assert validate(run, resumable=True)
    with h5py.File(run / "states_5.h5", "a") as file:
        del file["fc1/affine/W/mean"]
        file["fc1/affine/W/mean"] = [0.0] * 8
    assert [check.cause for check in validate(run, resumable=True).failures] == ["optimizer_mismatch"]


def test_fingerprint_holds_in_any_format_and_for_no_other_values(cli, saved, tmp_path):
    state = network().state_dict()
    fingerprint = cli("inspect", saved({"model": state, "step": 3}), "--hash", "--json").json["fingerprint"]
    save_file(state, tmp_path / "a.safetensors")
    assert cli("validate", tmp_path / "a.safetensors", "--fingerprint", fingerprint, "--quick").code == 0
    assert cli("validate", tmp_path / "a.safetensors", "--fingerprint", "").code == 2
    state["head.bias"][0] += 1
    assert only("fingerprint", saved(state), fingerprint=fingerprint, quick=True).cause == "fingerprint_mismatch"
    assert only("fingerprint", saved(network().to("meta").state_dict()), fingerprint=fingerprint).status == "fail"


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize("extra, protocol", [({"lr": 0.1}, 2), (argparse.Namespace(lr=0.1), 2), (None, 4)])
def test_weights_only_agrees_with_torch(saved, extra, protocol):
    path = saved({"model": network().state_dict(), "args": extra}, pickle_protocol=protocol)
    try:
        loads = bool(torch.load(path, weights_only=True))
    except Exception:
        loads = False
    check = only("weights_only", path, weights_only=True)
    assert (check.status == "pass") == loads
    assert ("argparse.Namespace" in check.message) == isinstance(extra, argparse.Namespace)


@pytest.mark.parametrize("bias", [None, torch.ones(2).to_sparse()], ids=["none", "sparse"])
def test_a_value_that_cannot_be_copied_into_a_parameter_fails(tmp_path, bias):
    state = {"weight": torch.ones(2, 2), "bias": bias}
    with pytest.raises(RuntimeError):
        torch.nn.Linear(2, 2).load_state_dict(state)
    torch.save(state, tmp_path / "a.pt")
    (failure,) = validate(tmp_path / "a.pt", model=lambda: torch.nn.Linear(2, 2)).failures
    assert (failure.cause, failure.details) == ("key_mismatch", ("not a dense tensor: bias",))
