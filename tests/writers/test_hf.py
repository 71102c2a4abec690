"""The hf target, refereed by from_pretrained."""

import json
import os

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import FIXTURES, MEMORY_BOUND, copy_of, peak_memory, real_model
from support.trees import assert_same_tree, refusal, safe_load, saved, snapshot

import ckpttool

TOKENS = torch.tensor([[1, 5, 3]])
HF = ("--to", "hf")


def loaded(folder, cls=transformers.AutoModelForCausalLM):
    model, report = cls.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def logits(folder):
    with torch.no_grad():
        return loaded(folder)(TOKENS).logits


@pytest.mark.parametrize(("name", "size"), [("llama", "1GB"), ("llama-bin", "3kB"), ("gpt2", "2kB")])
def test_resharding_keeps_the_logits_and_the_side_files(cli, tmp_path, name, size):
    source, out = copy_of(FIXTURES / "hf" / name, tmp_path / "source"), tmp_path / "out"
    sides = {"tokenizer.json": "{}", "modeling_custom.py": "pass", "additional_chat_templates/tool.jinja": "x"}
    for path, text in {**sides, "tf_model.h5": "stale"}.items():
        (source / path).parent.mkdir(exist_ok=True)
        (source / path).write_text(text)
    result = cli("convert", source, out, *HF, "--max-shard-size", size, "--verify", "--json").json
    assert torch.equal(logits(out), logits(source))
    assert (out / "model.safetensors").exists() == (size == "1GB")
    for path in (*sides, "config.json", "generation_config.json"):
        assert (out / path).read_bytes() == (source / path).read_bytes()
    assert [each["name"] for each in result["omitted"]] == ["tf_model.h5"]


TINY = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("cls", "settings"),
    [
        ("GPT2LMHeadModel", {}),
        ("LlamaForCausalLM", {"tie_word_embeddings": True, "intermediate_size": 8}),
        ("BertForMaskedLM", {"intermediate_size": 8}),
        ("T5ForConditionalGeneration", {"d_ff": 8}),
        ("BartForConditionalGeneration", {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 8}),
    ],
)
def test_tied_weights_are_stored_as_transformers_stores_them(cli, tmp_path, cls, settings):
    cls = getattr(transformers, cls)
    model = cls(cls.config_class(**TINY, **settings))
    model.save_pretrained(tmp_path / "theirs")
    source = saved(tmp_path / "a.pt", {"model": model.state_dict(), "step": 1})
    assert cli("convert", source, tmp_path / "ours", *HF, "--config", tmp_path / "theirs/config.json").code == 0
    assert (
        load_file(tmp_path / "ours/model.safetensors").keys() == load_file(tmp_path / "theirs/model.safetensors").keys()
    )
    assert_same_tree(loaded(tmp_path / "ours", cls).state_dict(), model.state_dict())
    assert cli("diff", source, tmp_path / "ours").code == 0


def test_a_tie_that_the_config_does_not_make_is_stored_twice(cli, tmp_path):
    flags = ("--exclude", "lm_head.weight", "--tie", "lm_head.weight=model.embed_tokens.weight")
    assert cli("convert", FIXTURES / "hf/llama", tmp_path / "out", *HF, *flags).code == 0
    model = loaded(tmp_path / "out")
    assert torch.equal(model.lm_head.weight, model.model.embed_tokens.weight)


@pytest.mark.parametrize(("name", "key"), [("gpt2", "dtype"), ("llama-bin", "torch_dtype")])
def test_a_cast_updates_the_config(cli, tmp_path, name, key):
    cli("convert", FIXTURES / "hf" / name, tmp_path / "out", *HF, "--dtype", "bfloat16")
    before, after = (
        json.loads((each / "config.json").read_text()) for each in (FIXTURES / "hf" / name, tmp_path / "out")
    )
    assert after == {**before, key: "bfloat16"}
    assert loaded(tmp_path / "out").dtype == torch.bfloat16


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_transformers_could_not_read_is_written_as_utf8(cli, tmp_path, encoding):
    (tmp_path / "c.json").write_text((FIXTURES / "hf/gpt2/config.json").read_text(), encoding)
    cli("convert", FIXTURES / "hf/gpt2", tmp_path / "out", *HF, "--config", tmp_path / "c.json")
    assert torch.equal(logits(tmp_path / "out"), logits(FIXTURES / "hf/gpt2"))


def test_a_config_is_required(cli, tmp_path):
    cause, message = refusal(cli("convert", FIXTURES / "torch/training.pt", tmp_path / "out", *HF, "--json"))
    assert cause == "no_config" and "--config" in message and os.listdir(tmp_path) == []


def test_force_removes_only_the_old_shards(cli, tmp_path):
    out = copy_of(FIXTURES / "hf/llama", tmp_path / "out")
    mine = {"notes.txt": b"a", "model.fp16.safetensors": b"b", "model-00007-of-00009.safetensors": b"c"}
    for name, data in mine.items():
        (out / name).write_bytes(data)
    assert refusal(cli("convert", FIXTURES / "hf/gpt2", out, *HF, "--json"))[0] == "exists"
    assert cli("convert", FIXTURES / "hf/gpt2", out, *HF, "--force").code == 0
    assert snapshot(out).keys() == {*mine, *snapshot(FIXTURES / "hf/gpt2")}
    assert cli("convert", FIXTURES / "hf/llama", out, *HF, "--force", "--max-shard-size", "3kB").code == 0
    assert torch.equal(logits(out), logits(FIXTURES / "hf/llama"))
    assert refusal(cli("convert", out, out, *HF, "--force", "--dtype", "float16", "--json"))[0] == "would_lose_source"


@pytest.mark.parametrize("name", ["lora", "pipeline"])
def test_adapters_and_pipelines_keep_their_layout(cli, tmp_path, name):
    source = FIXTURES / "hf" / name
    assert cli("convert", source, tmp_path / "out", *HF).code == 0
    assert snapshot(tmp_path / "out").keys() == snapshot(source).keys()
    for file in source.rglob("*.safetensors"):
        ours = load_file(tmp_path / "out" / file.relative_to(source))
        assert_same_tree(dict(sorted(ours.items())), dict(sorted(load_file(file).items())))


def test_one_part_of_a_pipeline_gets_its_own_config(cli, tmp_path):
    assert cli("convert", FIXTURES / "hf/pipeline", tmp_path / "out", *HF, "--part", "unet").code == 0
    assert snapshot(tmp_path / "out").keys() == snapshot(FIXTURES / "hf/pipeline/unet").keys()


@pytest.mark.parametrize("by_way_of_safetensors", [False, True])
def test_a_trainer_checkpoint_keeps_its_files(cli, tmp_path, by_way_of_safetensors):
    source = middle = FIXTURES / "hf/trainer/checkpoint-6"
    if by_way_of_safetensors:
        middle = cli("convert", source, tmp_path / "a.safetensors", "--include", "all", "--json").json["path"]
    assert cli("convert", middle, tmp_path / "out", *HF, "--include", "all").code == 0
    assert snapshot(tmp_path / "out").keys() == snapshot(source).keys()
    assert_same_tree(safe_load(tmp_path / "out/optimizer.pt"), safe_load(source / "optimizer.pt"))
    assert ckpttool.open(tmp_path / "out").step == 6


def test_other_training_state_goes_beside_the_model(cli, tmp_path):
    model = loaded(FIXTURES / "hf/gpt2")
    rest = {"optimizer": torch.optim.SGD(model.parameters()).state_dict(), "step": 5}
    source = saved(tmp_path / "a.pt", {"model": model.state_dict(), **rest})
    cli("convert", source, tmp_path / "out", *HF, "--config", FIXTURES / "hf/gpt2", "--include", "all")
    assert_same_tree(safe_load(tmp_path / "out/training_state.pt"), rest)
    assert torch.equal(logits(tmp_path / "out"), logits(FIXTURES / "hf/gpt2"))


@pytest.mark.slow
def test_a_real_model_through_every_format_gives_the_same_logits(tmp_path):
    original = previous = real_model("distilbert/distilgpt2")
    for name in ("a.pt", "b.h5", "c.safetensors"):
        assert peak_memory("convert", previous, tmp_path / name) < MEMORY_BOUND
        previous = tmp_path / name
    assert peak_memory("convert", previous, tmp_path / "out", *HF, "--config", original / "config.json") < MEMORY_BOUND
    with torch.no_grad():
        ours, theirs = (
            transformers.AutoModelForCausalLM.from_pretrained(each) for each in (tmp_path / "out", original)
        )
        assert torch.equal(ours(TOKENS).logits, theirs(TOKENS).logits)
    for name in ("a.pt", "b.h5", "c.safetensors", "out/model.safetensors"):
        (tmp_path / name).unlink()


def test_extra_state_is_reported_where_it_is_left_out_and_only_there(tmp_path):
    weights = {"a.weight": torch.ones(2), "a._extra_state": {"count": 3}}
    packaging = ckpttool.Packaging(config=FIXTURES / "hf/llama/config.json")
    source, everything = saved(tmp_path / "a.pt", {"model": weights}), ckpttool.Selection(include="all")
    result = ckpttool.convert(source, tmp_path / "out", to="hf", selection=everything, packaging=packaging)
    assert [each.name for each in result.omitted] == ["model/a._extra_state"]
    weights["a._extra_state"]["scale"] = torch.ones(1)
    assert ckpttool.convert(saved(tmp_path / "b.pt", weights), tmp_path / "c.pt").omitted == ()
    assert_same_tree(dict(safe_load(tmp_path / "c.pt")), weights)
