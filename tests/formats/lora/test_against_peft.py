"""Models that peft and bitsandbytes make here, loaded again by transformers."""

import pytest
import torch
from support import MEMORY_BOUND, peak_memory, real_model
from support.weights import path_of

import ckpttool
from ckpttool import Transform

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
TOKENS = torch.arange(1, 9)[None]


def logits(model):
    with torch.no_grad():
        return model.eval()(TOKENS).logits


def loaded(auto, path):
    model, report = auto.from_pretrained(path, output_loading_info=True, dtype=torch.float32)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return model


def test_a_lora_that_peft_trained_on_a_real_model_gives_peft_s_logits(tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    base = real_model("distilbert/distilgpt2")
    torch.manual_seed(0)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(target_modules="all-linear"))
    before, optimizer = logits(model), torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in range(3):
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(tmp_path / "adapter")
    wanted = logits(model)
    assert (wanted - before).abs().max() > 0.5
    assert peak_memory("convert", tmp_path / "adapter", tmp_path / "ship", "--to", "hf", "--merge-lora") < MEMORY_BOUND
    torch.testing.assert_close(logits(loaded(AutoModelForCausalLM, tmp_path / "ship")), wanted, atol=1e-3, rtol=1e-4)
    assert AutoTokenizer.from_pretrained(tmp_path / "ship")("Hello").input_ids == [15496]


def test_a_real_model_that_bitsandbytes_quantized_gives_its_values(tmp_path):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    base = real_model("distilbert/distilgpt2")
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    model = AutoModelForCausalLM.from_pretrained(base, quantization_config=settings, device_map="cpu")
    model.save_pretrained(tmp_path / "nf4")
    wanted = {
        name: bitsandbytes.functional.dequantize_4bit(weight.data, weight.quant_state)
        for name, weight in model.named_parameters()
        if isinstance(weight, bitsandbytes.nn.Params4bit)
    }
    assert len(wanted) == 24
    assert peak_memory("convert", tmp_path / "nf4", tmp_path / "plain", "--to", "hf", "--dequantize") < MEMORY_BOUND
    plain = loaded(AutoModelForCausalLM, tmp_path / "plain").state_dict()
    for name, weight in wanted.items():
        # transformers turns GPT-2's Conv1D into a Linear as it quantizes it.
        torch.testing.assert_close(plain[name], weight.T, atol=1e-6, rtol=1e-6)
    assert ckpttool.diff(base, tmp_path / "nf4", max_rel_l2=0.15, selection=ckpttool.Selection(select="*.weight")).ok


@pytest.mark.parametrize(
    ("case", "options", "tokens"),
    [
        ("embedding_tied", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}, None),
        ("embedding_tied", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}, 50),
        ("embedding_tied", {"target_modules": ["q_proj"]}, 50),
        ("plain", {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True}, 50),
        ("gpt2_conv1d", {"target_modules": ["c_proj", "lm_head"], "use_dora": True}, None),
        ("plain", {"target_modules": ["q_proj"], "task_type": "SEQ_CLS"}, None),
    ],
)
def test_rarer_adapters_give_the_logits_of_peft_s_merge(case, options, tokens, tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

    base, classifies = path_of("lora", case).with_name("base"), "task_type" in options
    auto = AutoModelForSequenceClassification if classifies else AutoModelForCausalLM
    model = auto.from_pretrained(base, **{"num_labels": 5} if classifies else {})
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    model = get_peft_model(model, LoraConfig(r=2, **{"task_type": "CAUSAL_LM", **options}))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path / "adapter")
    result = ckpttool.convert(tmp_path / "adapter", tmp_path / "out", to="hf", merge_lora=True)
    assert any("LABEL_0" in note for note in result.notes) == classifies
    torch.testing.assert_close(
        logits(loaded(auto, tmp_path / "out")), logits(model.merge_and_unload()), atol=1e-5, rtol=1e-4
    )
    assert ckpttool.validate(tmp_path / "out").ok


@pytest.mark.parametrize("case", ["f16_tied_rope_freqs", "bf16_qwen2"])
def test_a_gguf_file_with_a_built_config_gives_the_original_s_logits(case, tmp_path):
    from transformers import AutoModelForCausalLM

    path = path_of("gguf", case)
    ckpttool.convert(path, tmp_path / "out", to="hf", transform=Transform(dequantize=True))
    ours, theirs = (loaded(AutoModelForCausalLM, each) for each in (tmp_path / "out", path.parents[1] / "original"))
    torch.testing.assert_close(logits(ours), logits(theirs))
