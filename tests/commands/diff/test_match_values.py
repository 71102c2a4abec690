"""`diff --match values`. The rearranged sides are made by torch, and each reported arrangement is replayed in it."""

import onnx
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from support import FIXTURES, MEMORY_BOUND, flip_bit_in, peak_memory, raw_bytes, real_model

import ckpttool
from ckpttool.compute.matching import probes


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def match(compare):
    return lambda a, b, **options: compare(a, b, match="values", **options)


def by_name(result):
    return {entry.name: entry for entry in result.tensors}


def replayed(tensor, entry):
    turn = entry.arrangement
    return tensor if turn is None else tensor.reshape(turn.split).permute(turn.axes).reshape(turn.shape)


REARRANGED = {
    "as it is": ((6, 4), lambda t: t, None),
    "transposed": ((6, 4), lambda t: t.T, "transposed"),
    "square": ((9, 9), lambda t: t.T, "transposed"),
    "reshaped like its transpose": ((6, 4), lambda t: t.reshape(4, 6), "reshaped"),
    "flattened": ((6, 4), lambda t: t.flatten(), "reshaped"),
    "kernel": ((8, 8, 3, 3), lambda t: t.permute(2, 3, 1, 0), "permuted"),
    "depthwise kernel": ((8, 1, 3, 3), lambda t: t.permute(2, 3, 0, 1), "transposed"),
    "pointwise kernel": ((8, 9, 1, 1), lambda t: t.permute(2, 3, 1, 0), "transposed"),
    "3-D kernel": ((8, 8, 2, 2, 2), lambda t: t.permute(2, 3, 4, 1, 0), "permuted"),
    "heads split off": ((12, 12), lambda t: t.T.reshape(12, 3, 4), "transposed"),
    "heads first": ((12, 10), lambda t: t.reshape(3, 4, 10).permute(0, 2, 1), "permuted"),
    "channels last": ((10, 24), lambda t: t.reshape(10, 4, 6).permute(2, 1, 0).reshape(24, 10), "permuted"),
    "rotary halves": ((24, 10), lambda t: t.reshape(3, 4, 2, 10).transpose(1, 2).reshape(24, 10), "permuted"),
}


@pytest.mark.parametrize(
    ("change", "status"),
    [(lambda t: t, "renamed"), (lambda t: t.bfloat16(), "cast"), (lambda t: t + torch.randn_like(t) / 20, "changed")],
)
def test_each_rearrangement_is_found_among_decoys(match, change, status):
    a, b = {}, {}
    for index, (name, (shape, turn, _)) in enumerate(REARRANGED.items()):
        a[name], a[f"{name} decoy"] = torch.randn(shape), torch.randn(shape)
        b[f"w{index}"], b[f"x{index}"] = change(turn(a[name])).contiguous(), turn(torch.randn(shape)).contiguous()
    entries = by_name(match(a, b))
    for index, (name, (_, turn, kind)) in enumerate(REARRANGED.items()):
        entry = entries[name]
        if (name, status) == ("heads first", "changed"):  # No outer axis is left to know it by.
            continue
        assert (entry.name_b, entry.status, entry.rearranged, entry.ambiguous) == (f"w{index}", status, kind, False)
        assert torch.equal(replayed(a[name], entry), turn(a[name]))
        assert entry.rel_l2 == pytest.approx(float((turn(a[name]) - b[f"w{index}"]).norm() / a[name].norm()), abs=1e-6)
        assert entries[f"{name} decoy"].status == "removed"


@given(st.lists(st.integers(1, 5), min_size=1, max_size=5), st.randoms())
def test_any_permutation_of_axes_is_found(tmp_path_factory, shape, random):
    folder, axes = tmp_path_factory.mktemp("permuted"), random.sample(range(len(shape)), len(shape))
    tensor = torch.randn(shape)
    save_file({"ours": tensor}, folder / "a.safetensors")
    save_file({"theirs": tensor.permute(axes).contiguous()}, folder / "b.safetensors")
    (entry,) = ckpttool.diff(folder / "a.safetensors", folder / "b.safetensors", match="values").tensors
    assert torch.equal(replayed(tensor, entry), tensor.permute(axes))


def test_the_answer_and_the_exit_code(cli, save, model):
    model |= {"pooler.dense.weight": torch.randn(5, 5), "pooler.dense.bias": torch.randn(5)}
    exported = {f"val_{i}": t.T.contiguous() if ".layer." in name else t for i, (name, t) in enumerate(model.items())}
    a, whole = save(model), save(exported | {"mask": torch.ones(7)}, ".safetensors")
    headless = save(dict(list(exported.items())[:-2]), ".safetensors")
    flags = ("--match", "values", "--allow", "rename")
    outcome = cli("diff", a, headless, *flags)
    assert outcome.code == 1
    assert (
        outcome.out.splitlines()[0] == "different: 15 of 17 tensors are in B, 12 of them transposed; not found: pooler"
    )
    assert cli("diff", a, headless, *flags, "--exclude", "pooler.*").code == 0
    assert cli("diff", a, headless, *flags, "--select", "*.mlp.*").out.startswith("equivalent: 6 of 6 tensors")
    assert cli("diff", a, headless, *flags, "--quick").code == 1
    outcome = cli("diff", a, whole, *flags)
    assert (outcome.code, outcome.out.splitlines()[0][-11:]) == (0, "1 only in B")
    assert cli("diff", a, whole, *flags[:2]).code == 1
    assert "try_match_values" in cli("diff", a, whole, "--json").json["note_codes"]
    row = cli("diff", a, whole, *flags, "--json").json["tensors"][2]
    assert (row["rearranged"], row["arrangement"]) == ("transposed", {"split": [4, 4], "axes": [1, 0], "shape": [4, 4]})


def test_the_same_values_in_an_unknown_order_are_no_pair(match):
    weight = torch.randn(20, 30)
    result = match({"a": weight}, {"b": weight.flatten()[torch.randperm(600)].reshape(20, 30)}, allow=["rename"])
    assert not result
    assert [entry.status for entry in result.tensors] == ["removed", "added"]


def test_one_changed_value_is_never_called_equal(match):
    weight = torch.randn(300, 200)
    other = weight.T.contiguous()
    other[17, 3], other[90, 250] = other[90, 250].item(), other[17, 3].item()  # The checksum stays the same.
    result = match({"a": weight}, {"b": other}, allow=["rename"])
    assert not result
    assert (result.tensors[0].status, result.tensors[0].changed) == ("changed", 2)
    other[0, 0] = torch.nan
    assert "new NaN in a" in match({"a": weight}, {"b": other}).summary


def test_a_cast_and_a_tolerance_must_be_allowed(match):
    a = {"w": torch.randn(12, 9), "ids": torch.arange(9)}
    b = {"x": a["w"].T.contiguous().half(), "y": a["ids"].int()}
    assert match(a, b).needs == match(b, a).needs == ("rename", "cast")
    assert match(a, b, allow=["rename", "cast"])
    b = {"x": b["x"].float(), "y": a["ids"]}
    assert not match(a, b, allow=["rename"])
    assert match(a, b, allow=["rename"], max_rel_l2=1e-3)
    assert match(a, b, allow=["rename"], atol=1e-2)


def test_equal_tensors_are_paired_once_each_and_follow_their_layers(match):
    weights = [torch.randn(4, 4) for _ in range(3)]
    a = {f"fc{i}.{k}": v for i, w in enumerate(weights) for k, v in (("weight", w), ("bias", torch.zeros(4)))}
    b = {f"d{2 - i}/{k}": v for i in (2, 1, 0) for k, v in (("kernel", weights[i].T), ("b", torch.zeros(4)))}
    del b["d0/b"]
    result = match(a, b)
    biases = [(entry.name_b, entry.ambiguous) for entry in result.tensors if entry.name.endswith("bias")]
    assert biases == [("d2/b", True), ("d1/b", True), (None, False)]
    assert [note.code for note in result.notes] == ["ambiguous_pairs"]


def test_a_symmetric_matrix_does_not_tell_how_it_is_arranged(match):
    (entry,) = match({"a": torch.eye(5)}, {"b": torch.eye(5)}).tensors
    assert (entry.status, entry.ambiguous) == ("renamed", True)


def test_a_nearly_empty_matrix_does(match):
    weight = torch.zeros(200, 200)
    weight[3, 150] = 1
    (entry,) = match({"a": weight}, {"b": weight.T.contiguous()}).tensors
    assert (entry.rearranged, entry.ambiguous) == ("transposed", False)


def test_a_shared_name_holds_only_until_values_say_better(match):
    x, y, z, trained = (torch.randn(9, 9) for _ in range(4))
    a = {"0": x, "1": y, "square": z, "other": trained, "bias": torch.zeros(9)}
    b = {"0": y, "1": x, "square": z.T, "other": torch.randn(9, 9), "bias": torch.randn(9), "new": torch.zeros(9)}
    found = [(entry.name_b, entry.status, entry.rearranged) for entry in match(a, b).tensors]
    assert found[:3] == [("1", "renamed", None), ("0", "renamed", None), ("square", "renamed", "transposed")]
    assert found[3:] == [("other", "changed", None), ("bias", "changed", None), ("new", "added", None)]


def test_a_tie_is_found_through_its_twin(match):
    table = torch.randn(12, 4)
    tied, once = {"embed.weight": table, "head.weight": table}, {"kernel": table.T.contiguous()}
    assert match(tied, once, allow=["rename"]).summary == "2 of 2 tensors are in B, 2 of them transposed"
    assert match(once, tied, allow=["rename"]).summary == "1 of 1 tensor is in B, 1 of them transposed"


@pytest.mark.parametrize("case", ["quantized/gptq_4bit", "gguf/split"])
def test_quantized_weights_are_paired_as_the_values_that_they_stand_for(save, case):
    folder = FIXTURES / case
    named = {entry.name: entry.rel_l2 for entry in ckpttool.diff(folder / "original", folder / "data").tensors}
    original = ckpttool.open(folder / "original").state_dict()
    ported = {f"v{i}": t.T.contiguous() for i, t in enumerate(original.values()) if t.ndim == 2}
    result = ckpttool.diff(save(ported), folder / "data", match="values")
    found = {list(original)[int(e.name[1:])]: e.rel_l2 for e in result.tensors if e.a and e.a.name == e.name}
    assert found == pytest.approx(
        {name: named[name] for name, tensor in original.items() if tensor.ndim == 2}, abs=1e-6
    )


def test_many_tensors_of_one_shape_are_not_all_set_beside_each_other(save, monkeypatch):
    weights = torch.randn(400, 16, 12)
    a = save({f"a{i}": weight.clone() for i, weight in enumerate(weights)}, ".safetensors")
    b = save({f"b{i}": (w + torch.randn(16, 12) / 10).T.contiguous() for i, w in enumerate(weights)}, ".safetensors")
    reads, read_at = [], probes._read_at
    monkeypatch.setattr(probes, "_read_at", lambda *given: reads.append(1) or read_at(*given))
    result = ckpttool.diff(a, b, match="values")
    assert all(entry.name_b == f"b{entry.name[1:]}" for entry in result.tensors)
    assert len(reads) < 10 * len(weights)


def test_damage_is_an_error_and_not_a_missing_tensor(cli, save):
    weight = torch.randn(8, 8)
    a, b = save({"a": weight}), save({"b": weight.T.contiguous()})
    flip_bit_in(b, raw_bytes(weight.T))
    assert cli("diff", a, b, "--match", "values", "--json").json["error"]["cause"] == "crc_mismatch"


@pytest.mark.slow
def test_minilm_is_found_in_its_onnx_export(cli):
    from huggingface_hub import hf_hub_download

    folder = real_model("sentence-transformers/all-MiniLM-L6-v2")
    try:
        export = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except Exception as error:
        pytest.skip(f"the ONNX export cannot be downloaded: {type(error).__name__}")
    result = ckpttool.diff(folder, export, match="values")
    assert result.summary == "102 of 104 tensors are in B, 36 of them transposed; not found: pooler"
    weights = transformers.AutoModel.from_pretrained(folder).state_dict()
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in onnx.load(export).graph.initializer}
    for entry in (entry for entry in result.tensors if entry.status == "renamed"):
        assert (replayed(weights[entry.name], entry).numpy() == stored[entry.name_b]).all()
    assert cli("diff", folder, export, "--match", "values", "--allow", "rename", "--exclude", "pooler.*").code == 0


@pytest.mark.slow
def test_matching_and_mapping_stream(tmp_path):
    a, b, mapping, out = (tmp_path / name for name in ("a.safetensors", "b.safetensors", "map.json", "out.safetensors"))
    large, kernel = torch.randn(20_000, 4096), torch.randn(1024, 1024, 3, 3)
    save_file({"large": large, "kernel": kernel}, a)
    save_file({"x": large.T.contiguous().bfloat16(), "y": kernel.permute(2, 3, 1, 0).contiguous()}, b)
    flags = ("--match", "values", "--allow", "rename,cast", "--save-mapping", mapping)
    assert peak_memory("diff", a, b, *flags) < MEMORY_BOUND
    assert peak_memory("convert", a, out, "--mapping", mapping) < MEMORY_BOUND
    assert torch.equal(load_file(out)["x"], large.T)


def test_a_folded_batch_norm_is_given_as_a_likely_reason(compare):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 4, 3), torch.nn.BatchNorm2d(4))
    model(torch.randn(2, 2, 5, 5))
    folded = torch.nn.utils.fuse_conv_bn_eval(*model.eval())
    for other, is_noted in ((folded, True), (model, False)):
        notes = compare(model.state_dict(), other.state_dict(), match="values").notes
        assert any(note.code == "maybe_folded" for note in notes) == is_noted
