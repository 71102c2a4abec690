"""GGUF, with llama.cpp's own package as the referee."""

import hashlib
import json
import struct

import numpy as np
import pytest
from support import FIXTURES, copy_of
from support.weights import assert_has, check_named, path_of, read_in_pieces, truth, use_tiny_tiles, values

import ckpttool

gguf = pytest.importorskip("gguf")
DECODED = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"]
RARE = ["IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ1_S", "IQ1_M", "TQ1_0", "TQ2_0", "NVFP4", "Q1_0"]
WITH_ORIGINAL = ["bf16_qwen2", "f16_tied_rope_freqs", "mxfp4_moe", "split"]


def write(path, tensors, architecture="llama", prepare=lambda writer: None):
    writer = gguf.GGUFWriter(path, architecture)
    prepare(writer)
    for name, (array, kind) in tensors.items():
        writer.add_tensor(name, array, raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def random_blocks(kind, rows=11):
    _, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = np.random.default_rng(0).integers(0, 256, (rows * 2, size), np.uint8)
    if kind == "MXFP4":
        blocks[:, 0] %= 200
    return blocks.reshape(rows, -1)


def original(case):
    return FIXTURES / "gguf" / case / "original"


@pytest.mark.parametrize("kind", DECODED)
def test_every_block_type_decodes_as_the_package_does(kind, tmp_path, monkeypatch):
    use_tiny_tiles(monkeypatch)
    blocks = random_blocks(kind)
    [tensor] = ckpttool.open(write(tmp_path / "a.gguf", {"w": (blocks, kind)})).tensors
    with np.errstate(all="ignore"):
        wanted = gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind])
    assert (tensor.shape, tensor.scheme, tensor.read()) == (wanted.shape, kind, blocks.tobytes())
    np.testing.assert_array_equal(read_in_pieces(tensor.dequantized()), wanted)


def test_the_rare_types_are_counted_and_nothing_passes_for_their_values(tmp_path, cli, monkeypatch):
    monkeypatch.setattr("ckpttool.sources.blocks._package_decodes", lambda dtype: False)
    path = write(tmp_path / "a.gguf", {kind: (random_blocks(kind), kind) for kind in RARE})
    shown = cli("inspect", path, "--stats", "--hash", "--json").json
    assert shown["parameters"] == sum(tensor.n_elements for tensor in gguf.GGUFReader(path).tensors)
    assert check_named(ckpttool.validate(path), "nonfinite").status == "skipped"
    assert (
        cli("convert", path, tmp_path / "b.pt", "--dequantize", "--json").json["error"]["cause"]
        == "unknown_quantization"
    )
    assert cli("diff", path, copy_of(path, tmp_path / "b.gguf")).code == 0
    changed = write(tmp_path / "c.gguf", {kind: (random_blocks(kind) ^ 1, kind) for kind in RARE})
    assert cli("diff", path, changed).code == 1


def test_a_rare_type_is_handed_to_the_package_if_it_is_installed(tmp_path):
    blocks = random_blocks("IQ3_S") & 0x3F
    found = values(write(tmp_path / "a.gguf", {"w": (blocks, "IQ3_S")}))
    assert_has(found, {"w": gguf.dequantize(blocks, gguf.GGMLQuantizationType.IQ3_S)})


def test_an_unknown_type_is_named_and_the_rest_listed(tmp_path, cli):
    path = write(tmp_path / "a.gguf", {"new": (np.ones(8, "f2"), None), "old": (np.ones(8, "f4"), None)})
    record = b"new" + struct.pack("<IQ", 1, 8)
    path.write_bytes(path.read_bytes().replace(record + b"\x01", record + b"\x63"))
    assert "GGUF type 99" in cli("inspect", path).out
    assert ckpttool.open(path).parameters == 16
    assert cli("convert", path, tmp_path / "b.pt", "--dequantize").code == 2


def test_a_big_endian_file_has_the_same_values_and_hashes(tmp_path):
    path = path_of("gguf", "big_endian")
    assert_has(values(path), truth("gguf", "big_endian"))
    for row in ckpttool.inspect(path, hash=True).groups:
        assert row.sha256 == hashlib.sha256(row.tensors[0].read()).hexdigest()


def test_the_keys_are_the_config_and_a_vocabulary_is_only_counted(tmp_path):
    def keys(writer):
        writer.add_token_list([f"token {number}" for number in range(20_000)])
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_array("nested", [[1, 2], [3]])

    checkpoint = ckpttool.open(
        write(tmp_path / "Llama-3.2-1B-Q4_0.gguf", {"w": (np.ones(2, "f4"), None)}, prepare=keys)
    )
    assert checkpoint.config == {
        "general.architecture": "llama",
        "tokenizer.ggml.tokens": "<20,000 strings>",
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "nested": [[1, 2], [3]],
    }
    assert (checkpoint.step, checkpoint.tensors[0].numpy().tolist()) == (None, [1, 1])


@pytest.mark.parametrize(
    ("start", "replacement", "cause"),
    [(4, b"\x01", "unsupported"), (8, b"\xff" * 7, "truncated"), (24, b"\xff" * 7, "truncated")],
)
def test_a_damaged_header(start, replacement, cause, tmp_path, cli):
    data = bytearray(path_of("gguf", "alignment_128").read_bytes())
    data[start : start + len(replacement)] = replacement
    (tmp_path / "a.gguf").write_bytes(data)
    assert cli("inspect", tmp_path / "a.gguf", "--json").json["error"]["cause"] == cause


def test_the_parts_of_a_split_model_are_one_checkpoint(tmp_path, cli):
    folder = copy_of(path_of("gguf", "split").parent, tmp_path / "a")
    first, second = sorted(folder.iterdir())
    for given in (folder, first, second):
        checkpoint = ckpttool.open(given)
        assert (checkpoint.path, checkpoint.files, checkpoint.parameters, checkpoint.step) == (
            first,
            (first, second),
            16576,
            None,
        )
    assert len(cli("ls", folder, "--json").json["checkpoints"]) == 1
    second.unlink()
    assert [check.cause for check in ckpttool.validate(first).failures] == ["missing_file"]
    assert cli("convert", first, tmp_path / "b.pt", "--dequantize").code == 2


def test_blocks_are_written_only_when_dequantized_and_keep_their_names(tmp_path, cli):
    path, out = path_of("gguf", "split"), tmp_path / "a.safetensors"
    assert "--dequantize" in cli("convert", path, tmp_path / "a.pt", "--json").json["error"]["message"]
    assert cli("convert", path, out, "--dequantize").code == 0
    tensors = [tensor for part in path.parent.iterdir() for tensor in gguf.GGUFReader(part).tensors]
    assert_has(values(out), {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in tensors})
    assert ckpttool.diff(path, out).verdict == "identical"


@pytest.mark.parametrize("case", WITH_ORIGINAL)
def test_diff_pairs_the_original_in_either_order_under_a_s_names(case):
    path = path_of("gguf", case)
    for a, b in ((original(case), path), (path, original(case))):
        result = ckpttool.diff(a, b, max_rel_l2=0.15, allow=("rename", "cast"))
        assert result.ok and result.compared == result.elements
        assert {row.name for row in result.tensors} == ckpttool.open(a).by_role().keys() - {"rope_freqs.weight"}
        assert ("computed_tensor" in [note.code for note in result.notes]) == ("rope_freqs" in case)


@pytest.mark.parametrize("case", WITH_ORIGINAL)
def test_to_hf_restores_names_rows_and_config(case, tmp_path, cli):
    out = tmp_path / "hf"
    assert cli("convert", path_of("gguf", case), out, "--to", "hf", "--dequantize", "--verify").code == 0
    assert_has(values(out), values(original(case)), 0.3 if "moe" in case else 0.01)
    built, real = (json.loads((folder / "config.json").read_text()) for folder in (out, original(case)))
    rope = {"rope_type": "default", "rope_theta": built.pop("rope_theta"), **built.pop("rope_scaling", {})}
    assert rope == pytest.approx(real["rope_parameters"])
    shared = [key for key in built if real.get(key) is not None and "token" not in key]
    assert len(shared) > 10 and {key: built[key] for key in shared} == {key: real[key] for key in shared}
    assert ckpttool.validate(out).ok


def test_another_architecture_is_refused_by_name(tmp_path, cli):
    path = write(tmp_path / "a.gguf", {"token_embd.weight": (np.ones((2, 2), "f4"), None)}, "gemma")
    error = cli("convert", path, tmp_path / "hf", "--to", "hf", "--config", original("split"), "--json").json["error"]
    assert error["cause"] == "unknown_architecture" and "gemma" in error["message"]
    assert "gemma" in cli("diff", original("split"), path).out


def test_validate_counts_the_layers_and_sees_a_nan_scale(tmp_path):
    blocks = np.zeros((1, 34), np.uint8)
    blocks[0, :2] = 0xFF
    path = write(tmp_path / "a.gguf", {"blk.0.ffn_up.weight": (blocks, "Q8_0")}, prepare=lambda w: w.add_block_count(2))
    assert {check.check for check in ckpttool.validate(path).failures} == {"layer_count", "nonfinite"}
