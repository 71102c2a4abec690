"""The safetensors target, the transforms, and the command's refusals."""

import os
import stat
import subprocess
import sys
import zipfile

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import FIXTURES, MEMORY_BOUND, copy_of, flip_bit_in, peak_memory, raw_bytes
from support.trees import assert_same_tree, refusal, safe_load, saved, snapshot

import ckpttool


@pytest.fixture
def weights():
    shared = torch.randn(5, 3)
    return {"flag": torch.tensor([True]), "embed.weight": shared, "head.weight": shared, "count": torch.tensor(7)}


@pytest.fixture
def source(tmp_path, weights):
    return saved(tmp_path / "model.pt", weights)


def metadata_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def assert_holds(path, wanted):
    assert_same_tree(dict(sorted(load_file(path).items())), dict(sorted(wanted.items())))


def test_the_default_name_is_beside_the_source_with_the_usual_mode(cli, source, weights):
    assert cli("convert", source, "--to", "safetensors", "--json").json["outputs"] == [
        f"{source.parent}/model.safetensors"
    ]
    output = source.with_suffix(".safetensors")
    assert_holds(output, weights)
    assert metadata_of(output) == {"format": "pt"}
    assert stat.S_IMODE(output.stat().st_mode) == stat.S_IMODE(source.stat().st_mode)
    assert cli("convert", output, "--to", "safetensors", "--json").json["path"].endswith("model-converted.safetensors")


def test_the_current_folder_is_the_default_source(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(copy_of(FIXTURES / "hf/gpt2", tmp_path / "gpt2"))
    assert cli("convert", "--to", "torch", "--json").json["path"] == "../gpt2.pt"
    assert safe_load(tmp_path / "gpt2.pt")


def test_it_says_what_it_left_out(cli, tmp_path):
    outcome = cli("convert", FIXTURES / "torch/training.pt", tmp_path / "new/deep/a.safetensors", "--exclude", "*.bias")
    for text in ("12 optimizer tensors", "scheduler", "by --exclude", "--include all"):
        assert text in outcome.out


def test_tied_once_and_metadata(cli, tmp_path, source, weights):
    once, again = tmp_path / "once.safetensors", tmp_path / "again.safetensors"
    assert cli("convert", source, once, "--tied", "once", "--metadata", "note=a=b").code == 0
    assert "head.weight" not in load_file(once)
    assert metadata_of(once)["head.weight"] == "embed.weight"
    cli("convert", once, tmp_path / "between.pt")
    cli("convert", tmp_path / "between.pt", again, "--metadata", "more=é")
    assert_holds(again, weights)
    assert metadata_of(again) == {"format": "pt", "note": "a=b", "more": "é"}


def test_nothing_is_overwritten_without_force(cli, tmp_path, source, weights):
    output = tmp_path / "out.safetensors"
    output.write_text("mine")
    assert refusal(cli("convert", source, output, "--json"))[0] == "exists"
    assert output.read_text() == "mine"
    assert cli("convert", source, output, "--force").code == 0
    assert_holds(output, weights)


@pytest.mark.parametrize("flags", [("--exclude", "count"), ("--dtype", "float16")])
@pytest.mark.parametrize("name", ["model.pt", "link.pt"])
def test_a_lossy_output_never_replaces_its_source(cli, tmp_path, source, flags, name):
    (tmp_path / "link.pt").symlink_to(source)
    before = snapshot(tmp_path)
    assert refusal(cli("convert", tmp_path / name, source, "--force", *flags, "--json"))[0] == "would_lose_source"
    assert snapshot(tmp_path) == before


def test_a_pickled_module_is_not_replaced_by_its_weights(cli, tmp_path):
    source = saved(tmp_path / "module.pt", torch.nn.Linear(2, 2))
    assert refusal(cli("convert", source, source, "--force", "--json"))[0] == "would_lose_source"


def test_a_lossless_output_may_replace_its_source(cli, source, weights):
    assert cli("convert", source, source, "--to", "safetensors", "--force").code == 0
    assert_holds(source, weights)


def test_a_changed_byte_in_the_source_leaves_nothing(cli, tmp_path, source, weights):
    flip_bit_in(source, raw_bytes(weights["embed.weight"]))
    for flags in ((), ("--dtype", "bfloat16"), ("--transpose", "*.weight")):
        assert refusal(cli("convert", source, tmp_path / "out.safetensors", *flags, "--json"))[0] == "crc_mismatch"
    assert os.listdir(tmp_path) == ["model.pt"]


@pytest.mark.parametrize(
    ("tree", "name", "cause", "texts"),
    [
        ({"epoch": 3}, "a.safetensors", "no_tensors", []),
        (
            {"z.weight": torch.ones(2, dtype=torch.complex128)},
            "a.safetensors",
            "cannot_hold",
            ["z.weight", "--to torch"],
        ),
        ({"s.weight": torch.eye(2).to_sparse()}, "a.safetensors", "cannot_hold", ["s.weight", "--densify"]),
        ({"m.weight": torch.ones(2, device="meta")}, "a.safetensors", "cannot_hold", ["m.weight", "--exclude"]),
        ({"__metadata__": torch.ones(2)}, "a.safetensors", "cannot_hold", ["__metadata__", "--rename"]),
        ({"b.weight": torch.ones(2).bfloat16()}, "a.h5", "cannot_hold", ["b.weight", "--dtype"]),
        ({"a": torch.ones(2), "a/b": torch.ones(2)}, "a.h5", "cannot_hold", ["a/b", "--rename"]),
        ({"a": torch.ones(2)}, "a.unknown", "usage", ["--to"]),
    ],
)
def test_what_cannot_be_written_is_named_with_the_way_out(cli, tmp_path, tree, name, cause, texts):
    found, message = refusal(cli("convert", saved(tmp_path / "in.pt", tree), tmp_path / name, "--json"))
    assert found == cause and all(text in message for text in texts)
    assert os.listdir(tmp_path) == ["in.pt"]


@pytest.mark.parametrize(
    "flags",
    [("--dtype", "int8"), ("--keep-dtype", "*"), ("--max-shard-size", "1GB"), ("--metadata", "ckpttool=x"),
     ("--tie", "x=absent"), ("--tie", "count=flag"), ("--transpose", "absent"), ("--transpose", "count"),
     ("--dtype", "half", "--keep-dtype", "absent"), ("--select", "absent"), ("--exclude", "*"), ("--rename", ".*=x")],
)  # fmt: skip
def test_a_flag_that_cannot_apply_is_an_error(cli, tmp_path, source, flags):
    assert cli("convert", source, tmp_path / "out.safetensors", *flags).code == 2
    assert os.listdir(tmp_path) == ["model.pt"]


@pytest.mark.parametrize("name", ["out/", "absent/../a.pt", "", "model.pt/a.pt"])
def test_a_destination_that_cannot_be_the_file(cli, tmp_path, source, name):
    assert cli("convert", source, f"{tmp_path}/{name}", "--to", "torch", "--force").code == 2
    assert os.listdir(tmp_path) == ["model.pt"]


def test_a_cast_spares_integers_exceptions_and_what_is_tied_to_them(cli, tmp_path, weights):
    weights["other.weight"] = torch.randn(4)
    flags = ("--dtype", "bf16", "--keep-dtype", "head.*")
    assert cli("convert", saved(tmp_path / "a.pt", weights), tmp_path / "b.pt", *flags, "--json").json["cast"] == 1
    assert_same_tree(
        dict(safe_load(tmp_path / "b.pt")), {**weights, "other.weight": weights["other.weight"].bfloat16()}
    )


def test_a_cast_spares_the_optimizers_step(cli, tmp_path):
    cli("convert", FIXTURES / "torch/training.pt", tmp_path / "b.pt", "--include", "all", "--dtype", "bf16")
    state = safe_load(tmp_path / "b.pt")["optimizer"]["state"][0]
    assert (state["step"].dtype, state["exp_avg"].dtype) == (torch.float32, torch.bfloat16)


def test_overflow_is_refused_naming_every_tensor(cli, tmp_path):
    tree = {
        "one.weight": torch.tensor([1e5, 1]),
        "fine.weight": torch.tensor([-torch.inf]),
        "two.weight": torch.tensor([-7e4]),
    }
    command = ("convert", saved(tmp_path / "a.pt", tree), tmp_path / "b.safetensors", "--dtype", "float16")
    cause, message = refusal(cli(*command, "--json"))
    assert cause == "overflow" and "one.weight, two.weight" in message and "fine" not in message
    assert os.listdir(tmp_path) == ["a.pt"]
    cli(*command, "--on-overflow", "inf")
    assert_holds(tmp_path / "b.safetensors", {name: tensor.half() for name, tensor in tree.items()})
    cli(*command, "--on-overflow", "clamp", "--force")
    assert load_file(tmp_path / "b.safetensors")["one.weight"].tolist() == [65504, 1]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("deflate", [False, True])
def test_densify_transpose_tie_and_cast_together(cli, tmp_path, deflate):
    matrix = torch.randn(300, 2500).relu()
    tree = {
        "plain.weight": matrix, "turned.weight": matrix.T, "gaps.weight": matrix[:, ::2], "row.weight": matrix[:1],
        "sparse.weight": matrix[:9].to_sparse_csr(), "plain.bias": matrix[0], "negated.weight": matrix.T._neg_view(),
        "quantized.weight": torch.quantize_per_channel(matrix[:9], torch.rand(9), torch.arange(9), 0, torch.qint8),
    }  # fmt: skip
    source = saved(tmp_path / "a.pt", tree)
    if deflate:
        with (
            zipfile.ZipFile(source) as old,
            zipfile.ZipFile(tmp_path / "z.pt", "w", zipfile.ZIP_DEFLATED, True, 1) as new,
        ):
            for name in old.namelist():
                new.writestr(name, old.read(name))
        source = tmp_path / "z.pt"
    flags = ("--densify", "--transpose", "*", "--tie", "new=plain.weight", "--dtype", "float16", "--verify")
    assert cli("convert", source, tmp_path / "b.safetensors", *flags).code == 0
    wanted = {name: (t.dequantize() if t.is_quantized else t.to_dense()).t().half() for name, t in tree.items()}
    assert_holds(tmp_path / "b.safetensors", {**wanted, "new": wanted["plain.weight"]})


def test_a_dry_run_tells_the_names_and_the_exact_size(cli, tmp_path, source):
    command = ("convert", source, tmp_path / "out.h5", "--rename", "embed=wte")
    assert "wte.weight" in cli(*command, "--dry-run").out
    size = cli(*command, "--dry-run", "--json").json["bytes"]
    assert os.listdir(tmp_path) == ["model.pt"]
    cli(*command)
    assert (tmp_path / "out.h5").stat().st_size == size


def test_the_same_bytes_in_every_process_and_no_torch(tmp_path):
    source = saved(tmp_path / "a.pt", {"model": {"a/b/W": torch.ones(2)}, "names": set("abcdefgh")})
    script = (
        "import sys; from ckpttool.cli.main import run; a, out, config = sys.argv[1:];"
        "codes = [run(['convert', a, f'{out}/{n}', '--include', 'all']) for n in ('x.pt', 'x.safetensors', 'x.h5')];"
        "codes.append(run(['convert', a, f'{out}/x', '--include', 'all', '--to', 'hf', '--config', config]));"
        "sys.exit(any(codes) or 'torch' in sys.modules)"
    )
    for seed in "12":
        command = [sys.executable, "-c", script, source, tmp_path / seed, FIXTURES / "hf/gpt2"]
        subprocess.run(command, check=True, env={**os.environ, "PYTHONHASHSEED": seed}, capture_output=True)
    assert snapshot(tmp_path / "1") == snapshot(tmp_path / "2")


def test_state_dict_and_numpy_agree_with_torch(tmp_path, weights):
    codes = torch.arange(256, dtype=torch.uint8)
    for name in ("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"):
        weights[name] = codes.clone().view(getattr(torch, name))
    weights |= {"empty": torch.ones(0, 2), "view": torch.randn(3, 4).T}
    checkpoint = ckpttool.open(saved(tmp_path / "a.pt", weights))
    state = checkpoint.state_dict()
    assert_same_tree(state, weights)
    assert state["head.weight"] is state["embed.weight"]
    for name, tensor in checkpoint.by_role().items():
        wanted = weights[name].float() if "float" in name else weights[name]
        torch.testing.assert_close(torch.from_numpy(tensor.numpy()), wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.filterwarnings("ignore")
def test_state_dict_keeps_quantized_tensors_quantized(tmp_path):
    matrix = torch.randn(2, 3)
    tree = {
        "a": torch.quantize_per_tensor(matrix, 0.1, 3, torch.quint8),
        "b": torch.quantize_per_channel(matrix, torch.rand(2) + 0.1, torch.arange(2), 0, torch.qint8),
    }
    assert_same_tree(ckpttool.open(saved(tmp_path / "a.pt", tree)).state_dict(), tree)


def test_state_dict_and_numpy_check_crcs(source, weights):
    flip_bit_in(source, raw_bytes(weights["embed.weight"]))
    checkpoint = ckpttool.open(source)
    for read in (checkpoint.state_dict, checkpoint.by_role()["embed.weight"].numpy):
        with pytest.raises(ckpttool.DamagedError):
            read()


@pytest.mark.slow
def test_memory_is_bounded_for_permuted_tensors_of_several_dtypes(tmp_path):
    block = torch.ones(4, 20_000, 1000)
    views = {"a": block.permute(0, 2, 1), "b": block.view(-1, 1000).half().T, "c": block.to(torch.float8_e5m2).mT}
    source, out = saved(tmp_path / "a.pt", views), tmp_path / "b.pt"
    for arguments in (
        ("average", source, source, "-o", out, "--verify"),
        ("convert", source, out, "--dtype", "bf16", "--verify", "--force"),
        ("inspect", source, "--hash", "--stats"),
    ):
        assert peak_memory(*arguments, "--jobs", "16") < MEMORY_BOUND
    for path in tmp_path.iterdir():
        path.unlink()


@pytest.mark.slow
def test_memory_is_bounded_whatever_the_tensor(tmp_path):
    source = tmp_path / "a.safetensors"
    save_file({"w": torch.ones(10_000, 8_000)}, source)
    for arguments in (
        ("convert", source, tmp_path / "b.h5", "--verify"),
        ("convert", source, tmp_path / "b.pt", "--transpose", "w", "--dtype", "bf16"),
        ("average", source, tmp_path / "b.h5", source, "-o", tmp_path / "c.safetensors"),
    ):
        assert peak_memory(*arguments, "--jobs", "16") < MEMORY_BOUND
    for path in tmp_path.iterdir():
        path.unlink()


def test_it_says_what_was_renamed_and_warns_of_a_rule_that_renames_nothing(cli, source, tmp_path):
    outcome = cli("convert", source, tmp_path / "out.pt", "--rename", "weight$=w", "--strip-prefix", "absent.")
    assert "renamed   embed.weight -> embed.w and 1 more\n" in outcome.out
    assert outcome.err.startswith("warning: `--strip-prefix absent.` matches no name")
    assert "\nrenamed" not in cli("convert", source, tmp_path / "same.pt", "--unwrap").out
