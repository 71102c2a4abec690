"""The weights against their own config, on models that transformers builds and saves."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import FIXTURES, copy_of, real_model

from ckpttool.ops.validate import validate

TEXT = {"vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
BLOCKS = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 24}
BERT = {**TEXT, **BLOCKS}
LLAMA = {**BERT, "num_key_value_heads": 2, "head_dim": 4}
GPT = {**TEXT, "n_embd": 16, "n_layer": 3, "n_head": 4, "n_inner": 24}
T5 = {**TEXT, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 3, "num_decoder_layers": 2, "num_heads": 4}
BART = {
    **TEXT, "d_model": 16, "encoder_layers": 3, "decoder_layers": 2, "encoder_attention_heads": 4,
    "decoder_attention_heads": 4, "encoder_ffn_dim": 24, "decoder_ffn_dim": 40, "decoder_start_token_id": 1,
}  # fmt: skip
VIT = {**BLOCKS, "hidden_size": 8, "num_hidden_layers": 2, "intermediate_size": 12, "image_size": 8, "patch_size": 4}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
TOWERS = ["text_config.num_hidden_layers", "vision_config.num_hidden_layers"]
LAYERS = ["num_hidden_layers"]
SIDES = ["encoder_layers", "decoder_layers"]
SIZES = [*LAYERS, "hidden_size", "vocab_size", "intermediate_size"]
GROUPED = [*SIZES, "num_key_value_heads"]

# A class, its config, and the fields in which a wrong value has to be found. The first is always a layer count.
MODELS = {
    "BertForMaskedLM": (BERT, SIZES),
    "RobertaModel": (BERT, SIZES),
    "DebertaV2Model": (BERT, SIZES),
    "ElectraModel": ({**BERT, "embedding_size": 8}, SIZES),
    "MPNetModel": (BERT, SIZES),
    "ModernBertModel": ({**BERT, "cls_token_id": 1, "sep_token_id": 2}, SIZES),
    "DistilBertModel": ({**TEXT, "dim": 24, "n_layers": 3, "hidden_dim": 32}, ["n_layers", "dim", "hidden_dim"]),
    "XLNetModel": ({**TEXT, "d_model": 16, "n_layer": 3, "n_head": 4, "d_inner": 24}, ["n_layer", "d_inner"]),
    "GPT2LMHeadModel": (GPT, ["n_layer", "n_embd", "n_inner", "vocab_size"]),
    "GPTJForCausalLM": ({**GPT, "rotary_dim": 2}, ["n_layer", "n_embd", "n_inner", "vocab_size"]),
    "GPTBigCodeForCausalLM": (GPT, ["n_layer", "n_embd", "n_inner"]),
    "GPTNeoXForCausalLM": (BERT, SIZES),
    "BloomForCausalLM": ({**TEXT, "hidden_size": 16, "n_layer": 3, "n_head": 4}, ["n_layer", "hidden_size"]),
    "FalconForCausalLM": (BERT, [*LAYERS, "hidden_size", "vocab_size"]),
    "OPTForCausalLM": ({**BERT, "ffn_dim": 24, "word_embed_proj_dim": 8}, [*LAYERS, "hidden_size", "vocab_size"]),
    "LlamaForCausalLM": (LLAMA, GROUPED),
    "Qwen2ForCausalLM": ({**BERT, "num_key_value_heads": 2}, GROUPED),
    "Gemma2ForCausalLM": ({**LLAMA, "head_dim": 8}, GROUPED),
    "Phi3ForCausalLM": ({**BERT, "num_key_value_heads": 2}, GROUPED),
    "MambaForCausalLM": ({**TEXT, "hidden_size": 16, "num_hidden_layers": 3}, [*LAYERS, "hidden_size", "vocab_size"]),
    "MixtralForCausalLM": ({**LLAMA, "num_local_experts": 2}, GROUPED),
    "Qwen2MoeForCausalLM": ({**LLAMA, **EXPERTS}, [*LAYERS, "moe_intermediate_size"]),
    "GptOssForCausalLM": ({**LLAMA, "num_local_experts": 2, "num_experts_per_tok": 1}, GROUPED),
    "DeepseekV3ForCausalLM": (
        {**BERT, "num_key_value_heads": 4, "n_routed_experts": 2, "moe_intermediate_size": 8, "q_lora_rank": 8,
         "kv_lora_rank": 8, "first_k_dense_replace": 1, "num_experts_per_tok": 1, "n_group": 1, "topk_group": 1},
        [*SIZES, "moe_intermediate_size"],
    ),
    "T5ForConditionalGeneration": (T5, ["num_layers", "num_decoder_layers", "d_model", "d_ff", "vocab_size"]),
    "T5EncoderModel": (T5, ["num_layers", "d_model"]),
    "SwitchTransformersModel": (
        {**T5, "num_experts": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
        ["num_layers", "num_decoder_layers", "d_ff"],
    ),
    "BartForConditionalGeneration": (BART, [*SIDES, "d_model", "encoder_ffn_dim", "decoder_ffn_dim", "vocab_size"]),
    "BartForCausalLM": (BART, ["decoder_layers", "d_model"]),
    "MarianMTModel": (BART, [*SIDES, "d_model"]),
    "WhisperForConditionalGeneration": ({**BART, "begin_suppress_tokens": None}, [*SIDES, "d_model", "vocab_size"]),
    "Wav2Vec2ForCTC": ({**BERT, "conv_dim": [8] * 7}, SIZES),
    "ViTForImageClassification": (VIT, [*LAYERS, "hidden_size", "intermediate_size"]),
    "SwinModel": ({"embed_dim": 4, "depths": [1, 2], "num_heads": [1, 2]}, ["depths"]),
    "ConvNextModel": ({"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 2]}, ["depths", "num_stages"]),
    "FSMTModel": (
        {**{k: size for k, size in BART.items() if k != "vocab_size"}, "src_vocab_size": 96, "tgt_vocab_size": 80},
        [*SIDES, "src_vocab_size", "tgt_vocab_size"],
    ),
    "ResNetModel": ({"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 2]}, ["depths"]),
    "CLIPModel": ({"text_config": BERT, "vision_config": VIT}, [*TOWERS, "vision_config.hidden_size"]),
    "LlavaForConditionalGeneration": (
        {"text_config": {**LLAMA, "model_type": "llama"}, "vision_config": {**VIT, "model_type": "clip_vision_model"}},
        [*TOWERS, "text_config.vocab_size", "text_config.num_key_value_heads", "vision_config.intermediate_size"],
    ),
    "Blip2ForConditionalGeneration": (
        {"text_config": {**BERT, "model_type": "opt", "ffn_dim": 24}, "vision_config": VIT,
         "qformer_config": {**BERT, "num_hidden_layers": 1}},
        [*TOWERS, "qformer_config.num_hidden_layers"],
    ),
    "Qwen2VLForConditionalGeneration": (
        {"text_config": LLAMA, "vision_config": {"depth": 2, "embed_dim": 8, "hidden_size": 16, "num_heads": 2}},
        ["text_config.num_hidden_layers", "vision_config.depth"],
    ),
    "VisionEncoderDecoderModel": (
        {"encoder": {**VIT, "model_type": "vit"},
         "decoder": {**GPT, "model_type": "gpt2", "add_cross_attention": True, "is_decoder": True}},
        ["encoder.num_hidden_layers", "decoder.n_layer"],
    ),
}  # fmt: skip
REAL_MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": LAYERS,
    "distilbert/distilgpt2": ["n_layer"],
    "HuggingFaceTB/SmolLM2-135M-Instruct": [*LAYERS, "num_key_value_heads"],
    "google/flan-t5-small": ["num_layers", "num_decoder_layers"],
    "openai/whisper-tiny": SIDES,
    "facebook/dinov2-small": LAYERS,
    "facebook/detr-resnet-50": SIDES,
    "microsoft/resnet-50": ["depths"],
}


def failures(folder, **options):
    return [(check.cause, check.message) for check in validate(folder, **options).failures]


def assert_each_edit_is_named(folder, fields):
    original = (folder / "config.json").read_text()
    for field in fields:
        for change in (1, -1):
            config = section = json.loads(original)
            *sections, key = field.split(".")
            for name in sections:
                section = section[name]
            true = section[key]
            section[key] = wrong = [*true[:-1], true[-1] + change] if key == "depths" else true + change
            (folder / "config.json").write_text(json.dumps(config))
            found = failures(folder, quick=True)
            assert [cause for cause, _ in found] == ["config_mismatch"], (field, found)
            assert found[0][1].startswith(f"{field} is {wrong}, the weights have {true} ")


def edit_config(folder, name="config.json", **fields):
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | fields))


def edit_weights(folder, edit, name="model.safetensors"):
    save_file({key: value.clone() for key, value in edit(load_file(folder / name)).items()}, folder / name)


@pytest.mark.parametrize("name", MODELS)
def test_a_sound_model_passes_and_each_wrong_field_is_named(tmp_path, name):
    settings, fields = MODELS[name]
    model_class = getattr(transformers, name)
    torch.manual_seed(0)
    model_class(model_class.config_class(**json.loads(json.dumps(settings)))).save_pretrained(tmp_path)
    assert failures(tmp_path) == []
    assert_each_edit_is_named(tmp_path, fields)


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL_MODELS)
def test_real_models(tmp_path, name):
    source = real_model(name)
    assert failures(source, strict=True) == []
    (tmp_path / "model.safetensors").symlink_to(source / "model.safetensors")
    copy_of(source / "config.json", tmp_path / "config.json")
    assert_each_edit_is_named(tmp_path, REAL_MODELS[name])


@pytest.fixture
def llama(tmp_path):
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA)).save_pretrained(tmp_path)
    return tmp_path


def test_a_layer_missing_from_the_middle(llama):
    edit_weights(llama, lambda weights: {key: value for key, value in weights.items() if ".1." not in key})
    assert failures(llama) == [("config_mismatch", "num_hidden_layers is 3, the weights have 2 (model.layers.{0,2})")]
    edit_config(llama, num_hidden_layers=2)
    assert len(failures(llama)) == 1


def test_an_output_head_that_was_not_resized_with_the_embedding(llama):
    edit_weights(llama, lambda weights: weights | {"lm_head.weight": torch.zeros(90, 16)})
    assert failures(llama) == [("config_mismatch", "vocab_size is 96, the weights have 90 (lm_head.weight)")]


def test_a_multi_token_prediction_block_is_not_a_layer(llama):
    edit_weights(llama, lambda weights: weights | {"model.layers.3.eh_proj.weight": torch.zeros(16, 32)})
    assert failures(llama) == []


def test_packed_weights_are_skipped_and_strict_refuses_that(llama):
    def pack(weights):
        return {k: torch.zeros(v.numel() // 2, 1, dtype=torch.uint8) if "proj" in k else v for k, v in weights.items()}

    edit_weights(llama, pack)
    assert failures(llama) == []
    assert [check.check for check in validate(llama, strict=True).failures] == ["mlp_width", "kv_heads"]


def test_layers_that_share_their_weights_are_not_counted(tmp_path):
    transformers.AlbertModel(transformers.AlbertConfig(**BERT)).save_pretrained(tmp_path)
    (check,) = [check for check in validate(tmp_path).checks if check.check == "layer_count"]
    assert (check.status, check.cause) == ("skipped", "not_derivable")


@pytest.mark.parametrize(
    "old, new", [("", "module."), ("", "_orig_mod."), (".mlp.", "._checkpoint_wrapped_module.mlp.")]
)
def test_wrapper_prefixes_fail_a_pretrained_folder_but_not_a_bare_file(llama, old, new):
    edit_weights(llama, lambda weights: {key.replace(old, new, 1): value for key, value in weights.items()})
    ((cause, message),) = failures(llama)
    assert cause == "key_mismatch" and new.strip(".").split(".")[0] in message and "--unwrap" in message
    assert failures(llama / "model.safetensors") == []


@pytest.mark.parametrize("saved_tied", [False, True])
def test_a_head_that_is_neither_tied_nor_stored_fails(tmp_path, saved_tied):
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=100, tie_word_embeddings=saved_tied, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    assert failures(tmp_path) == []
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"tie_word_embeddings": False}))
    _, loading = transformers.LlamaForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert len(failures(tmp_path)) == len(loading["missing_keys"]) == saved_tied


def test_a_scripts_own_config_is_checked_only_where_the_weights_show_it(tmp_path):
    layers = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(8, 2, 12, batch_first=True), 2)
    for model, config, expected in (
        (layers, {"num_layers": 2, "d_model": 8, "dim_feedforward": 12}, 0),
        (layers, {"num_layers": 2, "hidden_size": 12}, 0),
        (layers, {"model": {"num_layers": 3}}, 1),
        (layers, {"num_layers": 2, "teacher": {"num_layers": 12}}, 0),
        (torch.nn.LSTM(4, 8, 2), {"num_layers": 2, "hidden_size": 8}, 0),
    ):
        torch.save({"model": model.state_dict(), "config": config}, tmp_path / "a.pt")
        assert len(failures(tmp_path / "a.pt")) == expected, config


def test_lora_rank_and_its_pattern(tmp_path):
    import peft

    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA))
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj", "v_proj", "embed_tokens"], rank_pattern={"1.self_attn.v_proj": 3}
    )
    peft.get_peft_model(base, config).save_pretrained(tmp_path, save_embedding_layers=False)
    assert failures(tmp_path, strict=True) == []
    edit_config(tmp_path, "adapter_config.json", rank_pattern={})
    assert "r is 2, the weights have 3" in failures(tmp_path)[0][1]


def test_each_component_of_a_pipeline_has_its_own_config(tmp_path):
    pipeline = copy_of(FIXTURES / "hf/pipeline", tmp_path / "pipeline")
    transformers.CLIPTextModel(transformers.CLIPTextConfig(**BERT)).save_pretrained(pipeline / "text_encoder")
    edit_config(pipeline, "model_index.json", text_encoder=["transformers", "CLIPTextModel"])
    assert failures(pipeline) == []
    edit_config(pipeline / "text_encoder", num_hidden_layers=5)
    assert failures(pipeline)[0][1].startswith("text_encoder.num_hidden_layers is 5, the weights have 3")
