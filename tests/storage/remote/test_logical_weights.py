"""Quantized weights, GGUF and LoRA on a store."""

import pytest
from support.weights import assert_has, path_of, truth, use_tiny_tiles, values

import ckpttool


@pytest.mark.parametrize("case", ["gptq_8bit", "bnb_fp4"])
def test_a_quantized_folder_is_decoded(case, s3, monkeypatch):
    use_tiny_tiles(monkeypatch)
    assert_has(values(s3.upload(path_of("quantized", case), "model")), truth("quantized", case))


def test_the_parts_of_a_gguf_file_are_found(s3):
    first = path_of("gguf", "split")
    assert ckpttool.diff(first, f"{s3.upload(first.parent, 'model')}/{first.name}").verdict == "identical"


def test_an_adapter_is_merged_from_store_to_store(s3):
    case = s3.upload(path_of("lora", "dora").parent, "case")
    ckpttool.convert(f"{case}/adapter", s3.url("ship"), to="hf", base=f"{case}/base")
    assert_has(values(s3.url("ship")), truth("lora", "dora"), 1e-5)
