"""A conversion says what it replaced and what did nothing. `from_pretrained` is the referee."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, load_model, save_file
from support import FIXTURES
from tokenizers import Tokenizer, models

import ckpttool

HF = ("--to", "hf")
TINY = {"vocab_size": 12, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def folder_of(path, words=(), **settings):
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY | settings)).save_pretrained(path)
    if words:
        tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, words[0]))
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(path)
    return path


def theta_of(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).config.rope_parameters["rope_theta"]


def test_each_field_that_another_config_changes_is_warned_of(cli, tmp_path):
    source = folder_of(tmp_path / "source", rope_theta=500000.0, rms_norm_eps=1e-5, extra=True)
    base = folder_of(tmp_path / "base", ["a", "b"], rope_theta=10000.0, rms_norm_eps=1e-6)
    (source / "README.md").write_text("ours")
    outcome = cli("convert", source, tmp_path / "out", *HF, "--config", base, "--json")
    assert theta_of(tmp_path / "out") == 10000
    assert sorted(note.removeprefix("warning: the config changes ") for note in outcome.json["notes"]) == [
        "extra from true to nothing",
        "rms_norm_eps from 1e-05 to 1e-06",
        "rope_parameters.rope_theta from 500000.0 to 10000.0",
    ]
    assert "rope_theta" in outcome.err
    assert [each["name"] for each in outcome.json["omitted"]] == ["README.md"]
    assert not cli("convert", source, tmp_path / "same", *HF, "--config", source / "config.json", "--json").json[
        "notes"
    ]


def test_a_scripts_settings_count_where_they_use_the_models_words(cli, tmp_path):
    base = folder_of(tmp_path / "base")
    torch.save(
        {"model": load_file(base / "model.safetensors"), "config": {"lr": 0.1, "hidden_act": "gelu"}}, tmp_path / "a.pt"
    )
    notes = cli("convert", tmp_path / "a.pt", tmp_path / "out", *HF, "--config", base, "--json").json["notes"]
    assert notes == ['warning: the config changes hidden_act from "gelu" to "silu"']


def test_a_tokenizer_is_taken_by_itself(cli, tmp_path):
    source, base = folder_of(tmp_path / "source", ["x"], rope_theta=500000.0), folder_of(tmp_path / "base", ["a", "b"])
    (source / "added_tokens.json").write_text('{"stale": 2}')
    out = tmp_path / "out"
    cli("convert", source, out, *HF)
    result = cli("convert", source, out, *HF, "--tokenizer", base, "--force", "--json").json
    assert theta_of(out) == 500000
    assert transformers.AutoTokenizer.from_pretrained(out).get_vocab() == {"a": 0, "b": 1}
    assert ([each["name"] for each in result["omitted"]], result["notes"]) == (["added_tokens.json"], [])
    assert (
        cli("convert", source, tmp_path / "x", *HF, "--tokenizer", tmp_path, "--json").json["error"]["cause"]
        == "no_tokenizer"
    )
    assert cli("convert", source, tmp_path / "x.pt", "--tokenizer", base, "--json").json["error"]["cause"] == "usage"


@pytest.mark.parametrize("flags", [(), ("--dtype", "float16"), ("--include", "all")])
def test_tied_once_drops_a_copy_that_the_config_ties(cli, tmp_path, flags):
    source = folder_of(tmp_path / "source", tie_word_embeddings=True)
    state = load_file(source / "model.safetensors")
    table = state["model.embed_tokens.weight"]
    save_file(state | {"lm_head.weight": table.clone()}, source / "model.safetensors")
    assert cli("convert", source, tmp_path / "out", *HF, "--tied", "once", "--verify", *flags).code == 0
    assert load_file(tmp_path / "out" / "model.safetensors").keys() == state.keys()
    model, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert torch.equal(model.lm_head.weight, table.to(model.dtype))
    assert cli("convert", source, tmp_path / "one.safetensors", "--tied", "once", "--verify", *flags).code == 0
    assert load_file(tmp_path / "one.safetensors").keys() == state.keys()
    load_model(model, tmp_path / "one.safetensors", strict=True)


def test_tied_once_never_drops_a_head_with_values_of_its_own(cli, tmp_path):
    source = folder_of(tmp_path / "source", tie_word_embeddings=False)
    flags = (source, tmp_path / "out", *HF, "--tied", "once", "--dry-run", "--json")
    assert cli("convert", *flags).json["note_codes"] == ["nothing_tied"]
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    assert cli("convert", *flags).json["error"]["cause"] == "tied_values_differ"


def test_a_rule_that_matches_nothing_says_so(cli, tmp_path):
    torch.save({"net.fc.weight": torch.ones(2)}, tmp_path / "a.pt")
    torch.save({"fc.weight": torch.ones(2)}, tmp_path / "b.pt")
    rules = ("--strip-prefix", "net.", "--strip-prefix", "model.", "--rename", "^fc=head", "--rename", "fc=x")
    outcome = cli("convert", tmp_path / "a.pt", tmp_path / "out.pt", *rules, "--json")
    assert [note.split("`")[1] for note in outcome.json["notes"]] == ["--strip-prefix model.", "--rename fc=x"]
    assert not cli("average", tmp_path / "a.pt", tmp_path / "b.pt", "-o", tmp_path / "mean.pt", *rules[:2]).err


@pytest.mark.parametrize("given", ["source", "source/model.safetensors", "link"])
def test_a_file_that_was_converted_is_not_left_out(cli, tmp_path, monkeypatch, given):
    source = folder_of(tmp_path / "source")
    (tmp_path / "link").symlink_to(source)
    monkeypatch.chdir(tmp_path)
    outcome = cli("convert", given, "out", *HF, "--config", source)
    assert outcome.code == 0
    assert "left out" not in outcome.out


def test_records_are_true_exactly_when_the_command_exits_0(cli, tmp_path):
    run = FIXTURES / "hf" / "trainer"
    assert ckpttool.convert(run / "checkpoint-6", tmp_path / "a.pt", dry_run=True)
    for step, passes in ((0, True), (1000, False)):
        extraction = ckpttool.extract(ckpttool.best(run, min_step=step), tmp_path / "b.pt", dry_run=True)
        code = cli("best", run, "--min-step", step, "-o", tmp_path / "b.pt", "--dry-run").code
        assert bool(extraction) is passes is (code == 0)


def test_a_config_no_longer_names_the_old_weights_file(cli, tmp_path):
    source = folder_of(tmp_path / "source")
    config = json.loads((source / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"transformers_weights": "custom.safetensors"}))
    assert cli("convert", source, tmp_path / "out", *HF, "--config", tmp_path / "config.json").code == 0
    assert theta_of(tmp_path / "out") == theta_of(source)
