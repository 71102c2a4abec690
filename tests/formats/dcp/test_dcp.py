import hashlib
import itertools
import math
import pickle
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FIXTURES, MEMORY_BOUND, copy_of, cut_in_half, flip_bit_in, peak_memory, raw_bytes
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

import ckpttool
from ckpttool.sources.sharded import Tile, coverage_fault

DCP = FIXTURES / "dcp"
LIGHTNING = DCP / "lightning/version_0"
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


class Cut(torch.Tensor):
    """A tensor that torch's own writer saves in these chunks, with no need of a rank for each."""

    def __new__(cls, tensor, *cuts):
        return tensor.as_subclass(cls)

    def __init__(self, tensor, *cuts):
        edges = [list(itertools.pairwise([0, *own, size])) for own, size in zip(cuts, tensor.shape, strict=True)]
        self.tensor = tensor
        self.parts = {
            torch.Size(start for start, _ in box): tensor[tuple(slice(*edge) for edge in box)]
            for box in itertools.product(*edges)
        }

    def __create_write_items__(self, name, _):
        properties = TensorProperties(self.tensor.dtype)
        return [
            WriteItem(
                MetadataIndex(name, corner),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(ChunkStorageMetadata(corner, part.shape), properties, self.tensor.shape),
            )
            for corner, part in self.parts.items()
        ]

    def __get_tensor_shard__(self, index):
        return self.parts[index.offset]


def save(state, folder, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, sync_files=False, **options), no_dist=True)
    return folder


def edit_metadata(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def by_torch(folder, tmp_path):
    dcp_to_torch_save(folder, tmp_path / "whole.pt")
    return torch.load(tmp_path / "whole.pt", weights_only=False)


def values(checkpoint, role="model"):
    return {name: tensor.read() for name, tensor in checkpoint.by_role(role).items()}


def failures(cli, path):
    return {check["cause"] for check in cli("validate", path, "--json").json["checks"] if check["status"] == "fail"}


@pytest.fixture
def tiles(tmp_path):
    return copy_of(DCP / "tiles", tmp_path / "tiles")


@pytest.mark.parametrize(
    ("path", "written_as", "keys"),
    [
        ("tiles", "tiles", ()),
        ("per-rank", "tiles", ()),
        ("run/step_5", "run/step_5", ("app", "model")),
        ("accelerate", "accelerate/pytorch_model_fsdp_0", ("model",)),
        (LIGHTNING / "checkpoints/epoch=0-step=2.ckpt", LIGHTNING / "checkpoints/epoch=0-step=2.ckpt", ("state_dict",)),
    ],
)
def test_the_model_is_what_torch_loads(path, written_as, keys, tmp_path):
    wanted = by_torch(DCP / written_as, tmp_path)
    for key in keys:
        wanted = wanted[key]
    checkpoint = ckpttool.open(DCP / path)
    assert values(checkpoint) == {name: raw_bytes(tensor) for name, tensor in wanted.items()}
    assert {name: t.shape for name, t in checkpoint.by_role().items()} == {n: t.shape for n, t in wanted.items()}


def test_nesting_is_restored_though_keys_hold_dots(tmp_path):
    wanted = by_torch(DCP / "run/step_10", tmp_path)["app"]["optim"]
    checkpoint = ckpttool.open(DCP / "run/step_10")
    assert checkpoint.state["app"]["optim"]["param_groups"] == wanted["param_groups"]
    assert values(checkpoint, "optimizer") == {
        f"app/optim/state/{name}/momentum_buffer": raw_bytes(state["momentum_buffer"])
        for name, state in wanted["state"].items()
    }
    assert (checkpoint.step, checkpoint.metrics) == (10, {"val_loss": 0.5})


@settings(max_examples=25)
@given(data=st.data(), dtype=st.sampled_from([torch.uint8, torch.bfloat16, torch.float32, torch.complex128]))
def test_any_range_of_any_split_reads_as_the_whole_tensor(tmp_path_factory, data, dtype):
    shape = data.draw(st.lists(st.integers(2, 6), min_size=1, max_size=3))
    tensor = torch.arange(math.prod(shape)).reshape(shape).to(dtype)
    cuts = [sorted(data.draw(st.sets(st.integers(1, size - 1), max_size=2))) for size in shape]
    read = ckpttool.open(save({"a.weight": Cut(tensor, *cuts)}, tmp_path_factory.mktemp("cut"))).tensors[0]
    start, stop = sorted(data.draw(st.integers(0, tensor.numel())) for _ in range(2))
    assert read.read() == raw_bytes(tensor)
    assert pickle.loads(pickle.dumps(read)).read(start, stop) == raw_bytes(tensor.flatten()[start:stop])


def test_coverage_agrees_with_counting_each_element():
    boxes = [
        ((row, column), (height, width))
        for row, column, height, width in itertools.product(range(2), range(3), (1, 2), (1, 2, 3))
        if row + height <= 2 and column + width <= 3
    ]
    for chosen in itertools.combinations_with_replacement(boxes, 3):
        counts = np.zeros((2, 3))
        for (row, column), (height, width) in chosen:
            counts[row : row + height, column : column + width] += 1
        fault = coverage_fault(Path(), (2, 3), [Tile(*box, None) for box in chosen])
        assert (fault is None) == (counts == 1).all(), chosen


def test_scalars_empty_and_transposed_tensors(tmp_path):
    state = {"a.weight": torch.randn(3, 4).T, "a.bias": torch.empty(0, 3), "a.count": torch.tensor(7)}
    assert values(ckpttool.open(save(state, tmp_path))) == {name: raw_bytes(t) for name, t in state.items()}


def test_a_flat_model_beside_its_training_state(tmp_path):
    state = {
        "layers.0.weight": torch.ones(2, 2),
        "optimizer": {"state.layers.0.weight.exp_avg": torch.zeros(2, 2), "param_groups.layers.0.weight.lr": 0.1},
        "train_state": {"step": torch.tensor(30)},
    }
    checkpoint = ckpttool.open(save(state, tmp_path / "step-30"))
    assert (list(checkpoint.by_role()), len(checkpoint.by_role("optimizer"))) == (["layers.0.weight"], 1)
    assert checkpoint.step == 30


def test_a_gap_and_an_overlap_are_never_read(cli, tiles, tmp_path):
    def chunks(metadata):
        return metadata.state_dict_metadata["columns.weight"].chunks

    overlap = copy_of(tiles, tmp_path / "overlap")
    edit_metadata(tiles, lambda metadata: chunks(metadata).pop())
    edit_metadata(overlap, lambda metadata: chunks(metadata).__setitem__(1, chunks(metadata)[0]))
    for folder in (tiles, overlap):
        assert failures(cli, folder) == {"chunk_coverage"}
        assert cli("convert", folder, tmp_path / "out.safetensors", "--to", "safetensors").code == 2


def test_validate_reports_the_coverage_that_it_checked(cli):
    checks = cli("validate", DCP / "tiles", "--json").json["checks"]
    assert [check["status"] for check in checks if check["check"].startswith("chunk_")] == ["pass", "pass"]


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("__1_0.distcp", Path.unlink, "missing_shard"),
        ("__1_0.distcp", cut_in_half, "truncated"),
        ("__1_0.distcp", lambda file: file.write_bytes(b""), "empty_file"),
        ("__1_0.distcp", lambda file: file.write_bytes(bytes(file.stat().st_size)), "corrupt"),
        (".metadata", Path.unlink, "missing_file"),
        (".metadata", cut_in_half, "truncated"),
    ],
)
def test_damage_is_named(cli, tiles, name, damage, cause):
    damage(tiles / name)
    assert cause in failures(cli, tiles)
    assert cli("inspect", tiles, "--hash", "--json").json["error"]["cause"] == cause


def test_a_changed_bit_in_a_chunk_fails_its_crc(cli, tmp_path):
    tensor = torch.randn(4, 6)
    folder = save({"a.weight": Cut(tensor, [], [2])}, tmp_path / "saved")
    flip_bit_in(folder / "__0_0.distcp", raw_bytes(tensor[1, 2:]))
    assert failures(cli, folder) == {"crc_mismatch"}
    assert cli("convert", folder, tmp_path / "out.safetensors", "--to", "safetensors").code == 2


@pytest.mark.parametrize(("quick", "status", "cause"), [(False, "pass", None), (True, "skipped", "quick")])
def test_the_checksums_of_chunks_are_counted(tmp_path, quick, status, cause):
    folder = save({"a.weight": Cut(torch.randn(4, 6), [], [2])}, tmp_path)
    (check,) = (each for each in ckpttool.validate(folder, quick=quick).checks if each.check == "crc")
    assert (check.status, check.cause) == (status, cause)
    assert quick or check.message == "no mismatch in 2 checksums"


def test_a_chunk_that_is_not_what_the_metadata_says(cli, tiles):
    edit_metadata(tiles, lambda m: setattr(m.state_dict_metadata["columns.weight"].properties, "dtype", torch.int32))
    assert failures(cli, tiles) == {"index_mismatch"}


def test_a_rank_that_saved_by_itself_and_did_not_finish(cli, tmp_path):
    folder = copy_of(DCP / "per-rank", tmp_path / "saved")
    (folder / "__2.metadata").unlink()
    assert "__2.metadata" in cli("inspect", folder).err


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("relative_path", "../other/__0_0.distcp", "external_reference"),
        ("transform_descriptors", ["stream.zstd/1"], "unsupported"),
        ("offset", -1, "corrupt"),
    ],
)
def test_places_that_are_refused(cli, tiles, field, value, cause):
    edit_metadata(tiles, lambda metadata: [setattr(info, field, value) for info in metadata.storage_data.values()])
    assert cli("inspect", tiles, "--json").json["error"]["cause"] == cause


def test_the_safetensors_serialization_is_refused_by_name(cli, tmp_path):
    save({"a.weight": torch.ones(3)}, tmp_path, serialization_format=dcp.filesystem.SerializationFormat.SAFETENSORS)
    assert "SAFETENSORS" in cli("inspect", tmp_path).err


@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata"])
def test_one_file_alone_points_to_its_folder(cli, name):
    outcome = cli("inspect", DCP / "tiles" / name)
    assert outcome.code == 2
    assert "Give its folder" in outcome.err


def test_weights_are_still_extracted_when_the_optimizer_is_damaged(cli, tmp_path):
    folder = copy_of(DCP / "accelerate", tmp_path / "saved")
    cut_in_half(folder / "optimizer_0/__1_0.distcp")
    assert "truncated" in failures(cli, folder)
    assert cli("convert", folder, tmp_path / "out.safetensors", "--to", "safetensors").code == 0
    assert values(ckpttool.open(tmp_path / "out.safetensors")) == values(ckpttool.open(DCP / "accelerate"))


def test_an_unfinished_save_is_not_the_latest(cli, tmp_path):
    run = copy_of(DCP / "run", tmp_path / "run")
    (run / "step_10/.metadata").rename(run / "step_10/.metadata.tmp")
    assert [row["status"] for row in cli("ls", run, "--json").json["checkpoints"]] == ["complete", "incomplete"]
    assert cli("latest", run).out.strip() == str(run / "step_5")


def test_lightning_folders_have_lightnings_counters_logs_and_goal(cli):
    rows = cli("ls", LIGHTNING, "--json").json["checkpoints"]
    assert [(row["step"], row["epoch"]) for row in rows] == [(2, 0), (4, 1)]
    [best] = cli("best", LIGHTNING, "--json").json["checkpoints"]
    assert (best["metric"], best["mode"], best["step"]) == ("train_loss", "min", 4)
    assert ckpttool.open(best["path"]).config == {"width": 5}


def test_a_step_folder_of_parts_is_one_checkpoint(cli, tmp_path):
    for step, (name, fill) in itertools.product((1, 2), (("model", 1.0), ("ema", 2.0), ("optim", 3.0))):
        save({"a.weight": torch.full((2,), fill)}, tmp_path / f"step_{step}" / name)
    checkpoint = ckpttool.open(tmp_path / "step_2")
    assert [(t.role, t.read()) for t in checkpoint.tensors] == [
        (role, raw_bytes(torch.full((2,), fill))) for role, fill in (("model", 1.0), ("ema", 2.0), ("optimizer", 3.0))
    ]
    assert [row["step"] for row in cli("ls", tmp_path, "--json").json["checkpoints"]] == [1, 2]


def test_two_models_are_named_apart(tmp_path):
    folder = copy_of(DCP / "accelerate", tmp_path / "saved")
    copy_of(folder / "pytorch_model_fsdp_0", folder / "pytorch_model_fsdp_1")
    checkpoint = ckpttool.open(folder)
    assert checkpoint.parts == ("pytorch_model_fsdp_0", "pytorch_model_fsdp_1")
    assert "pytorch_model_fsdp_1.0.weight" in checkpoint.by_role()


def test_a_trainer_folder_is_its_sharded_model_and_never_its_optimizer(cli, tmp_path):
    folder = copy_of(DCP / "accelerate", tmp_path / "checkpoint-2")
    shutil.copy(FIXTURES / "deepspeed/trainer/checkpoint-2/trainer_state.json", folder)
    checkpoint = ckpttool.open(folder)
    assert (checkpoint.format, checkpoint.step, checkpoint.resume_obstacle) == ("hf-trainer", 2, None)
    assert values(checkpoint) == values(ckpttool.open(folder / "pytorch_model_fsdp_0"))
    shutil.rmtree(folder / "pytorch_model_fsdp_0")
    assert "no model weights" in cli("inspect", folder).err


@pytest.mark.slow
def test_large_tensors_split_on_either_dimension_take_little_memory(cli, tmp_path):
    tensor = torch.empty(8192, 9000).uniform_()
    state = {"rows.weight": Cut(tensor, [4000], []), "columns.weight": Cut(tensor, [], [1, 4500])}
    folder, out = save(state, tmp_path / "large"), tmp_path / "out.safetensors"
    assert tensor.nbytes > MEMORY_BOUND
    assert peak_memory("inspect", folder, "--hash") < MEMORY_BOUND
    assert peak_memory("convert", folder, out, "--to", "safetensors") < MEMORY_BOUND
    digests = [each["sha256"] for each in cli("inspect", out, "--hash", "--json").json["tensors"]]
    assert digests == [hashlib.sha256(tensor.numpy()).hexdigest()] * 2
    shutil.rmtree(tmp_path)
